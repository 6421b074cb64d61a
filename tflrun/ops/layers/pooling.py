"""Pooling."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, equal, maximum, minimum, sqrt, where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, unravel
from tflrun.ir.kernel import Window
from tflrun.ir.reduction import identity, reduce
from tflrun.ir.sizes import hint
from tflrun.ir.sliding import Pair, Sliding
from tflrun.ir.types import INT32, DType
from tflrun.ir.view import View
from tflrun.ops.fused_activation import Activation, clamp_to, fused_activation
from tflrun.ops.layers.geometry import slide
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import activation_range

_MAX_WINDOW_TAPS = 64


@in_primitives("MAX_POOL_2D")
def max_pool_2d(build: Builder, node: Node, x: View) -> View:
    """Pool by maximum. As in LiteRT, skip NaN and start from the least finite number."""
    largest = _pooled(build, "max", x, _window(node, x), x.dtype)
    if x.dtype.kind == "f":
        largest = build.apply(lambda each: maximum(each, np.finfo(x.dtype).min), largest)
    return _activated(build, node, largest)


@in_primitives("AVERAGE_POOL_2D")
def average_pool_2d(build: Builder, node: Node, x: View) -> View:
    return _activated(build, node, _mean(build, x, _window(node, x)))


@in_primitives("L2_POOL_2D")
def l2_pool_2d(build: Builder, node: Node, x: View) -> View:
    if x.dtype.kind != "f":
        raise ModelError(f"it takes floats, not {x.dtype}")
    mean_square = _mean(build, build.apply(lambda x: x * x, x), _window(node, x))
    return _activated(build, node, build.apply(sqrt, mean_square))


def _window(node: Node, x: View) -> Sliding:
    if x.ndim != 4:
        raise ModelError(f"its input must have 4 axes, not {x.ndim}")
    size = (node.options["filter_height"], node.options["filter_width"])
    sliding = slide(node.options, x.shape[1:3], size)
    (height, top), (width, left) = (_trimmed(sliding, axis, x.shape[1 + axis]) for axis in (0, 1))
    return replace(sliding, size=(height, width), padding=(top, left))


def _trimmed(sliding: Sliding, axis: int, extent: int) -> Pair:
    """Return the size and the padding along an axis, without taps that never fall on the input."""
    size, padding = sliding.size[axis], sliding.padding[axis]
    first = max(padding - max(sliding.output[axis] - 1, 0) * sliding.stride[axis], 0)
    return max(min(size, padding + extent) - first, 1), padding - first


def _pooled(
    build: Builder, combine: Literal["add", "max"], x: View, sliding: Sliding, dtype: DType
) -> View:
    neutral = identity(combine, dtype).payload.item()
    if sliding.taps <= max(_MAX_WINDOW_TAPS, hint(math.prod(sliding.output))):
        return build.window(Window(x, None, sliding, dtype, combine, neutral))

    # With few, large windows, a reduction is better: it also runs their taps in parallel.
    def element(at: Position) -> Expr:
        def tap_value(step: Index) -> Expr:
            tap = unravel(step, sliding.size)
            row, column = (sliding.source(axis, at[1 + axis], tap[axis]) for axis in (0, 1))
            value = x.get((at[0], row, column, at[3]), neutral).cast(dtype)
            skips_nan = combine == "max" and dtype.kind == "f"
            return where(equal(value, value), value, neutral) if skips_nan else value

        return reduce(combine, sliding.taps, tap_value)

    return build.map((x.shape[0], *sliding.output, x.shape[3]), dtype, element)


def _mean(build: Builder, x: View, sliding: Sliding) -> View:
    """Average the taps that fall on the input. Integers round ties away from zero."""
    rows, columns = (_inside(build, sliding, axis, x.shape[1 + axis]) for axis in (0, 1))
    wide = x.dtype if x.dtype.kind == "f" else INT32
    counts = build.apply(lambda r, c: (r * c).cast(wide), rows.expand(1, 2), columns.expand(1))
    totals = _pooled(build, "add", x, sliding, wide)
    if x.dtype.kind == "f":
        return build.apply(lambda total, count: total / count, totals, counts)

    def rounded(total: Expr, count: Expr) -> Expr:
        half = count >> 1
        return (
            (total + (half if x.dtype.kind == "u" else where(total < 0, -half, half))) / count
        ).cast(x.dtype)

    return build.apply(rounded, totals, counts)


def _inside(build: Builder, sliding: Sliding, axis: int, extent: int) -> View:
    """Count the taps on the input along an axis: for each output, or once if all are equal."""

    def count(at: Position) -> Expr:
        first = at[0] * sliding.stride[axis] - sliding.padding[axis]
        return minimum(first + sliding.size[axis], extent) - maximum(first, 0)

    counts = build.map((sliding.output[axis],), INT32, count)
    data = counts.data
    return counts.slice(slice(1)) if data is not None and (data == data[:1]).all() else counts


def _activated(build: Builder, node: Node, pooled: View) -> View:
    activation = fused_activation(node)
    if activation == Activation.NONE:
        return pooled
    if pooled.dtype.kind == "f":
        return build.apply(lambda x: clamp_to(activation, x), pooled)
    return build.apply(lambda x: clamp(x, *activation_range(activation, node.output)), pooled)
