"""Multiplying integers by real numbers, with the roundings of LiteRT's reference kernels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tflrun.errors import ModelError
from tflrun.ir.expr import Expr, Term
from tflrun.ir.functions import clamp, equal, maximum, minimum, where
from tflrun.ir.graph import Tensor
from tflrun.ir.scalar_ops import compute
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array
from tflrun.ops.fused_activation import Activation, bounds

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


class Multiplier(NamedTuple):
    """real = significand * 2**(shift - 31). Both are ints, or int32 arrays of one shape."""

    significand: Any
    shift: Any


def quantize_multiplier(real: ArrayLike) -> Multiplier:
    """Return the nearest multiplier to a number, or to each of many. Below 2**-32 it is zero."""
    reals = np.asarray(real, FLOAT64)
    if not np.isfinite(reals).all():
        raise ModelError("its scales must be finite, and not zero")
    fraction, shift = np.frexp(reals)
    significand = compute("round", FLOAT64, fraction * 2**31)
    carried = significand == 2**31
    significand, shift = np.where(carried, 2**30, significand), shift + carried
    kept, shift = shift >= -31, np.minimum(shift, 31)  # backends differ on shifts of 32 or more
    significand, shift = (significand * kept).astype(INT32), (shift * kept).astype(INT32)
    if reals.ndim:
        return Multiplier(significand, shift)
    return Multiplier(int(significand), int(shift))


def rounding_doubling_high_mul(a: Expr, b: Term) -> Expr:
    """Multiply two int16 or int32 fractions, rounding ties upwards. -1 times -1 wraps."""
    bits = 8 * a.dtype.itemsize - 1
    wide = np.dtype(f"i{2 * a.dtype.itemsize}")
    product = a.cast(wide) * (b.cast(wide) if isinstance(b, Expr) else b)
    return ((product + (1 << bits - 1)) >> bits).cast(a.dtype)


def saturating_rounding_doubling_high_mul(a: Expr, b: Term) -> Expr:
    """Multiply as `rounding_doubling_high_mul` does, but saturate -1 times -1."""
    product, limits = rounding_doubling_high_mul(a, b), np.iinfo(a.dtype)
    if not isinstance(b, Expr) and b != limits.min:
        return product
    # No other product rounds to the least value.
    return where(equal(product, limits.min), limits.max, product)


def rounding_shift_right(x: Expr, count: Expr | int) -> Expr:
    """Return x / 2**count with ties away from zero, for any signed x and a count in [0, bits)."""
    sign = x >> 8 * x.dtype.itemsize - 1
    if isinstance(count, Expr):
        mask: Term = (1 << count) - 1
    elif count:
        mask = (1 << int(count)) - 1
    else:
        return x
    return (x >> count) + ((x & mask) + sign > mask >> 1).cast(x.dtype)  # type: ignore[operator]


def multiply_by_quantized_multiplier(x: Expr, significand: Expr | int, shift: Expr | int) -> Expr:
    """Return x * significand * 2**(shift - 31) as an int32, for a significand above -2**31.

    An int32 x is rounded twice. An int64 is rounded once, and multiplied by only the top 16 bits of
    the significand.
    """
    if x.dtype == INT64:
        if isinstance(significand, Expr):
            short: Term = minimum((significand.cast(INT64) + (1 << 15)) >> 16, 0x7FFF)
        else:
            short = int(shortened(significand))
        count = 15 - (shift.cast(INT64) if isinstance(shift, Expr) else int(shift))
        return ((x * short + (1 << count - 1)) >> count).cast(INT32)
    if isinstance(shift, Expr):
        high = rounding_doubling_high_mul(x << maximum(shift, 0), significand)
        return rounding_shift_right(high, maximum(-shift, 0))
    high = rounding_doubling_high_mul(x << max(shift, 0), significand)
    # `high` cannot be at either end of its range, so this shorter rounding cannot overflow.
    return high if shift >= 0 else (((high + (high >> 31)) >> (-shift - 1)) + 1) >> 1


def rescale(x: Expr, real: float) -> Expr:
    """Multiply an int32 or int64 by a real number, giving an int32."""
    return multiply_by_quantized_multiplier(x, *quantize_multiplier(real))


def shortened(significand: ArrayLike) -> Array:
    """Round a significand to the 16 bits that multiply an int64."""
    return np.asarray(np.minimum((np.asarray(significand, INT64) + (1 << 15)) >> 16, 0x7FFF))


def activation_range(activation: Activation, output: Tensor) -> tuple[int, int]:
    """Return the least and the greatest stored value that a fused activation lets through."""
    limits, quantization = np.iinfo(output.dtype), output.quantized

    def stored(real: int | None, otherwise: int) -> int:
        if real is None:
            return otherwise
        steps = np.asarray(np.float32(real) / np.float32(quantization.scale))
        value = quantization.zero_point + int(compute("round", FLOAT32, steps))
        return min(max(value, limits.min), limits.max)

    low, high = bounds(activation)
    return stored(low, limits.min), stored(high, limits.max)


def to_output(x: Expr, output: Tensor, activation: Activation = Activation.NONE) -> Expr:
    """Add the output's zero point to x, clamp it to the activation's range, and cast it."""
    moved = x + output.quantized.zero_point
    return clamp(moved, *activation_range(activation, output)).cast(output.dtype)
