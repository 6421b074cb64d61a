"""Float32 functions that are vectorized in float64, since they lose many digits on the way.

Their series are long enough for a result to be within 0.6 units in float32's last place. The
arguments that a series does not cover go to the C library.
"""

import math

from tflrun.backends.cpu.llvm.elementary import polynomial, split_exponent
from tflrun.backends.cpu.llvm.native import fma, native, patched
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, equal, maximum, not_equal, where
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, INT64

# Adding this rounds to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2**52
# Pi in two parts. The first is short enough that its product with a count of half turns is exact.
_PI_HIGH = round(math.pi * 2**25) / 2**25
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what math.pi itself lacks
_LARGEST_ANGLE = 2.0**24

# A minimax fit in r**2, whose relative error up to a quarter turn is 6e-9.
_SIN = (1, -0.1666665954748, 0.008333066163679, -0.0001980959644262, 2.605765523479e-06)
_ATAN = [(-1) ** k / (2 * k + 1) for k in range(10)]  # in t**2
_LOG2 = [2 / math.log(2) / (2 * k + 1) for k in range(7)]  # in s**2, for log2((1 + s) / (1 - s))
_EXP2 = [math.log(2) ** k / math.factorial(k) for k in range(10)]


def sin(x: Expr) -> Expr:
    return patched("sinf", _sine(x, 0), abs(x) > _LARGEST_ANGLE, x)


def cos(x: Expr) -> Expr:
    return patched("cosf", _sine(x, 0.5), abs(x) > _LARGEST_ANGLE, x)


def _sine(x: Expr, phase: float) -> Expr:
    """Return sin(x + phase * pi), as (-1)**n sin(r), where that angle is n pi + r."""
    wide = x.cast(FLOAT64)
    turns = fma(wide, 1 / math.pi, phase or _ROUNDER)
    shifted = turns + _ROUNDER if phase else turns
    count = shifted - _ROUNDER - phase if phase else shifted - _ROUNDER
    r = fma(count, -_PI_LOW, fma(count, -_PI_HIGH, wide))
    sine = r * polynomial(_SIN, r * r)
    result = (sine.bitcast(INT64) ^ shifted.bitcast(INT64) << 63).bitcast(FLOAT64).cast(FLOAT32)
    return result if phase else where(equal(x, 0), x, result)  # which keeps a zero's sign


def atan2(y: Expr, x: Expr) -> Expr:
    """Reflect the angle to within a sixteenth of a turn from 0 or from the diagonal, and back."""
    steep = abs(y) > abs(x)
    low, high = (abs(where(steep, a, b)).cast(FLOAT64) for a, b in ((x, y), (y, x)))
    diagonal = low > high * math.tan(math.pi / 8)
    t = where(diagonal, low - high, low) / where(diagonal, low + high, maximum(high, 1e-300))
    angle = t * polynomial(_ATAN, t * t)
    angle = where(diagonal, angle + math.pi / 4, angle)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(x.bitcast(INT32) < 0, math.pi - angle, angle).cast(FLOAT32)
    return patched("atan2f", native("copysign", angle, y), ~(abs(x) + abs(y) < math.inf), y, x)


def power(x: Expr, y: Expr) -> Expr:
    """Return 2**(y log2 |x|), with the sign that a whole y gives to a negative x."""
    m, n = (part.cast(FLOAT64) for part in split_exponent(abs(x)))
    s = (m - 1) / (m + 1)
    exponent = clamp(y.cast(FLOAT64) * fma(s, polynomial(_LOG2, s * s), n), -200, 200)
    shifted = exponent + (_ROUNDER + 1023)
    scale = (shifted.bitcast(INT64) << 52).bitcast(FLOAT64)
    size = (polynomial(_EXP2, exponent - (shifted - (_ROUNDER + 1023))) * scale).cast(FLOAT32)
    size = where(equal(x, 0), 0, size)
    odd = not_equal(native("trunc", y * 0.5), y * 0.5)
    whole = equal(native("trunc", y), y)
    signed = where(whole & odd, native("copysign", size, x), size)
    usual = (abs(x) < math.inf) & (abs(y) < math.inf) & (not_equal(x, 0) | (y > 0))
    return patched("powf", where(whole | (x >= 0), signed, math.nan), ~usual, x, y)


def remainder(x: Expr, y: Expr) -> Expr:
    """Return C's fmod. While the quotient has at most 24 bits, every step is exact."""
    a, b = x.cast(FLOAT64), y.cast(FLOAT64)
    left = native("copysign", (a - native("trunc", a / b) * b).cast(FLOAT32), x)
    usual = (abs(x) < abs(y) * 2.0**24) & (abs(y) < math.inf)
    return patched("fmodf", left, ~usual, x, y)
