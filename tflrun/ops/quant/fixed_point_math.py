"""Elementary functions on int16 and int32 fixed-point numbers.

Each rounds exactly as its counterpart in LiteRT's reference kernels does: a more accurate result
would not match. A number with n `integer_bits` lies in [-2**n, 2**n), and a fraction has none.
"""

from __future__ import annotations

import math

import numpy as np

from tflrun.classes import dataclass
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import clamp, count_leading_zeros, equal, maximum, minimum, where
from tflrun.ir.types import INT16, INT32
from tflrun.ops.quant.fixed_point import (
    INT32_MAX,
    INT32_MIN,
    rounding_doubling_high_mul,
    rounding_shift_right,
)


@dataclass(frozen=True)
class _Fixed:
    """A fixed-point expression. Sums wrap, and a product has the integer bits of both factors."""

    raw: Expr
    integer_bits: int = 0

    @property
    def fraction_bits(self) -> int:
        return 8 * self.raw.dtype.itemsize - 1 - self.integer_bits

    def number(self, real: float, integer_bits: int = 0) -> _Fixed:
        """Return a constant of this number's width. As a fraction, 1 saturates."""
        bits = 8 * self.raw.dtype.itemsize - 1
        raw = min(round(real * 2 ** (bits - integer_bits)), 2**bits - 1)
        return _Fixed(constant(raw, self.raw.dtype), integer_bits)

    def __add__(self, other: _Fixed | float) -> _Fixed:
        return _Fixed(self.raw + self._alike(other), self.integer_bits)

    def __sub__(self, other: _Fixed | float) -> _Fixed:
        return _Fixed(self.raw - self._alike(other), self.integer_bits)

    def __rsub__(self, other: float) -> _Fixed:
        return _Fixed(self._alike(other) - self.raw, self.integer_bits)

    def __mul__(self, other: _Fixed | float) -> _Fixed:
        """Multiply. A Python number is taken as a fraction."""
        factor = other if isinstance(other, _Fixed) else self.number(other)
        product = rounding_doubling_high_mul(self.raw, factor.raw)
        return _Fixed(product, self.integer_bits + factor.integer_bits)

    def __rshift__(self, count: int) -> _Fixed:
        return _Fixed(rounding_shift_right(self.raw, count), self.integer_bits)

    def with_integer_bits(self, integer_bits: int) -> _Fixed:
        """Move the binary point, rounding or saturating the value."""
        count = self.integer_bits - integer_bits
        if count > 0:
            return _Fixed(saturating_shift_left(self.raw, count), integer_bits)
        return _Fixed(rounding_shift_right(self.raw, -count), integer_bits)

    def mean_with(self, other: float) -> _Fixed:
        """Average two non-negative numbers, rounding ties upwards."""
        a, b = self.raw, self._alike(other)
        return _Fixed((a | b) - ((a ^ b) >> 1), self.integer_bits)

    def _alike(self, other: _Fixed | float) -> Expr:
        if not isinstance(other, _Fixed):
            return self.number(other, self.integer_bits).raw
        assert other.integer_bits == self.integer_bits
        return other.raw


def saturating_shift_left(x: Expr, count: int) -> Expr:
    limits = np.iinfo(x.dtype)
    most = limits.max >> count
    return where(x > most, limits.max, where(x < -most, limits.min, x << count))


def exp_of_negative(x: Expr, integer_bits: int) -> Expr:
    """Return exp(x) as a fraction, for x <= 0."""
    fraction_bits = _Fixed(x, integer_bits).fraction_bits
    quarter = 1 << fraction_bits - 2
    # x = part - quarters, with part in [-1/4, 0). Each set bit of `quarters` gives a constant
    # factor.
    part = (x & quarter - 1) - quarter
    quarters = part - x
    result = _exp_near_zero(_Fixed(part << integer_bits))
    for power in range(-2, min(integer_bits, 5)):
        is_clear = equal(quarters & 1 << fraction_bits + power, 0)
        result = _Fixed(where(is_clear, result.raw, (result * math.exp(-(2**power))).raw))
    value = where(x < -32 << fraction_bits, 0, result.raw) if integer_bits > 5 else result.raw
    return where(equal(x, 0), np.iinfo(x.dtype).max, value)


def logistic(x: Expr, integer_bits: int) -> Expr:
    """Return 1 / (1 + exp(-x)) as a fraction."""
    upper = _over_one_plus(_Fixed(exp_of_negative(-abs(x), integer_bits)))
    return where(equal(x, 0), upper.number(0.5).raw, where(x > 0, upper.raw, (1 - upper).raw))


