"""Moves a program's inputs and outputs between the caller's arrays and its arena."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.executable import Arena, Port
from tflrun.backends.acl_cl.runtime import host_copies
from tflrun.backends.acl_cl.runtime.arena import DeviceArena
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.launch_copies import LaunchCopy
from tflrun.backends.acl_cl.runtime.mirror import Mirror
from tflrun.backends.values import DeviceArray, Value, on_host
from tflrun.ir.types import Array, DType, Shape, ceil_div, round_up

_CHUNK = 3 << 20  # the most bytes that are sent while the next ones are copied to the mirror
_PAGE = 4096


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
    """Copies through a mirror of the inputs and the fetched outputs, which takes `kernels`.

    A float32 input is rounded on the way if its port is float16.
    """

    LEAST_FOR_THREADS = 256 << 10  # bytes in an array

    def __init__(
        self, device: Device, arena: DeviceArena, layout: Arena, kernels: cl.Program | None
    ) -> None:
        self._device, self._arena, self._layout = device, arena, layout
        self._destination = arena
        self._mirror = Mirror(device, arena, layout.fetched_end, kernels)
        self._inputs = [(port.offset, self._mirrored(port).reshape(-1)) for port in layout.inputs]
        self._incoming = self._mirror.content[layout.stall_flag :]
        self._incoming[0] = 0  # a launch that copies the results only ever sets this stall flag
        self._outputs: list[Value] = [
            ArenaArray(device, arena, port.offset, port.shape, port.dtype)
            if port.resident
            else self._mirrored(port)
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

    def upload(
        self, queue: cl.CommandQueue, inputs: Sequence[Value], by_launch: LaunchCopy | None = None
    ) -> list[cl.Event]:
        """Queue the inputs' transfers. Keep the returned events: dropping one may wait for it."""
        if self._updated:
            inputs = self._without_aliases(inputs)
        events: list[cl.Event] = []
        start = end = 0  # of the inputs that are staged and not yet sent
        for value, (offset, mirror) in zip(inputs, self._inputs):  # noqa: B905
            is_here = isinstance(value, ArenaArray) and value.device is self._device
            is_here = is_here and value.dtype == mirror.dtype
            if not is_here and mirror.nbytes <= _CHUNK:
                if mirror.nbytes < self.LEAST_FOR_THREADS:
                    mirror[:] = on_host(value).reshape(-1)
                else:
                    host_copies.copy(mirror, on_host(value).ravel(), for_device=True)
                start, end = start or offset, offset + mirror.nbytes
                continue
            events += self._send(queue, start, end)
            start = end = 0
            if is_here:
                events += self._copy(queue, cast("ArenaArray", value), offset, mirror.nbytes)
            else:
                events += self._send_in_chunks(queue, on_host(value), mirror, offset)
        if by_launch and by_launch.accepts(self._mirror.address, start, end):
            return events
        return events + self._send(queue, start, end)

    def leave_download_to(self, launch: LaunchCopy) -> bool:
        """Return whether the last launch will copy the results, in place of `download`."""
        layout = self._layout
        return launch.accepts(self._mirror.address, layout.stall_flag, layout.fetched_end)

    def download(self, queue: cl.CommandQueue, wait: bool = True) -> list[cl.Event]:
        return self._mirror.fetch(queue, self._layout.stall_flag, wait)

    def results(self) -> list[Value]:
        return [out if isinstance(out, DeviceArray) else self._copied(out) for out in self._outputs]

    def copy_back(self, value: Value, port: Port) -> None:
        """Rewrite a value that lies in this arena from the input that it was last copied to."""
        if isinstance(value, ArenaArray) and value.arena is self._arena:
            queue, size = self._device.queue, self._mirrored(port).nbytes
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

    def _mirrored(self, port: Port) -> Array:
        size = math.prod(port.shape) * port.dtype.itemsize
        return self._mirror.content[port.offset :][:size].view(port.dtype).reshape(port.shape)

    def _copy(
        self, queue: cl.CommandQueue, value: ArenaArray, offset: int, size: int
    ) -> list[cl.Event]:
        if value.arena is self._arena and value.offset == offset:
            return []
        return self._destination.copy(queue, offset, value.arena, value.offset, size)

    def _send(self, queue: cl.CommandQueue, start: int, end: int) -> list[cl.Event]:
        return self._mirror.send(queue, start, end) if start < end else []

    def _send_in_chunks(
        self, queue: cl.CommandQueue, value: Array, mirror: Array, offset: int
    ) -> list[cl.Event]:
        """Send each chunk while the next one is copied to the mirror."""
        flat, events = value.ravel(), []
        step = round_up(ceil_div(mirror.size, ceil_div(mirror.nbytes, _CHUNK)), _PAGE)
        for first in range(0, mirror.size, step):
            chunk, start = mirror[first : first + step], offset + first * mirror.itemsize
            host_copies.copy(chunk, flat[first : first + step], for_device=True)
            events += self._send(queue, start, start + chunk.nbytes)
        return events

    def _copied(self, array: Array) -> Array:
        if array.nbytes < self.LEAST_FOR_THREADS:
            return array.copy()
        host_copies.copy(copy := np.empty_like(array), array, for_device=False)
        return copy


class StreamTransfers(Transfers):
    """Transfers for a run that is queued behind another, which hides the host's copying.

    The other cores are better left to decode the next samples.
    """

    LEAST_FOR_THREADS = 2 << 20


class EarlyTransfers(StreamTransfers):
    """The inputs also cross the bus while the last run computes.

    They wait in a buffer of their own until the arena is free. That takes one more copy on the
    device, which only large inputs repay.
    """

    LEAST_BYTES = 2 << 20

    def __init__(
        self, device: Device, arena: DeviceArena, layout: Arena, kernels: cl.Program | None
    ) -> None:
        super().__init__(device, arena, layout, kernels)
        self._destination = DeviceArena(device, layout.allocations, layout.stall_flag)

    def upload(
        self, queue: cl.CommandQueue, inputs: Sequence[Value], by_launch: LaunchCopy | None = None
    ) -> list[cl.Event]:
        if by_launch:
            by_launch.cancel()
        if sent := super().upload(self._device.upload_queue, inputs):
            cl.wait_for_events(sent)
            start, end = self._layout.inputs_start, self._layout.stall_flag
            self._arena.copy(queue, start, self._destination, start, end - start)
        return []

    def _send(self, queue: cl.CommandQueue, start: int, end: int) -> list[cl.Event]:
        return self._destination.write(queue, start, self._mirror.content[start:end])
