"""Hybrid layers: float activations are quantized at run time, row by row, to meet int8 weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, equal, maximum, minimum, round_away, where
from tflrun.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array
from tflrun.ir.view import View
from tflrun.ops.common.reduction import reduce_axes


@dataclass(frozen=True)
class QuantizedRows:
    """real = scale * (values - zero_point), where `scale` and `zero_point` broadcast."""

    values: View
    scale: View
    zero_point: View | None = None

    def centered(self, build: Builder) -> View:
        if self.zero_point is None:
            return self.values
        return build.apply(
            lambda q, z: (q.cast(INT32) - z).cast(INT16), self.values, self.zero_point
        )


def quantize_rows(build: Builder, x: View, leading: int, asymmetric: bool) -> QuantizedRows:
    """Each position on the `leading` axes gets the scale that just fits what lies behind it."""
    rows = build.reshape(x, (*x.shape[:leading], math.prod(x.shape[leading:])))

    def spread(per_row: View) -> View:
        return build.reshape(per_row, x.shape[:leading] + (1,) * (x.ndim - leading))

    if not asymmetric:
        reach = spread(reduce_axes(build, "max", [-1], abs, rows))
        return QuantizedRows(
            build.apply(lambda x, r: _to_int8(x * (127 / _nonzero(r)), -127), x, reach),
            build.apply(lambda r: r / 127, reach),
        )
    low = spread(reduce_axes(build, "min", [-1], lambda x: x, rows))
    high = spread(reduce_axes(build, "max", [-1], lambda x: x, rows))

    def span(low: Expr, high: Expr) -> Expr:
        return maximum(high, 0) - minimum(low, 0)

    def scale(low: Expr, high: Expr) -> Expr:
        return _nonzero(span(low, high) / 255)

    def zero_point(low: Expr, high: Expr) -> Expr:
        return round_away(127 - maximum(high, 0) / _nonzero(span(low, high)) * 255)

    def stored(x: Expr, low: Expr, high: Expr) -> Expr:
        return _to_int8(zero_point(low, high) + x * (1 / scale(low, high)), -128)

    return QuantizedRows(
        build.apply(stored, x, low, high),
        build.apply(scale, low, high),
        build.apply(lambda low, high: zero_point(low, high).cast(INT32), low, high),
    )


def hybrid_product(
    build: Builder,
    multiply: Callable[[View], View],
    rows: QuantizedRows,
    scales: Array,
    matrix: View | None = None,
) -> View:
    """The float result of `multiply`, which sums products with int8 weights of these `scales`.

    If each output meets a whole row of `matrix`, the zero point comes off the sums instead of the
    inputs, which then stay 8 bits wide.
    """
    if rows.zero_point is None or matrix is None:
        total = multiply(rows.centered(build))
    else:
        total = without_zero_point(build, multiply(rows.values), rows, matrix)
    return build.apply(lambda t, a, b: t.cast(FLOAT32) * (a * b), total, rows.scale, scales)


def without_zero_point(build: Builder, total: View, rows: QuantizedRows, matrix: View) -> View:
    """From the products of the rows' stored values with a matrix, those of their centred ones."""
    assert rows.zero_point is not None
    sums = reduce_axes(build, "add", [-1], lambda w: w.cast(INT32), matrix)
    sums = build.reshape(sums, (*matrix.shape[:-2], 1, matrix.shape[-2]))
    return build.apply(lambda t, z, s: t - z * s, total, rows.zero_point, sums)


def signed_weights(build: Builder, w: View) -> View:
    """Early converters labelled a hybrid layer's int8 weights as uint8."""
    if w.dtype not in (INT8, UINT8):
        raise ModelError(f"float operands cannot have {w.dtype} weights")
    return w if w.dtype == INT8 else build.apply(lambda w: w.bitcast(INT8), w)


def _nonzero(x: Expr) -> Expr:
    return where(equal(x, 0), 1, x)


def _to_int8(x: Expr, least: int) -> Expr:
    return clamp(round_away(x), least, 127).cast(INT8)
