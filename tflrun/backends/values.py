"""The values of a run: NumPy arrays, and results that stay in a program's own memory."""

from __future__ import annotations

from abc import abstractmethod
from typing import TypeAlias

import numpy as np

from tflrun.ir.types import Array, DType, Shape

Order: TypeAlias = tuple[int, ...] | None  # the axes from the slowest in memory; None is C order


class DeviceArray:  # no ABC, which would slow the `isinstance` that every value meets
    """A result that is still in its program's memory. It is valid until that program runs again."""

    shape: Shape
    dtype: DType

    @abstractmethod
    def download(self) -> Array:
        """Return a copy on the host."""


Value: TypeAlias = Array | DeviceArray
Values: TypeAlias = dict[int, Value]  # those of one run of a subgraph, by tensor id


def on_host(value: Value) -> Array:
    return value.download() if isinstance(value, DeviceArray) else value


def frozen(value: Value) -> Value:
    """Return the value in a form that neither the caller nor an operator can change."""
    if isinstance(value, DeviceArray):
        return value
    flags = value.flags
    if flags.owndata and flags.c_contiguous and not flags.writeable:
        return value
    kept = value.copy()
    kept.setflags(write=False)
    return kept


def storage_order(value: Value) -> Order:
    """Return how a transposed array is stored, so that it can be read in place; else None."""
    if isinstance(value, DeviceArray) or value.flags.c_contiguous:
        return None
    order = tuple(sorted(range(value.ndim), key=lambda axis: -value.strides[axis]))
    return order if value.transpose(order).flags.c_contiguous else None


def same_numbers(value: Value, numbers: Array) -> bool:
    return value.shape == numbers.shape and on_host(value).tobytes() == numbers.tobytes()


def is_broadcast_zero(array: Array) -> bool:
    """Whether it is one zero repeated, as a carried input is at first, and so needs no copying."""
    return not any(array.strides) and not any(array.flat[:1].tobytes())


def placeholder(shape: Shape, dtype: DType) -> Array:
    """Return an array that has a shape and a type, but takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)
