"""Softmax and its logarithm, over the last axis."""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.evaluate import Formula, apply
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, count_leading_zeros, exp, log, minimum, where
from tflrun.ir.graph import Node
from tflrun.ir.types import INT16, INT32, INT64, Array
from tflrun.ir.view import View, lookup
from tflrun.ops.operands import check_kind, is_quantized, narrowed, widened
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant import fixed_point_math
from tflrun.ops.quant.fixed_point import (
    INT32_MAX,
    INT32_MIN,
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rescale,
    rounding_doubling_high_mul,
    rounding_shift_right,
)
from tflrun.ops.quant.tables import int16_table, interpolated
from tflrun.ops.reduce_axes import reduce_axes

# The integer bits of an 8-bit operator's logits, and of the sum of their exponentials.
_LOGIT_BITS, _SUM_BITS = 5, 12


@in_primitives("SOFTMAX")
def softmax(build: Builder, node: Node, x: View) -> View:
    if is_quantized(node.input(0)):
        return (_int16_softmax if x.dtype == INT16 else _8_bit_softmax)(build, node, x)
    check_kind(node.input(0), "f")

    def power(value: Expr, top: Expr) -> Expr:
        return exp((widened(value) - top) * node.options["beta"])

    def share(value: Expr, top: Expr, total: Expr) -> Expr:
        return narrowed(node, power(value, top) * (1 / total))

    return _by_rows(build, x, power, share)


@in_primitives("LOG_SOFTMAX")
def log_softmax(build: Builder, node: Node, x: View) -> View:
    if is_quantized(node.input(0)) and x.dtype != INT16:
        return _8_bit_log_softmax(build, node, x)
    check_kind(node.input(0), "f")

    def share(value: Expr, top: Expr, total: Expr) -> Expr:
        return narrowed(node, widened(value) - top - log(total))

    return _by_rows(build, x, lambda value, top: exp(widened(value) - top), share)


def _by_rows(build: Builder, x: View, power: Formula, share: Formula) -> View:
    """Emit share(x, top, total), where top is the row's maximum and total sums power(x, top)."""
    if not x.ndim:
        raise ModelError("its operand is a scalar")
    tops = reduce_axes(build, "max", [-1], widened if x.dtype.kind == "f" else _as_int32, x)
    totals = reduce_axes(build, "add", [-1], power, x, tops)
    shares = build.apply(share, x, tops, totals, dense=True)  # as the attention pass matches it
    if order := x.layout.transposition:  # fusion then stores the shares as x is stored
        return build.copy(shares.transpose(order)).untranspose(order)
    return shares


class _Logits:
    """Tables indexed by how far an 8-bit value lies below the maximum of its row."""

    def __init__(self, step: float, depth: int) -> None:
        if not step >= 0:
            raise ModelError("its beta and its input's scale must not be negative")
        self.multiplier = quantize_multiplier(min(step * 2 ** (31 - _LOGIT_BITS), INT32_MAX))
        # A greater distance would overflow, and its exponential is zero.
        self.reach = int(np.ldexp(2**_LOGIT_BITS - 1, 31 - _LOGIT_BITS - self.multiplier.shift))
        distances = np.arange(256, dtype=INT32)
        self.logits = apply(
            lambda d: multiply_by_quantized_multiplier(-d, *self.multiplier),
            np.minimum(distances, min(self.reach, 255)),
        )
        powers = apply(lambda x: fixed_point_math.exp_of_negative(x, _LOGIT_BITS), self.logits)
        self.powers = powers * (distances <= min(self.reach, 255))
        self.terms = apply(lambda p: rounding_shift_right(p, _SUM_BITS), self.powers)
        self.sum_type = INT32 if depth < 2**_SUM_BITS else INT64

    def term(self, value: Expr, top: Expr) -> Expr:
        return lookup(self.terms, top - _as_int32(value)).cast(self.sum_type)


def _8_bit_softmax(build: Builder, node: Node, x: View) -> View:
    table = _Logits(node.options["beta"] * node.input(0).quantized.scale, x.shape[-1])
    limits = np.iinfo(node.output.dtype)

    def share(value: Expr, top: Expr, total: Expr) -> Expr:
        inverse, count = fixed_point_math.reciprocal(total, _SUM_BITS)
        fraction = rounding_doubling_high_mul(lookup(table.powers, top - _as_int32(value)), inverse)
        halves = fraction >> minimum(count + (30 - limits.bits), 31)
        return minimum(((halves + 1) >> 1) + limits.min, limits.max).cast(node.output.dtype)

    return _by_rows(build, x, table.term, share)


def _8_bit_log_softmax(build: Builder, node: Node, x: View) -> View:
    """Lower LOG_SOFTMAX for an output with four integer bits, and zero at its maximum."""
    table, limits = _Logits(node.input(0).quantized.scale, x.shape[-1]), np.iinfo(x.dtype)
    significand, shift = table.multiplier

    def share(value: Expr, top: Expr, total: Expr) -> Expr:
        total = minimum(total, INT32_MAX).cast(INT32)
        logarithm = fixed_point_math.log(total, _SUM_BITS, _LOGIT_BITS)
        # The distance from which the difference below would overflow.
        too_far = -rescale(logarithm + INT32_MIN, 2 ** (31 - shift) / significand)
        distance = top - _as_int32(value)
        count = rounding_shift_right(lookup(table.logits, distance) - logarithm, 27 - _LOGIT_BITS)
        stored = clamp(count + limits.max, limits.min, limits.max)
        counted = (distance < too_far) & (distance <= min(table.reach, 255))
        return where(counted, stored, limits.min).cast(x.dtype)

    return _by_rows(build, x, table.term, share)


def _int16_softmax(build: Builder, node: Node, x: View) -> View:
    """Lower SOFTMAX with two tables: exp over [-10, 0], and 1 / (1 + x) over [0, 1]."""
    unit = np.float64(1 / 65535)
    powers = int16_table(np.exp, (10 / np.float64(65535), 32767), (2 * unit, 0))
    inverses = int16_table(lambda v: 1 / (1 + v), (unit, -32768), (2 * unit, 0))
    gain = node.input(0).quantized.scale * node.options["beta"] / (10 / 65535)

    def through(table: Array, key: Expr) -> Expr:
        return _as_int32(interpolated(table, clamp(key, -32768, 32767)))

    def power(value: Expr, top: Expr) -> Expr:
        return through(powers, rescale(_as_int32(value) - top, gain) + 32767)

    def share(value: Expr, top: Expr, total: Expr) -> Expr:
        zeros = count_leading_zeros(total)
        leading = (((total << zeros - 1) >> 13) + 1) >> 1  # in [2**16, 2**17]
        product = power(value, top) * through(inverses, leading - 3 * 2**15)
        return clamp(((product >> 30 - zeros) + 1) >> 1, 0, 32767).cast(INT16)

    return _by_rows(build, x, power, share)


def _as_int32(x: Expr) -> Expr:
    return x.cast(INT32)
