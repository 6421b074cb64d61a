"""Binds a program's kernels to donated buffers, which it updates in place but does not own."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl

from tflrun.backends.acl_cl.runtime.arena import DeviceArena
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.fork_guard import leak_after_fork, require_own_driver
from tflrun.backends.acl_cl.runtime.transfers import ArenaArray
from tflrun.backends.values import Value, is_broadcast_zero, on_host
from tflrun.ir.types import DType, Shape, round_up

_ALIGNMENT = 128  # as in an arena, where a vector load may overread a buffer


class DonatedArray(ArenaArray):
    """A value with an allocation of its own. It is valid until a program updates it."""


class DonatedBuffers:
    def __init__(self, device: Device, types: Sequence[tuple[Shape, DType]]) -> None:
        self._device, self._types = device, types
        self._arguments: list[list[tuple[cl.Kernel, int]]] = [[] for _ in types]
        # Weak, so that a reset frees a cache even while some signature is idle.
        self._bound: list[Callable[[], Value | None]] = [lambda: None] * len(types)

    def add_kernel(self, kernel: cl.Kernel, first: int, numbers: Sequence[int]) -> None:
        """Note that a kernel takes these buffers as its arguments from `first` on."""
        for position, number in enumerate(numbers, first):
            self._arguments[number].append((kernel, position))

    def bind(self, inputs: Sequence[Value]) -> list[Value]:
        """Return the arrays to update for the first inputs. Only a change reaches the driver."""
        return [
            value if bound() is value else self._rebind(number, value)
            for number, (bound, value) in enumerate(zip(self._bound, inputs, strict=False))
        ]

    def _rebind(self, number: int, value: Value) -> DonatedArray:
        require_own_driver()
        with driver_errors("allocating a carried tensor"):
            if not (isinstance(value, DonatedArray) and value.device is self._device):
                value = self._uploaded(value, *self._types[number])
            for kernel, position in self._arguments[number]:
                kernel.set_arg(position, value.arena.buffers[0])
        self._bound[number] = weakref.ref(value)
        return value

    def _uploaded(self, value: Value, shape: Shape, dtype: DType) -> DonatedArray:
        device, content = self._device, on_host(value)
        size = round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        arena = DeviceArena(device, [0], size)
        if is_broadcast_zero(content):
            zero = np.zeros(1, np.uint32)
            cl.enqueue_fill_buffer(device.queue, arena.buffers[0], zero, 0, size).wait()
        else:
            cl.enqueue_copy(device.queue, arena.buffers[0], np.ascontiguousarray(content))
        leak_after_fork(array := DonatedArray(device, arena, 0, shape, dtype))
        return array
