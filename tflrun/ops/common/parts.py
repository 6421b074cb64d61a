"""Taking a view apart along one axis, and joining views."""

import itertools
from collections.abc import Sequence

import numpy as np

from tflrun.errors import OperandError
from tflrun.ir.builder import Builder, Placed
from tflrun.ir.view import View


def part(x: View, axis: int, start: int, length: int) -> View:
    return x.slice(*[slice(None)] * (axis % x.ndim), slice(start, start + length))


def split(x: View, axis: int, count: int) -> list[View]:
    length = x.shape[axis] // count
    return [part(x, axis, index * length, length) for index in range(count)]


def join(build: Builder, parts: Sequence[View], axis: int) -> View:
    """Concatenation, which gives a constant if every part is one."""
    first, axis = parts[0], axis % parts[0].ndim
    if len(parts) == 1:
        return first
    constants = [data for view in parts if (data := view.data) is not None]
    if len(constants) == len(parts):
        return View.of(np.concatenate(constants, axis, casting="no"))
    if len({(*view.shape[:axis], *view.shape[axis + 1 :]) for view in parts}) > 1:
        raise OperandError(f"the shapes {[list(view.shape) for view in parts]} do not fit together")

    def placed(view: View, start: int) -> Placed:
        return view, lambda at: (*at[:axis], at[axis] + start, *at[axis + 1 :])

    *starts, extent = itertools.accumulate((view.shape[axis] for view in parts), initial=0)
    shape = (*first.shape[:axis], extent, *first.shape[axis + 1 :])
    return build.assemble(shape, first.dtype, list(map(placed, parts, starts)))
