"""Binds a program's kernels to donated buffers, which it updates in place but does not own.

A driver does some work for each allocation that a launch is given, and a decoder's cache is dozens
of buffers. So those that are made together share one. A kernel takes each buffer as an allocation
and an offset, where a null allocation means the same one as its first buffer's.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.executable import OFFSET_UNIT
from tflrun.backends.acl_cl.runtime.arena import DeviceArena
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork
from tflrun.backends.acl_cl.runtime.transfers import ArenaArray
from tflrun.backends.values import Value, is_broadcast_zero, on_host
from tflrun.ir.types import DType, Shape, round_up

_ALIGNMENT = 128  # as in an arena, where a vector load may overread a buffer


class DonatedArray(ArenaArray):
    """A value outside any program's arena. It is valid until a program updates it."""


class DonatedBuffers:
    def __init__(self, device: Device, types: Sequence[tuple[Shape, DType]]) -> None:
        self._device, self._types = device, types
        self._sizes = [round_up(math.prod(s) * dtype.itemsize, _ALIGNMENT) for s, dtype in types]
        self._kernels: list[tuple[cl.Kernel, int, Sequence[int]]] = []
        # Weak, so that a reset frees a cache even while some signature is idle.
        self._bound: list[Callable[[], Value | None]] = [lambda: None] * len(types)
        self.version = 0  # changes whenever the kernels get other buffers

    def __len__(self) -> int:
        return len(self._types)

    def add_kernel(self, kernel: cl.Kernel, first: int, numbers: Sequence[int]) -> None:
        """Note that a kernel takes these buffers as its arguments from `first` on."""
        if numbers:
            self._kernels.append((kernel, first, numbers))

    def bind(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """Return the arrays to update for the first inputs. Only a change reaches the driver."""
        values = inputs[: len(self._types)]
        for bound, value in zip(self._bound, values):  # noqa: B905
            if bound() is not value:
                with driver_errors("allocating a carried tensor"):
                    return self._rebind(values)
        return values

    def _rebind(self, values: Sequence[Value]) -> list[DonatedArray]:
        arrays = {
            number: value
            for number, value in enumerate(values)
            if isinstance(value, DonatedArray) and value.device is self._device
        }
        for offsets in self._allocations([n for n in range(len(values)) if n not in arrays]):
            arrays |= self._uploaded(values, offsets)
        self._bound = [lambda: None] * len(values)  # until every kernel has its arguments
        self.version += 1
        for kernel, first, numbers in self._kernels:
            for n, array in enumerate(arrays[number] for number in numbers):
                is_shared = n and array.arena is arrays[numbers[0]].arena
                kernel.set_arg(first + 2 * n, None if is_shared else array.arena.buffers[0])
                kernel.set_arg(first + 2 * n + 1, np.uint32(array.offset // OFFSET_UNIT))
        ordered = [arrays[number] for number in range(len(values))]
        self._bound = [weakref.ref(array) for array in ordered]
        return ordered

    def _allocations(self, numbers: Sequence[int]) -> Iterator[dict[int, int]]:
        """Yield the offsets of the buffers in each new allocation, by their numbers."""
        offsets: dict[int, int] = {}
        end = 0
        for number in numbers:
            if offsets and end + self._sizes[number] > self._device.traits.allocation_bytes:
                yield offsets
                offsets, end = {}, 0
            offsets[number], end = end, end + self._sizes[number]
        if offsets:
            yield offsets

    def _uploaded(
        self, values: Sequence[Value], offsets: Mapping[int, int]
    ) -> dict[int, DonatedArray]:
        device, size = self._device, sum(self._sizes[number] for number in offsets)
        arena = DeviceArena(device, [0], size)
        zero = np.zeros(1, np.uint32)
        cl.enqueue_fill_buffer(device.queue, arena.buffers[0], zero, 0, size).wait()
        arrays = {}
        for number, offset in offsets.items():
            if not is_broadcast_zero(content := on_host(values[number])):
                content = np.ascontiguousarray(content)
                cl.enqueue_copy(device.queue, arena.buffers[0], content, dst_offset=offset)
            array = DonatedArray(device, arena, offset, *self._types[number])
            arrays[number] = leak_after_fork(array)
        return arrays
