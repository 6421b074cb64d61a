"""Moves a program's inputs and outputs through pinned memory, which a GPU reads at full speed."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.base import DeviceArray, Value
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.types import Array, DType, Shape

# One thread cannot keep the bus busy, so an array of several such chunks is copied by many.
_LEAST_CHUNK = 1 << 20
_THREADS = 4  # more of them, or finer chunks, gain nothing

T = TypeVar("T")


@dataclass(eq=False)
class ArenaArray(DeviceArray):
    device: Device
    arena: cl.Buffer
    offset: int
    shape: Shape
    dtype: DType

    def download(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with driver_errors("reading a result"):
            cl.enqueue_copy(self.device.queue, array, self.arena, src_offset=self.offset)
        return array


class Transfers:
    """The staging memory mirrors the part of the arena from the inputs to the fetched outputs."""

    def __init__(
        self, device: Device, arena: cl.Buffer, segment: Segment, memory: MemoryMap
    ) -> None:
        self._device, self._arena, self._memory = device, arena, memory
        self._destination = arena
        self._pinned = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR, memory.fetched_end)
        self._staging = _mapped(device.queue, self._pinned)
        self._inputs = [(memory.offsets[buffer], self._mirror(buffer)) for buffer in segment.inputs]
        self._incoming = self._staging[memory.stalled :]
        self._outputs: list[Value] = [
            ArenaArray(device, arena, memory.offsets[view.buffer], view.shape, view.dtype)
            if view.buffer in segment.resident
            else self._mirror(view.buffer).reshape(view.shape)
            for view in segment.outputs
        ]

    @property
    def downloaded_bytes(self) -> int:
        return int(self._incoming.nbytes)

    @property
    def stalled(self) -> bool:
        """Whether a barrier gave up in the run that was last downloaded."""
        return bool(self._incoming[0])

    def upload(self, queue: cl.CommandQueue, inputs: Sequence[Value]) -> list[cl.Event]:
        """Keep the events until the run ends: dropping one waits for its transfer."""
        events: list[cl.Event] = []
        start = end = 0  # of the inputs that are staged and not yet sent
        for value, (offset, mirror) in zip(inputs, self._inputs, strict=True):
            if isinstance(value, DeviceArray):
                if isinstance(value, ArenaArray) and value.device is self._device:
                    events += self._send(queue, start, end)
                    start = end = 0
                    events.append(self._copy(queue, value, offset, mirror.nbytes))
                    continue
                value = value.download()
            if mirror.nbytes >= 2 * _LEAST_CHUNK:
                events += self._send(queue, start, end)
                start = end = 0
                events += self._send_in_chunks(queue, value.reshape(-1).view(np.uint8), offset)
            else:
                mirror[:] = value.reshape(-1)
                start, end = start or offset, offset + mirror.nbytes
        return events + self._send(queue, start, end)

    def download(self, queue: cl.CommandQueue, wait: bool = True) -> cl.Event:
        start = self._memory.stalled
        return cl.enqueue_copy(
            queue, self._incoming, self._arena, src_offset=start, is_blocking=wait
        )

    def results(self) -> list[Value]:
        return [out if isinstance(out, DeviceArray) else _copied(out) for out in self._outputs]

    def _mirror(self, buffer: Buffer) -> Array:
        offset = self._memory.offsets[buffer]
        return np.asarray(self._staging[offset : offset + buffer.nbytes]).view(buffer.dtype)

    def _copy(self, queue: cl.CommandQueue, value: ArenaArray, offset: int, size: int) -> cl.Event:
        return cl.enqueue_copy(
            queue,
            self._destination,
            value.arena,
            byte_count=size,
            src_offset=value.offset,
            dst_offset=offset,
        )

    def _send(self, queue: cl.CommandQueue, start: int, end: int) -> list[cl.Event]:
        if start == end:
            return []
        staged, destination = self._staging[start:end], self._destination
        return [cl.enqueue_copy(queue, destination, staged, dst_offset=start, is_blocking=False)]

    def _send_in_chunks(
        self, queue: cl.CommandQueue, content: Array, offset: int
    ) -> list[cl.Event]:
        """Each chunk is sent once it is staged, so the bus works while the threads do."""

        def send(start: int, end: int) -> list[cl.Event]:
            self._staging[offset + start : offset + end] = content[start:end]
            return self._send(queue, offset + start, offset + end)

        return [event for events in _by_threads(send, content.size) for event in events]


class EarlyTransfers(Transfers):
    """For a run that is queued behind another.

    Its inputs cross the bus while that one computes, and wait in a buffer of their own until the
    arena is free. That takes one more copy on the device, which only large inputs repay.
    """

    LEAST_BYTES = 2 * _LEAST_CHUNK

    def __init__(
        self, device: Device, arena: cl.Buffer, segment: Segment, memory: MemoryMap
    ) -> None:
        super().__init__(device, arena, segment, memory)
        self._destination = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, memory.stalled)

    def upload(self, queue: cl.CommandQueue, inputs: Sequence[Value]) -> list[cl.Event]:
        if sent := super().upload(self._device.upload_queue, inputs):
            cl.wait_for_events(sent)
            start, end = self._memory.inputs_start, self._memory.stalled
            cl.enqueue_copy(
                queue,
                self._arena,
                self._destination,
                byte_count=end - start,
                src_offset=start,
                dst_offset=start,
            )
        return []


def _mapped(queue: cl.CommandQueue, buffer: cl.Buffer) -> Array:
    map_buffer: Any = cl.enqueue_map_buffer  # its stub has the wrong types
    flags = cl.map_flags.READ | cl.map_flags.WRITE
    return np.asarray(map_buffer(queue, buffer, flags, 0, (buffer.size,), np.uint8)[0])


def _copied(array: Array) -> Array:
    if array.nbytes < 2 * _LEAST_CHUNK:
        return array.copy()
    copy = np.empty_like(array)
    source, target = (each.reshape(-1).view(np.uint8) for each in (array, copy))
    _by_threads(lambda start, end: np.copyto(target[start:end], source[start:end]), array.nbytes)
    return copy


def _by_threads(handle: Callable[[int, int], T], size: int) -> list[T]:
    """What `handle` gives for each chunk of so many bytes. This thread takes the first."""
    count = min(size // _LEAST_CHUNK, _THREADS)
    ends = [size * chunk // count for chunk in range(1, count + 1)]
    others = _copiers(os.getpid()).map(handle, ends, ends[1:])
    return [handle(0, ends[0]), *others]


@cache
def _copiers(process: int) -> ThreadPoolExecutor:
    """By process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS - 1, "tflrun-copy")
