"""Requantization: scales a layer's integer sums to its output, with a multiplier for each channel.

These formulas run for every output of every quantized layer, so as much as possible is precomputed.
"""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.evaluate import Formula
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, count_leading_zeros, minimum, round_away, where
from tflrun.ir.scalar_ops import compute
from tflrun.ir.types import FLOAT64, INT32, INT64, Array
from tflrun.ir.view import View
from tflrun.ops.quant.fixed_point import (
    INT32_MAX,
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rounding_doubling_high_mul,
    shortened,
)

_FRACTION_BITS = 54  # leaves room for results up to 512
_LIMB = 26
_SATURATED = 2**17  # beyond every output's range, whatever its zero point


def scale_in_fixed_point(build: Builder, total: View, reals: Array, signed: bool = True) -> View:
    """Requantize as convolutions do, with the results of `multiply_by_quantized_multiplier`.

    If not `signed`, a negative result may be one too high. That saves instructions for a caller
    that clamps negative results to zero.
    """
    significand, shift = quantize_multiplier(np.atleast_1d(reals))
    if total.dtype == INT64:
        count = 15 - shift.astype(INT64)
        if (count < 1).any():
            raise ModelError("its output's scale is too small for those of its operands")
        return _per_channel(
            build,
            lambda x, factor, half, count: ((x * factor + half) >> count).cast(INT32),
            total,
            *(shortened(significand), 1 << count - 1, count),
        )
    shift = np.where(significand == 0, -1, shift)
    if (shift >= 0).any():
        return _per_channel(build, multiply_by_quantized_multiplier, total, significand, shift)

    def reduced(x: Expr, significand: Expr, count: Expr) -> Expr:
        high = rounding_doubling_high_mul(x, significand)
        return (((high + (high >> 31) if signed else high) >> count) + 1) >> 1

    return _per_channel(build, reduced, total, significand, -shift - 1)


def scale_as_float64(build: Builder, total: View, reals: Array, bits: int) -> View:
    """Requantize as fully connected layers do: round(float64(total) * real).

    Many GPUs have no float64, so kernels compute the same results with integers. A result outside
    the range of an output of `bits` bits is only guaranteed to stay outside it.
    """
    reals = np.atleast_1d(reals)
    if not (np.isfinite(reals) & (reals >= 0)).all():
        raise ModelError("its scales must be finite, and not zero")
    if total.data is not None:
        return build.apply(_rounded_product, total, reals)
    reals = np.maximum(reals, 2.0**-60)
    if bits == 8 and total.dtype == INT32 and (reals < 1).all():
        # An odd factor never gives a tie, so rounding up serves both signs.
        factors = np.ldexp(reals, _FRACTION_BITS).astype(INT64) + 1 | 1
        limits = np.minimum(np.ceil(256 / reals), INT32_MAX).astype(INT32)
        if _steps_agree(reals, factors, limits):
            return _per_channel(build, _single_product, total, factors, limits)
    fraction, exponent = np.frexp(np.minimum(reals, _SATURATED))
    limits = np.minimum(np.ceil(_SATURATED / reals), 2**52)
    numbers = np.ldexp(fraction, 53), limits, np.maximum(exponent, 0), -np.minimum(exponent, 0)
    return _per_channel(build, _long_product, total, *(n.astype(INT64) for n in numbers))


def _rounded_product(x: Expr, real: Expr) -> Expr:
    return clamp(round_away(x.cast(FLOAT64) * real), -_SATURATED, _SATURATED).cast(INT32)


def _single_product(x: Expr, factor: Expr, limit: Expr) -> Expr:
    product = clamp(x, -limit, limit).cast(INT64) * factor
    return ((product + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS).cast(INT32)


def _steps_agree(reals: Array, factors: Array, limits: Array) -> bool:
    """Return whether `_single_product` equals the float64 product for every sum.

    Both are monotonic, so it is enough to compare them around the sums where the result steps up.
    """
    halves, around = np.arange(256)[:, None] + 0.5, np.arange(-1, 2)[:, None]
    for start in range(0, reals.size, 32):  # in blocks that fit the cache
        real, factor, limit = (array[start : start + 32] for array in (reals, factors, limits))
        exact = halves / real
        nearest = np.rint(exact)
        # Either product is within 2**-44 * (1 + 1 / real) of the true one. They can only round
        # differently if a sum brings the true one that close to a half, which is rare.
        close = np.abs(exact - nearest) * real <= 2**-42 * (1 + 1 / real)
        channel = np.flatnonzero(close) % real.size
        x = np.minimum(nearest[close] + around, limit[channel])
        ours = (x.astype(INT64) * factor[channel] + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
        if (ours != compute("round", FLOAT64, x * real[channel])).any():
            return False
    return True


def _long_product(x: Expr, mantissa: Expr, limit: Expr, left: Expr, right: Expr) -> Expr:
    """Return x * mantissa * 2**(left - right - 53), rounded first to 53 bits, as float64 would."""
    magnitude = minimum(abs(x.cast(INT64)), limit) << left
    (a1, a0), (b1, b0) = ((n >> _LIMB, n & (1 << _LIMB) - 1) for n in (magnitude, mantissa))

    def upper(nudge: Expr | int) -> Expr:
        """Return the long product plus `nudge`, without its two lowest limbs."""
        return a1 * b1 + ((a1 * b0 + a0 * b1 + ((a0 * b0 + nudge) >> _LIMB)) >> _LIMB)

    half_ulp = (1 << 64 - count_leading_zeros(upper(0))) >> 2
    rounded = (((upper(half_ulp) >> right) + 1) >> 1).cast(INT32)
    return where(x < 0, -rounded, rounded)


def _per_channel(build: Builder, formula: Formula, total: View, *numbers: Array) -> View:
    """Apply a formula with per-channel numbers. One that all channels share becomes a literal."""
    return build.apply(formula, total, *(n[:1] if (n == n[:1]).all() else n for n in numbers))
