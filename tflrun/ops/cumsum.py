"""Running sums."""

from functools import partial

import numpy as np

from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.reduction import reduce
from tflrun.ir.types import FLOAT16, FLOAT32, Array, ceil_div
from tflrun.ir.view import View
from tflrun.ops.operands import axis_of, check_kind, narrowed, widened
from tflrun.ops.registry import lowering, operation

_TERMS_PER_PASS = 16


@operation("CUMSUM")
def cumsum(node: Node, x: Array, given: Array) -> Array:
    axis = _axis(node, x, given)
    direction = -1 if node.options["reverse"] else 1
    terms = np.moveaxis(x, axis, 0)[::direction]
    if node.options["exclusive"]:
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    sums = np.cumsum(terms, 0, np.float64 if x.dtype.kind == "f" else x.dtype)
    return np.moveaxis(sums[::direction], 0, axis).astype(x.dtype)


@lowering("CUMSUM")
def lower_cumsum(build: Builder, node: Node, x: View, given: View) -> View:
    """Scan in parallel: each pass sums up to 16 partial sums of the pass before."""
    axis = _axis(node, x, build.value(given))
    backwards = 1 if node.options["reverse"] else -1

    def summed(terms: View, skipped: int, span: int, at: Position) -> Expr:
        def term(step: Index) -> Expr:
            place = at[axis] + (step * span + skipped) * backwards
            return widened(terms.get((*at[:axis], place, *at[axis + 1 :]), 0))

        return reduce("add", min(_TERMS_PER_PASS, ceil_div(x.shape[axis], span)), term)

    dtype = FLOAT32 if x.dtype == FLOAT16 else x.dtype
    sums, span = build.map(x.shape, dtype, partial(summed, x, int(node.options["exclusive"]), 1)), 1
    while (span := span * _TERMS_PER_PASS) < x.shape[axis]:
        sums = build.map(x.shape, dtype, partial(summed, sums, 0, span))
    return build.apply(partial(narrowed, node), sums)


def _axis(node: Node, x: Array | View, given: Array) -> int:
    check_kind(node.input(0), "fi")
    return axis_of(given.item(), x.ndim)
