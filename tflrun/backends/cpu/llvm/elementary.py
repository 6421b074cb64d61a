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

_EXP = (1, 0.999999707, 0.499991492, 0.16667637, 0.0418979698, 0.00829026574)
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
    doubled, scale = _exp_factors(_within_exp_range(x))
    return doubled * scale


def exp_of_negative(x: Expr) -> Expr:
    """Return a softmax's share, for x <= 0. Its error grows with |x|, as that of x itself does."""
    doubled, scale = _exp_factors(maximum(x, _LEAST_EXP_ARGUMENT), ln2=[math.log(2)])
    return doubled * scale


def one_plus_exp(x: Expr) -> Expr:
    """Return a sigmoid's denominator, with the sum and any negation folded in."""
    x, sign = (x.args[0], -1) if x.op == "neg" else (x, 1)
    return fma(*_exp_factors(_within_exp_range(x, sign), sign), 1)


def _within_exp_range(x: Expr, sign: int = 1) -> Expr:
    return clamp(x, *sorted([sign * _LEAST_EXP_ARGUMENT, sign * 89]))


def _exp_factors(
    x: Expr, sign: int = 1, ln2: Sequence[float] = (_LN2_HIGH, _LN2_LOW)
) -> tuple[Expr, Expr]:
    """Return 2 exp(r) and 2**(n - 1), where sign * x = n ln 2 + r.

    Halving the scale lets n reach 128.
    """
    # Adding this rounds to an integer, and leaves the exponent field of 2**(n - 1) in the low bits.
    rounder = 1.5 * 2**23 + 126
    shifted = fma(x, sign / math.log(2), rounder)
    n, signed_r = shifted - rounder, x
    for part in ln2:
        signed_r = fma(n, -sign * part, signed_r)
    doubled = polynomial([2 * c * sign**power for power, c in enumerate(_EXP)], signed_r)
    return doubled, (shifted.bitcast(INT32) << 23).bitcast(FLOAT32)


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
