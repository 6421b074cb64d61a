"""Running sums."""

import math
from functools import partial

import numpy as np

from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr, constant
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.reduction import reduce
from tflrun.ir.sequential_builder import sequential
from tflrun.ir.sizes import hint, is_free
from tflrun.ir.types import FLOAT16, FLOAT32, FLOAT64, Array, ceil_div
from tflrun.ir.view import View
from tflrun.ops.operands import axis_of, check_kind, narrowed, widened
from tflrun.ops.registry import lowering, operation

_TERMS_PER_PASS = 16
_LEAST_IN_ORDER = 1024  # elements; fewer are quick either way, and passes can be fused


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
    axis = _axis(node, x, build.value(given))
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_long = is_free(length) or (hint(x.size) >= _LEAST_IN_ORDER and length > _TERMS_PER_PASS)
    if is_long and not (build.for_gpu or is_free(inner)) and inner < _TERMS_PER_PASS:
        return _scanned_in_order(build, node, x, axis)
    return _scanned_in_passes(build, node, x, axis)


def _scanned_in_order(build: Builder, node: Node, x: View, axis: int) -> View:
    """Keep a running total for each position after the axis. They are too few to fill a vector."""
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    terms, sums = (
        build.reshape(x, (outer, length, inner)),
        View.new((outer, length, inner), x.dtype),
    )
    dtype = FLOAT64 if x.dtype.kind == "f" else x.dtype
    with sequential(build) as code, code.loop(outer) as row:
        totals = [code.let(constant(0, dtype)) for _ in range(inner)]
        with code.loop(length) as step:
            place = length - 1 - step if node.options["reverse"] else step
            for column, total in enumerate(totals):
                following = code.let(total + terms[row, place, column].cast(dtype))
                result = total if node.options["exclusive"] else following
                code.set(sums[row, place, column], result.cast(x.dtype))
                code.set(total, following)
    return build.reshape(sums, x.shape)


def _scanned_in_passes(build: Builder, node: Node, x: View, axis: int) -> View:
    """Scan in parallel: each pass sums up to 16 partial sums of the pass before."""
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
