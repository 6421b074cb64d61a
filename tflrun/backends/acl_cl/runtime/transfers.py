"""Moves a program's inputs and outputs through pinned memory, which a GPU reads at full speed."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.executable import Arena, Port
from tflrun.backends.acl_cl.runtime.arena import DeviceArena
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.values import DeviceArray, Value
from tflrun.ir.types import Array, DType, Shape

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

# One thread cannot keep the bus busy, so an array of several such chunks is copied by many.
_LEAST_CHUNK = 1 << 20
_THREADS = 4  # more of them, or finer chunks, gain nothing

T = TypeVar("T")


@dataclass(eq=False)
class ArenaArray(DeviceArray):
    device: Device
    arena: DeviceArena
    offset: int
    shape: Shape
    dtype: DType

    def download(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with driver_errors("reading a result"):
            self.arena.read(self.device.queue, self.offset, array.ravel().view(np.uint8), wait=True)
        return array


class Transfers:
    """Copies through pinned memory that mirrors the arena's inputs and fetched outputs."""

    def __init__(self, device: Device, arena: DeviceArena, layout: Arena) -> None:
        self._device, self._arena, self._layout = device, arena, layout
        self._destination = arena
        size = layout.fetched_end
        if size <= device.traits.allocation_bytes:
            self._pinned = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            self._staging = _mapped(device.queue, self._pinned)
        else:  # pinned memory is an allocation too
            self._staging = np.empty(size, np.uint8)
        self._inputs = [(port.offset, self._mirror(port)) for port in layout.inputs]
        self._incoming = self._staging[layout.stall_flag :]
        self._outputs: list[Value] = [
            ArenaArray(device, arena, port.offset, port.shape, port.dtype)
            if port.resident
            else self._mirror(port)
            for port in layout.outputs
        ]
        read = {port.offset for port in layout.inputs}
        self._updated = {port.offset for port in layout.outputs if port.offset in read}

    @property
    def downloaded_bytes(self) -> int:
        return int(self._incoming.nbytes)

    @property
    def stalled(self) -> bool:
        """Whether a barrier gave up in the run that was last downloaded."""
        return bool(self._incoming[0])

    def upload(self, queue: cl.CommandQueue, inputs: Sequence[Value]) -> list[cl.Event]:
        """Queue the inputs' transfers. Keep the returned events: dropping one waits for it."""
        if self._updated:
            inputs = self._without_aliases(inputs)
        events: list[cl.Event] = []
        start = end = 0  # of the inputs that are staged and not yet sent
        for value, (offset, mirror) in zip(inputs, self._inputs, strict=True):
            if isinstance(value, DeviceArray):
                if isinstance(value, ArenaArray) and value.device is self._device:
                    events += self._send(queue, start, end)
                    start = end = 0
                    if value.arena is not self._arena or value.offset != offset:
                        events += self._copy(queue, value, offset, mirror.nbytes)
                    continue
                value = value.download()
            if mirror.nbytes >= 2 * _LEAST_CHUNK:
                events += self._send(queue, start, end)
                start = end = 0
                events += self._send_in_chunks(queue, value.ravel().view(np.uint8), offset)
            else:
                mirror[:] = value.reshape(-1)
                start, end = start or offset, offset + mirror.nbytes
        return events + self._send(queue, start, end)

    def download(self, queue: cl.CommandQueue, wait: bool = True) -> list[cl.Event]:
        return self._arena.read(queue, self._layout.stall_flag, self._incoming, wait)

    def results(self) -> list[Value]:
        return [out if isinstance(out, DeviceArray) else _copied(out) for out in self._outputs]

    def copy_back(self, value: Value, port: Port) -> None:
        """Rewrite a value that lies in this arena from the input that it was last copied to."""
        if isinstance(value, ArenaArray) and value.arena is self._arena:
            queue, size = self._device.queue, self._mirror(port).nbytes
            self._arena.copy(queue, value.offset, self._arena, port.offset, size)
            queue.finish()

    def _without_aliases(self, inputs: Sequence[Value]) -> list[Value]:
        """Download a buffer that is updated in place, wherever it is also given as another input.

        The copy for that input could otherwise come after something else has been put in its place.
        """
        return [
            x.download()
            if isinstance(x, ArenaArray)
            and x.arena is self._arena
            and x.offset in self._updated - {at}
            else x
            for x, (at, _) in zip(inputs, self._inputs, strict=True)
        ]

    def _mirror(self, port: Port) -> Array:
        size = math.prod(port.shape) * port.dtype.itemsize
        return np.asarray(self._staging[port.offset :][:size]).view(port.dtype).reshape(port.shape)

    def _copy(
        self, queue: cl.CommandQueue, value: ArenaArray, offset: int, size: int
    ) -> list[cl.Event]:
        return self._destination.copy(queue, offset, value.arena, value.offset, size)

    def _send(self, queue: cl.CommandQueue, start: int, end: int) -> list[cl.Event]:
        if start == end:
            return []
        return self._destination.write(queue, start, self._staging[start:end])

    def _send_in_chunks(
        self, queue: cl.CommandQueue, content: Array, offset: int
    ) -> list[cl.Event]:
        """Send each chunk as soon as it is in pinned memory, so that copying overlaps transfer."""

        def send(start: int, end: int) -> list[cl.Event]:
            self._staging[offset + start : offset + end] = content[start:end]
            return self._send(queue, offset + start, offset + end)

        return [event for events in _by_threads(send, content.size) for event in events]


class EarlyTransfers(Transfers):
    """Transfers for a run that is queued behind another.

    Its inputs cross the bus while that one computes, and wait in a buffer of their own until the
    arena is free. That takes one more copy on the device, which only large inputs repay.
    """

    LEAST_BYTES = 2 * _LEAST_CHUNK

    def __init__(self, device: Device, arena: DeviceArena, layout: Arena) -> None:
        super().__init__(device, arena, layout)
        self._destination = DeviceArena(device, layout.allocations, layout.stall_flag)

    def upload(self, queue: cl.CommandQueue, inputs: Sequence[Value]) -> list[cl.Event]:
        if sent := super().upload(self._device.upload_queue, inputs):
            cl.wait_for_events(sent)
            start, end = self._layout.inputs_start, self._layout.stall_flag
            self._arena.copy(queue, start, self._destination, start, end - start)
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
    """Call `handle` on each chunk of `size` bytes in parallel. This thread takes the first."""
    count = min(size // _LEAST_CHUNK, _THREADS)
    ends = [size * chunk // count for chunk in range(1, count + 1)]
    others = _copiers(os.getpid()).map(handle, ends, ends[1:])
    return [handle(0, ends[0]), *others]


@cache
def _copiers(process: int) -> ThreadPoolExecutor:
    """Return the copying threads. A forked child has none, so each process gets its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS - 1, "tflrun-copy")
