"""Hybrid layers, which have int8 weights and quantize each row of their float input at run time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import clamp, equal, floor, maximum, minimum, where
from tflrun.ir.index import ravel
from tflrun.ir.sizes import divides
from tflrun.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType, Shape
from tflrun.ir.view import View
from tflrun.ops.reduce_axes import reduce_axes

ZeroPoint = int | View


class QuantizedRows(NamedTuple):
    """real = scale * (values - zero_point), where `scale` and `zero_point` broadcast."""

    values: View
    scale: View
    zero_point: ZeroPoint = 0


def quantize_rows(build: Builder, x: View, leading: int, asymmetric: bool) -> QuantizedRows:
    """Quantize x to int8, with a scale for each position on its first `leading` axes."""
    within, halves = range(leading, x.ndim), _halves(build, x.shape[leading:])
    if not asymmetric:

        def symmetric(x: Expr, reach: Expr, half: Expr) -> Expr:
            return _rounded(x * (127 / _nonzero(reach)), half, 127, INT8)

        reach = reduce_axes(build, "max", within, abs, x)
        return QuantizedRows(
            build.apply(symmetric, x, reach, halves), build.apply(lambda r: r / 127, reach)
        )

    def stored(x: Expr, scale: Expr, zero_point: Expr, half: Expr) -> Expr:
        steps = _rounded(x * (1 / scale), half, 256, INT16).cast(INT32)
        return clamp(steps + zero_point, -128, 127).cast(INT8)

    def from_range(formula: Callable[[Expr, Expr], Expr]) -> View:
        return build.apply(lambda lo, hi: formula(-minimum(lo, 0), maximum(hi, 0)), low, high)

    low = reduce_axes(build, "min", within, lambda x: x, x)
    high = reduce_axes(build, "max", within, lambda x: x, x)
    scale, zero_point = from_range(_scale), from_range(_zero_point)
    return QuantizedRows(build.apply(stored, x, scale, zero_point, halves), scale, zero_point)


def hybrid_product(
    build: Builder, multiply: Callable[[View, ZeroPoint], View], rows: QuantizedRows, scales: Array
) -> View:
    """Return the dequantized result of `multiply`, a product with int8 weights of these scales."""
    total = multiply(rows.values, rows.zero_point)
    return build.apply(lambda t, a, b: t.cast(FLOAT32) * (a * b), total, rows.scale, scales)


def centred(build: Builder, values: View, zero_point: View) -> View:
    """Return quantized values minus their zero point, which takes int16."""
    return build.apply(lambda q, z: (q.cast(INT32) - z).cast(INT16), values, zero_point)


def without_zero_point(build: Builder, total: View, zero_point: View, matrix: View) -> View:
    """Correct the products of stored values with a matrix for those values' zero points."""
    # The zero point is only known at run time, so it multiplies the correction for a 1.
    unit = build.zero_point_correction(matrix, 1)
    unit = build.reshape(unit, (*matrix.shape[:-2], 1, matrix.shape[-2]))
    return build.apply(lambda t, z, c: t + z * c, total, zero_point, unit)


def signed_weights(build: Builder, w: View) -> View:
    """Return a hybrid layer's weights as int8. Early converters labelled them uint8."""
    if w.dtype not in (INT8, UINT8):
        raise ModelError(f"float operands cannot have {w.dtype} weights")
    return w if w.dtype == INT8 else build.apply(lambda w: w.bitcast(INT8), w)


def _nonzero(x: Expr) -> Expr:
    return where(equal(x, 0), 1, x)


def _scale(below: Expr, above: Expr) -> Expr:
    """Return the scale of a row whose range is [-below, above]."""
    return _nonzero((below + above) / 255)


def _zero_point(below: Expr, above: Expr) -> Expr:
    """Return the int32 zero point, measured from the nearer end of the row's range.

    LiteRT rounds a float64 quotient, ties away from zero, and many GPUs lack float64. So float32
    finds the nearest tie, and exact products tell which side of it the quotient lies on: each
    multiplies a 9-bit count by 12 bits of a significand.
    """
    span = _nonzero(below + above)
    from_below = above - below > span / 255
    reach = where(from_below, below, above)
    steps = floor(reach / span * 255)
    reach_top, span_top = ((x.bitcast(INT32) & -(2**12)).bitcast(FLOAT32) for x in (reach, span))
    excess = 510 * reach_top - (2 * steps + 1) * span_top
    excess += 510 * (reach - reach_top) - (2 * steps + 1) * (span - span_top)
    steps += ((excess > 0) | (equal(excess, 0) & (steps >= 127))).cast(FLOAT32)
    return where(from_below, steps - 128, 127 - steps).cast(INT32)


def _halves(build: Builder, row: Shape) -> View:
    """Return the half that `_rounded` adds to each element of a row.

    LiteRT on x86 adds 0.5 to whole vectors of 8 elements, which also takes 0.49999997 to 1.
    It rounds the remaining elements exactly, as adding the float just below 0.5 does.
    """
    size, half = math.prod(row), np.float32(0.5)
    if divides(8, size):
        return View.of(half)
    less = constant(np.nextafter(half, 0), FLOAT32)
    return build.map(row, FLOAT32, lambda at: where(ravel(at, row) < size // 8 * 8, half, less))


def _rounded(x: Expr, half: Expr, most: int, dtype: DType) -> Expr:
    """Round to an integer in [-most, most], with ties away from zero."""
    signed_half = (x.bitcast(INT32) & -(2**31) | half.bitcast(INT32)).bitcast(FLOAT32)
    return clamp(x + signed_half, -most, most).cast(dtype)
