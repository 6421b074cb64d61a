"""Polynomial approximations of float32 functions, for which LLVM would call libm in each lane.

The coefficients are minimax fits of the relative error, from the constant term up. Each function
has a relative error below 5e-7.
"""

import math
from collections.abc import Sequence

from tflrun.backends.cpu.llvm.native import fma
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import clamp, equal, maximum, where
from tflrun.ir.types import FLOAT32, INT32

# ln 2 in two parts. The first is short enough that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# At this argument the power of two has no exponent bits left, so results are 0 and never subnormal.
_LEAST_EXP_ARGUMENT = -126 * math.log(2)
_MOST_EXP_ARGUMENT = 89  # the least whole number whose result overflows

_EXP = (1, 0.999999707, 0.499991492, 0.16667637, 0.0418979698, 0.00829026574)
_EXP_EVEN = (2, 0.16666625, -0.00276681)  # r / tanh(r / 2), in r**2
_LOG = (
    -0.499999831, 0.333339333, -0.250025837, 0.19963477,
    -0.165517872, 0.14883684, -0.144268851, 0.0897953316,
)  # fmt: skip
_TANH = (
    (1, 0.133810253, 0.00349558774, 2.06090768e-05, 1.3354655e-08),
    (1, 0.467143409, 0.0258769807, 0.000328563423, 7.77655542e-07),
)
_ERF = (
    (1.12837915, 0.189667821, 0.0526682171, 0.00373838968, 0.000285063328, 2.06646748e-06),
    (1, 0.501421511, 0.113819373, 0.014914364, 0.00115738703, 3.82700201e-05),
)


def exp(x: Expr) -> Expr:
    return _exp(clamp(x, _LEAST_EXP_ARGUMENT, _MOST_EXP_ARGUMENT), (_LN2_HIGH, _LN2_LOW))


def exp_of_negative(x: Expr) -> Expr:
    """Return a softmax's share, for x <= 0. Its error grows with |x|, as that of x itself does."""
    return _exp(maximum(x, _LEAST_EXP_ARGUMENT), [math.log(2)])


def _exp(x: Expr, ln2: Sequence[float]) -> Expr:
    """Return 2 exp(r) times 2**(n - 1), where x = n ln 2 + r. Halving lets n reach 128."""
    n, scale = _nearest_power(x, 1 / math.log(2), -1)
    for part in ln2:
        x = fma(n, -part, x)
    return polynomial([2 * coefficient for coefficient in _EXP], x) * scale


def sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + 2**n exp(-r)), where x = r - n ln 2.

    As exp(-r) = (even - r) / (even + r), one division serves both, and the polynomial is short.
    """
    x = clamp(x, -_MOST_EXP_ARGUMENT, -_LEAST_EXP_ARGUMENT)
    n, scale = _nearest_power(x, -1 / math.log(2), 0)
    r = fma(n, _LN2_LOW, fma(n, _LN2_HIGH, x))
    even = polynomial(_EXP_EVEN, r * r)
    return (even + r) / fma(even - r, scale, even + r)


def _nearest_power(x: Expr, factor: float, offset: int) -> tuple[Expr, Expr]:
    """Return the integer n that is nearest to x * factor, and 2**(n + offset)."""
    # Adding this rounds to an integer, and leaves the power's exponent field in the low bits.
    rounder = 1.5 * 2**23 + 127 + offset
    shifted = fma(x, factor, rounder)
    return shifted - rounder, (shifted.bitcast(INT32) << 23).bitcast(FLOAT32)


def log(x: Expr) -> Expr:
    """Return n ln 2 + log(1 + f), where x = 2**n * (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2)."""
    significand, n = split_exponent(x)
    f = significand - 1
    result = fma(n, _LN2_HIGH, fma(polynomial(_LOG, f), f * f, n * _LN2_LOW) + f)
    not_positive = where(equal(x, 0), constant(-math.inf, FLOAT32), math.nan)
    return where(x > 0, where(x < math.inf, result, x), not_positive)


def split_exponent(x: Expr) -> tuple[Expr, Expr]:
    """Return m and n, where a positive, finite x = m * 2**n and sqrt(1/2) <= m < sqrt(2)."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast(INT32)
    exponent = (bits - constant(math.sqrt(0.5), FLOAT32).bitcast(INT32)) >> 23
    n = where(subnormal, exponent - 23, exponent).cast(FLOAT32)
    return (bits - (exponent << 23)).bitcast(FLOAT32), n


def tanh(x: Expr) -> Expr:
    return _saturating(x, *_TANH, limit=9)


def erf(x: Expr) -> Expr:
    return _saturating(x, *_ERF, limit=3.9)


def _saturating(
    x: Expr, numerator: Sequence[float], denominator: Sequence[float], limit: float
) -> Expr:
    """Evaluate an odd rational function that exceeds 1 past `limit`, and clamp it to [-1, 1]."""
    x = clamp(x, -2 * limit, 2 * limit)
    square = x * x
    return clamp(x * polynomial(numerator, square) / polynomial(denominator, square), -1, 1)


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total
