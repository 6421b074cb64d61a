"""Pinned memory that mirrors the start of an arena, since a GPU reads it at full speed."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.executable import OFFSET_UNIT
from tflrun.backends.acl_cl.runtime.arena import DeviceArena
from tflrun.backends.acl_cl.runtime.devices import Device
from tflrun.ir.types import Array, ceil_div, round_up


class Mirror:
    """`content` has the same offsets as the arena. Ranges are aligned, or end before padding.

    With a `program` that has the kernels of transfer.cl, those do the copying. The driver does not
    know that they use this memory. Even so it cannot be freed under them, because freeing it first
    queues its unmapping behind them.

    Keep the returned events: dropping one may wait for it.
    """

    def __init__(
        self, device: Device, arena: DeviceArena, size: int, program: cl.Program | None
    ) -> None:
        self._arena, self._threads = arena, device.traits.threads
        if size <= device.traits.allocation_bytes:
            self._pinned = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            self.content = _mapped(device.queue, self._pinned)
        else:  # pinned memory is an allocation too
            self.content = np.empty(size, np.uint8)
        self._program = program if size <= arena.buffers[0].size else None
        self.address = self.content.ctypes.data if self._program else 0  # if kernels can reach it
        self._bound: dict[tuple[str, int, int], tuple[cl.Kernel, tuple[int], tuple[int]]] = {}

    def send(self, queue: cl.CommandQueue, start: int, end: int) -> list[cl.Event]:
        if self._program is None:
            return self._arena.write(queue, start, self.content[start:end])
        return [self._launch(queue, "send", start, end)]

    def fetch(self, queue: cl.CommandQueue, start: int, wait: bool) -> list[cl.Event]:
        """Copy everything from `start` on out of the arena."""
        if self._program is None:
            return self._arena.read(queue, start, self.content[start:], wait)
        event = self._launch(queue, "fetch", start, self.content.size)
        if wait:
            queue.finish()
        return [event]

    def _launch(self, queue: cl.CommandQueue, name: str, start: int, end: int) -> cl.Event:
        if not (bound := self._bound.get((name, start, end))):
            assert self._program is not None
            kernel = cl.Kernel(self._program, name)
            first, last = start // OFFSET_UNIT, ceil_div(end, OFFSET_UNIT)
            kernel.set_arg(0, self._arena.buffers[0])
            kernel.set_arg(1, np.uint64(self.address))
            kernel.set_arg(2, np.uint32(first))
            kernel.set_arg(3, np.uint32(last))
            sizes = (round_up(last - first, self._threads),), (self._threads,)
            bound = self._bound[name, start, end] = (kernel, *sizes)
        return cl.enqueue_nd_range_kernel(queue, *bound)


def _mapped(queue: cl.CommandQueue, buffer: cl.Buffer) -> Array:
    map_buffer: Any = cl.enqueue_map_buffer  # its stub has the wrong types
    flags = cl.map_flags.READ | cl.map_flags.WRITE
    return np.asarray(map_buffer(queue, buffer, flags, 0, (buffer.size,), np.uint8)[0])
