"""A program's read-write memory on its device."""

from __future__ import annotations

from collections.abc import Sequence

import pyopencl as cl

from tflrun.backends.acl_cl.runtime.devices import Device
from tflrun.ir.types import Array


class DeviceArena:
    """One range of offsets, in as many allocations as the device's limit on each requires.

    `starts` are the offsets at which they begin. A transfer may span several, but no tensor does.
    """

    def __init__(self, device: Device, starts: Sequence[int], size: int) -> None:
        starts = [start for start in starts if start < size]
        self._ranges = list(zip(starts, [*starts[1:], size], strict=True))
        self.buffers = [
            cl.Buffer(device.context, cl.mem_flags.READ_WRITE, end - start)
            for start, end in self._ranges
        ]

    def write(self, queue: cl.CommandQueue, offset: int, content: Array) -> list[cl.Event]:
        """Queue a copy of these bytes. Keep the returned events: dropping one waits for it."""
        return [
            cl.enqueue_copy(queue, buffer, content[part], dst_offset=at, is_blocking=False)
            for buffer, at, part in self._pieces(offset, content.size)
        ]

    def read(self, queue: cl.CommandQueue, offset: int, into: Array, wait: bool) -> list[cl.Event]:
        return [
            cl.enqueue_copy(queue, into[part], buffer, src_offset=at, is_blocking=wait)
            for buffer, at, part in self._pieces(offset, into.size)
        ]

    def copy(
        self, queue: cl.CommandQueue, offset: int, source: DeviceArena, start: int, size: int
    ) -> list[cl.Event]:
        """Queue a copy to `offset` from `start` in `source`, which may be this arena."""
        return [
            cl.enqueue_copy(
                queue,
                target,
                buffer,
                byte_count=piece.stop - piece.start,
                src_offset=at,
                dst_offset=target_at + piece.start,
            )
            for target, target_at, part in self._pieces(offset, size)
            for buffer, at, piece in source._pieces(start + part.start, part.stop - part.start)
        ]

    def _pieces(self, offset: int, size: int) -> list[tuple[cl.Buffer, int, slice]]:
        """Return each allocation that a range touches, the offset there, and the range's part."""
        return [
            (buffer, first - start, slice(first - offset, last - offset))
            for buffer, (start, end) in zip(self.buffers, self._ranges, strict=True)
            if (first := max(start, offset)) < (last := min(end, offset + size))
        ]
