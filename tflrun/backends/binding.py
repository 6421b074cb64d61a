"""What the runtime tells a program in order to bind it, and what it gets back.

A bound program checks its own guards, so that repeating a call takes almost no Python.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tflrun.ir.size_formulas import Pattern, SizeFormulas
from tflrun.ir.types import Array, DType


class Argument(NamedTuple):
    """What an array must be, besides C-contiguous."""

    dtype: DType
    shape: Pattern
    values: Pattern = ()  # if they decide a shape: its elements' bits, as signed integers


class WorkMeter(ctypes.Structure):
    """Each run puts its work in `last`, and takes it off `allowance`, which must cover it."""

    _fields_ = (("last", ctypes.c_int64), ("allowance", ctypes.c_int64))


class FreeUse(NamedTuple):
    bounds: Sequence[tuple[int, int]]  # of each parameter, inclusive
    excluded: Sequence[Sequence[int]]  # the parameters to decline, though they are in bounds
    formulas: SizeFormulas  # the run's work, and then sizes that must not be negative
    meter: WorkMeter


class Use(NamedTuple):
    """One way of calling `Program.run`."""

    arguments: Sequence[Argument]
    inputs: Sequence[Any]  # each a position among `arguments`, or a resident value
    outputs: Sequence[int | Array]  # each a position among the results, or a constant to copy
    first_check: int  # the results from here on must be true
    free: FreeUse | None = None  # if so, `inputs` leaves out the parameters


Confirm = Callable[[], bool]  # waits for a queued run, and returns whether it succeeded


class BoundRun(NamedTuple):
    """`run` takes the arguments, and returns the outputs as new arrays.

    It returns None, and may be repeated in another way, if a guard, a check or a speculation fails.
    A device may also have `queue`, which starts the same run and drops its outputs.
    """

    run: Callable[..., list[Array] | None]
    resident: Sequence[Any]  # by position, the `DeviceArray` in which it leaves each other result
    queue: Callable[..., Confirm | None] | None = None


def suit(arrays: Sequence[Any], arguments: Sequence[Argument]) -> bool:
    """Check the guards in Python. They must have no free sizes."""
    if len(arrays) != len(arguments):
        return False
    for x, (dtype, shape, values) in zip(arrays, arguments):  # noqa: B905
        if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
            return False
        if not x.flags.c_contiguous or (values and value_pattern(x) != values):
            return False
    return True


def value_pattern(array: Array) -> Pattern:
    """Return `Argument.values` for exactly these elements."""
    return tuple(np.frombuffer(array.tobytes(), f"i{min(array.itemsize, 8)}").tolist())
