"""Operators that read shapes, and that make tensors of a given shape."""

from typing import Any

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, where
from tflrun.ir.graph import Node
from tflrun.ir.sizes import NeedsConstant, integer, is_free
from tflrun.ir.types import INT32, LARGEST_WHOLE_FLOAT, Array
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.movement.parts import pad_and_dilate
from tflrun.ops.operands import axis_of, mismatch_error, scalar
from tflrun.ops.primitives import in_primitives
from tflrun.ops.registry import lowering, operation


@operation("SHAPE", "RANK", shapes_only=True)
def measure(node: Node, x: Array | View) -> Array:
    return np.array(x.shape if node.op == "SHAPE" else x.ndim, node.output.dtype)


@lowering("SHAPE", "RANK")
def lower_measure(build: Builder, node: Node, x: View) -> View:
    if node.op == "SHAPE":
        return build.vector(x.shape, node.output.dtype)
    return View.of(measure(node, x))


@in_primitives("BROADCAST_ARGS")
def broadcast_args(build: Builder, node: Node, first: View, second: View) -> View:
    rank = max(first.size, second.size)
    a, b = (pad_and_dilate(build, shape, [(rank - shape.size, 0)], 1) for shape in (first, second))
    agree = build.apply(lambda m, n: equal(m, n) | equal(m, 1) | equal(n, 1), a, b)
    build.require(agree, "the shapes do not broadcast together")
    return build.apply(lambda m, n: where(equal(m, 1), n, m), a, b)


def _broadcast(build: Builder, node: Node, x: View, shape: View, position: int) -> View:
    extents = build.integers(shape)
    check_tensor(extents, x.dtype.itemsize)
    try:
        return x.broadcast(extents)
    except ValueError as error:
        raise mismatch_error(node, str(error), position) from error


@in_primitives("BROADCAST_TO")
def broadcast_to(build: Builder, node: Node, x: View, shape: View) -> View:
    return _broadcast(build, node, x, shape, 1)


@in_primitives("FILL")
def fill(build: Builder, node: Node, shape: View, value: View) -> View:
    return _broadcast(build, node, build.reshape(value, ()), shape, 0)


@in_primitives("ZEROS_LIKE")
def zeros_like(build: Builder, node: Node, x: View) -> View:
    return View.of(0, x.dtype).broadcast(x.shape)


@in_primitives("TILE")
def tile(build: Builder, node: Node, x: View, multiples: View) -> View:
    counts = build.integers(multiples)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise mismatch_error(node, f"cannot tile {list(x.shape)} by {counts}", 1)
    pairs = list(zip(counts, x.shape, strict=True))
    shape = [count * extent for count, extent in pairs]
    check_tensor(shape, x.dtype.itemsize)
    repeated = x.expand(*range(0, 2 * x.ndim, 2)).broadcast([n for pair in pairs for n in pair])
    return build.reshape(repeated, shape)


@in_primitives("RANGE")
def range_(build: Builder, node: Node, *operands: View) -> View:
    """Every operand affects the length, so the range is a constant unless one is a free size."""
    given = [build.value(operand).flat[0] for operand in operands]
    start, limit, delta = map(_whole, given) if is_free(*given) else given
    heading = (delta > 0 and start <= limit) or (delta < 0 and start >= limit)
    if not heading or not (is_free(*given) or np.isfinite(given).all()):
        raise mismatch_error(node, f"steps of {delta} do not lead from {start} to {limit}", 0, 1, 2)
    if is_free(*given):
        length, dtype = -((start - limit) // delta), operands[0].dtype
        check_tensor([length], dtype.itemsize)
        if dtype != INT32:  # an index has 32 bits
            return build.map([length], dtype, lambda at: at[0].cast(dtype) * delta + start)
        return build.map([length], dtype, lambda at: at[0] * delta + start)
    if delta.dtype.kind == "f":
        length = int(np.ceil((limit - start) / delta))
    else:
        length = len(range(start, limit, delta))
    check_tensor([length], delta.itemsize)
    # LiteRT adds the step repeatedly, which rounds differently from multiplying it.
    steps = np.full(length, delta)
    steps[:1] = start
    return View.of(np.cumsum(steps, dtype=delta.dtype))


def _whole(number: Any) -> Any:
    """Return a bound or a step as an integer. Adding floats is exact only if they are whole."""
    if isinstance(number, np.floating) and not (
        number.is_integer() and abs(number) <= LARGEST_WHOLE_FLOAT
    ):
        raise NeedsConstant
    return integer(number)


@in_primitives("ONE_HOT")
def one_hot(build: Builder, node: Node, indices: View, depth: View, on: View, off: View) -> View:
    count = build.value(depth).item()
    if count < 0:
        raise mismatch_error(node, f"its depth {count} is negative", 1)
    indices = indices.expand(axis := axis_of(node.options["axis"], indices.ndim + 1))
    shape = (*indices.shape[:axis], count, *indices.shape[axis + 1 :])
    check_tensor(shape, on.dtype.itemsize)

    def element(at: Position) -> Expr:
        hot = equal(indices.broadcast(shape)[at], at[axis].cast(indices.dtype))
        return where(hot, scalar(build, on), scalar(build, off))

    return build.map(shape, on.dtype, element)


@in_primitives("MATRIX_DIAG")
def matrix_diag(build: Builder, node: Node, diagonal: View) -> View:
    zeros = View.of(0, diagonal.dtype).broadcast((*diagonal.shape, diagonal.shape[-1]))
    return matrix_set_diag(build, node, zeros, diagonal)


@in_primitives("MATRIX_SET_DIAG")
def matrix_set_diag(build: Builder, node: Node, x: View, diagonal: View) -> View:
    if x.ndim < 2 or diagonal.shape != (*x.shape[:-2], min(x.shape[-2:])):
        raise ModelError(f"a diagonal {list(diagonal.shape)} does not fit {list(x.shape)}")

    def element(at: Position) -> Expr:
        return where(equal(at[-2], at[-1]), diagonal.get(at[:-1], 0), x[at])

    return build.map(x.shape, x.dtype, element)