def tanh(x: Expr, integer_bits: int) -> Expr:
    """Return tanh(x) as a fraction."""
    # One more integer bit doubles x for free, and tanh |x| = 2 / (1 + exp(-2|x|)) - 1.
    decay = _Fixed(exp_of_negative(-abs(x), integer_bits + 1))
    magnitude = (_two_over_one_plus(decay) - 1).with_integer_bits(0).raw
    return where(equal(x, 0), 0, where(x < 0, -magnitude, magnitude))


def reciprocal(x: Expr, integer_bits: int) -> tuple[Expr, Expr]:
    """Return an int32 fraction and a count with 1 / x = fraction / 2**count, for x > 0.

    An int64 has its binary point where an int32 would.
    """
    zeros, extra = count_leading_zeros(x), 8 * x.dtype.itemsize - 32
    leading = ((x << zeros) >> extra).cast(INT32)
    return _over_one_plus(_Fixed(leading ^ INT32_MIN)).raw, integer_bits + extra - zeros.cast(INT32)


def inverse_sqrt(x: Expr) -> tuple[Expr, Expr]:
    """Return the significand and the shift of 1 / sqrt(x). An int32 x below 1 counts as 1."""
    # Shift x into [2**27, 2**29) by an even count, half of which then shifts the root.
    pairs = ((count_leading_zeros(maximum(x, 1)) - 1) >> 1) - 1
    normal = where(pairs < 0, x >> 2, x << 2 * maximum(pairs, 0))
    half = _Fixed(normal >> 1, 3) >> 1
    root = half.number(1, 3)
    for _ in range(5):
        cube = (root * root * root).with_integer_bits(3)
        root = (root.number(1.5, 3) * root - half * cube).with_integer_bits(3)
    shift = pairs - 11
    significand = (root * math.sqrt(0.5)).raw << maximum(shift, 0)
    return where(x <= 1, INT32_MAX, significand), where(x <= 1, 0, minimum(shift, 0))


def log(x: Expr, integer_bits: int, result_integer_bits: int) -> Expr:
    """Return the natural logarithm of an int32 x >= 1."""
    bits, root = result_integer_bits + 1, 2**0.25

    def power_of_two(zeros: Expr) -> _Fixed:
        return _Fixed(saturating_shift_left(integer_bits - zeros, 31 - bits), bits)

    # x = rest * 2**power / root with `rest` near 1 / root: the better of two ways to split it.
    zeros, other_zeros = count_leading_zeros(x), count_leading_zeros((_Fixed(x) * 0.5**0.5).raw) - 1
    one_rest = saturating_shift_left((_Fixed(x << zeros - 1) * 0.5**0.5).raw, 1)
    other_rest = where(other_zeros < zeros, x << other_zeros, INT32_MAX)
    rest = _Fixed(minimum(one_rest, other_rest))
    powers = power_of_two(zeros) + 0.25, power_of_two(other_zeros) - 0.25
    power = _Fixed(maximum(powers[0].raw, powers[1].raw), bits)

    # A rational approximation around 1 / root.
    middle, gap = rest.mean_with(1 / root), rest - 1 / root
    gap += gap
    square = gap * gap
    above = gap * rest + gap * square * (11 / 240 * root)
    below = middle * (gap + (2 / root - root) + square * (root / 20)) + gap * (root / 4)
    total = power * math.log(2) + above.with_integer_bits(bits) * _over_one_plus(below)
    return total.with_integer_bits(result_integer_bits).raw


def _exp_near_zero(x: _Fixed) -> _Fixed:
    """Return exp(x) for x in [-1/4, 0), from five terms of the Taylor series around -1/8."""
    x += 1 / 8
    square = x * x
    higher = ((((square * square) >> 2) + square * x) * (1 / 3) + square) >> 1
    centre = x.number(math.exp(-1 / 8))
    change = centre * (x + higher)
    if x.raw.dtype != INT16:
        return centre + change
    return _Fixed(clamp(centre.raw.cast(INT32) + change.raw.cast(INT32), 0, 0x7FFF).cast(INT16))


def _two_over_one_plus(x: _Fixed) -> _Fixed:
    """Return 2 / (1 + x) with two integer bits, for x in [0, 1), by three Newton steps."""
    divisor = x.mean_with(1)
    guess = divisor * x.number(-32 / 17, 2) + 48 / 17
    for _ in range(3):
        guess += (guess * (1 - divisor * guess)).with_integer_bits(2)
    return guess


def _over_one_plus(x: _Fixed) -> _Fixed:
    return _Fixed(_two_over_one_plus(x).raw, 1).with_integer_bits(0)
