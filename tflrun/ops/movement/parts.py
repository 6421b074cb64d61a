"""Slicing, splitting, joining and padding of views, for use in lowerings."""

import itertools
from collections.abc import Sequence

import numpy as np

from tflrun.errors import ModelError, OperandError
from tflrun.ir.builder import Builder, Placed, Position
from tflrun.ir.expr import TRUE, Expr, Term
from tflrun.ir.functions import where
from tflrun.ir.sizes import equals
from tflrun.ir.view import View, shared_transposition
from tflrun.limits import check_tensor


def part(x: View, axis: int, start: int, length: int) -> View:
    """Return `length` elements along an axis, from `start`."""
    return x.slice(*[slice(None)] * (axis % x.ndim), slice(start, start + length))


def split(x: View, axis: int, count: int) -> list[View]:
    """Split a view into `count` equal parts along an axis."""
    length = x.shape[axis] // count
    return [part(x, axis, index * length, length) for index in range(count)]


def join(build: Builder, parts: Sequence[View], axis: int) -> View:
    """Concatenate views along an axis. The result is a constant if every part is."""
    first, axis = parts[0], axis % parts[0].ndim
    if len(parts) == 1:
        return first
    constants = [data for view in parts if (data := view.data) is not None]
    if len(constants) == len(parts):
        return View.of(np.concatenate(constants, axis, casting="no"))
    if len({(*view.shape[:axis], *view.shape[axis + 1 :]) for view in parts}) > 1:
        raise OperandError(f"the shapes {[list(view.shape) for view in parts]} do not fit together")
    if order := shared_transposition(parts):
        stored = join(build, [view.transpose(order) for view in parts], order.index(axis))
        return stored.untranspose(order)

    def placed(view: View, start: int) -> Placed:
        return view, lambda at: (*at[:axis], at[axis] + start, *at[axis + 1 :])

    *starts, extent = itertools.accumulate((view.shape[axis] for view in parts), initial=0)
    shape = (*first.shape[:axis], extent, *first.shape[axis + 1 :])
    return build.assemble(shape, first.dtype, list(map(placed, parts, starts)))


def pad_and_dilate(
    build: Builder,
    x: View,
    margins: Sequence[Sequence[int]],
    fill: Term,
    dilations: Sequence[int] | None = None,
) -> View:
    """Pad x with `fill`, and space its elements `dilations` apart. A negative margin crops."""
    steps = [1] * x.ndim if dilations is None else dilations
    if len(margins) != x.ndim or len(steps) != x.ndim or min(steps, default=1) < 1:
        raise ModelError(f"its padding or dilation does not fit a tensor of rank {x.ndim}")
    shape = [
        before + max((extent - 1) * step + 1, 0) + after
        for extent, step, (before, after) in zip(x.shape, steps, margins, strict=True)
    ]
    check_tensor(shape, x.dtype.itemsize)

    def element(at: Position) -> Expr:
        source, on_grid = [], TRUE
        for index, step, (before, _) in zip(at, steps, margins, strict=True):
            source.append((index - before) // step)
            on_grid &= (index - before) % step < 1
        return where(on_grid, x.get(source, fill), fill)

    unpadded = all(equals(margin, 0) for pair in margins for margin in pair)
    unchanged = unpadded and all(map(equals, shape, x.shape))
    return x if unchanged else build.map_like(x, tuple(shape), element)
