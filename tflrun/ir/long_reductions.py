"""Rewrites a long reduction in two stages, so that many lanes or threads can share one row."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

from tflrun.ir.expr import Expr, rewrite, substitute, walk
from tflrun.ir.functions import where
from tflrun.ir.index import Index, as_index, coordinate, coordinates, positioned, ravel
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.reduction import STEP, Reduction, identity, reduce
from tflrun.ir.types import Shape, ceil_div
from tflrun.ir.view import Load, View, masked


def steps_are_adjacent(reduction: Reduction) -> bool:
    """Return whether consecutive steps of a reduction read adjacent elements."""
    loads = [expr for expr in walk([reduction.body]) if isinstance(expr, Load)]
    strides = [
        abs(weight)
        for load in loads
        for term, weight in load.address.terms.items()
        if term.variables & reduction.step.variables
    ]
    return min(strides, default=1) == 1


def stepping_address(reduction: Reduction) -> Index:
    """Return the address of the first load that moves with a reduction's step, or else 0."""
    stepping = walk([reduction.body], lambda expr: STEP in expr.variables)
    return next((expr.address for expr in stepping if isinstance(expr, Load)), as_index(0))


def in_two_stages(
    found: Sequence[Reduction], rows: Shape, parts: int, columns: int = 1
) -> tuple[Kernel, list[Expr]]:
    """Return a kernel of partial results for reductions of one extent, and the totals of those.

    partial[part, row, column] = sum over q of x[row, (part * length + q) * columns + column]
    """
    extent = found[0].extent
    length = ceil_div(extent, parts * columns)
    parts = ceil_div(extent, length * columns)
    shape = (parts, *rows, columns)

    def moved(expr: Expr, at: Sequence[Index]) -> Expr:
        whole = (at[0] * length + coordinate(STEP, length)) * columns + at[-1]
        return substitute([expr], {**positioned(at[1:-1]), STEP: whole})[0]

    # The kernel's axes follow the operand's memory. Those of one position are left out.
    at, address = coordinates(shape), stepping_address(found[0])
    source = cast("Index", moved(address, at))
    strides = [math.inf, *(abs(source.stride(index) or 0) for index in at[1:])]
    order = sorted((a for a, n in enumerate(shape) if n > 1), key=lambda axis: -strides[axis])
    stored = tuple(shape[axis] for axis in order)
    own = dict(zip(order, coordinates(stored), strict=True))
    at = tuple(own.get(axis, as_index(0)) for axis in range(len(shape)))
    inside = cast("Index", moved(found[0].step, at)) < extent

    def split(reduction: Reduction) -> tuple[Store, Expr]:
        combine, partials = reduction.combine, View.new(stored, reduction.dtype)
        (term,) = masked([moved(reduction.body, at)], inside)
        term = where(inside, term, identity(combine, reduction.dtype))

        def partial(step: Index) -> Expr:
            place = (step // columns, *coordinates(rows), step % columns)
            return partials[tuple(place[axis] for axis in order)]

        address = ravel(coordinates(stored), stored)
        store = Store(partials.buffer, address, reduce(combine, length, lambda _: term))
        return store, reduce(combine, parts * columns, partial)

    stores, totals = zip(*map(split, found), strict=True)
    return Kernel(stored, stores), list(totals)


def in_memory(values: Sequence[Expr], rows: Shape) -> tuple[Kernel, list[Expr]]:
    """Return a kernel that stores these values of each row, and the loads that replace them."""
    at, views = coordinates(rows), [View.new(rows, value.dtype) for value in values]
    stores = (Store(v.buffer, ravel(at, rows), x) for v, x in zip(views, values, strict=True))
    return Kernel(rows, tuple(stores)), [view[at] for view in views]


def with_reductions(kernel: Kernel, instead: Mapping[Expr, Expr]) -> Kernel:
    return kernel.with_expressions(
        lambda parts: rewrite(parts, lambda e: instead.get(e, e), lambda e: e.reduces)
    )
