"""The scalar operations that formulas are made of, defined by their NumPy implementations.

Every backend emits this same set, and must give the same integers:

- integers wrap; `div` and `rem` truncate, and take a zero divisor as 1 so that nothing traps;
- shifts take counts in [0, bits), and `shr` keeps the sign of a signed type;
- `min` and `max` propagate a NaN from either side;
- a cast from float to integer truncates and saturates, and NaN becomes 0;
- float `add`, `sub`, `mul`, `div` and `sqrt` round once each, and are never contracted.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun.ir.types import Array, DType


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    b = np.where(b == 0, b.dtype.type(1), b)
    return (a - np.fmod(a, b)) // b


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, np.where(b == 0, b.dtype.type(1), b) if a.dtype.kind in "iu" else b)


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _count_leading_zeros(x: Array) -> Any:
    bits = 8 * x.dtype.itemsize
    smeared = x.astype(f"u{x.dtype.itemsize}")
    for step in range(bits.bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    return (bits - np.bitwise_count(smeared)).astype(x.dtype)


def _erf(x: Array) -> Any:
    # NumPy has no erf. Abramowitz and Stegun 7.1.6 has only positive terms, so nothing cancels.
    wide = np.clip(x.astype(np.float64), -4.5, 4.5)
    twice_square = 2 * wide * wide
    series = np.ones_like(wide)
    for n in range(20 + int(1.4 * np.fmax.reduce(twice_square, axis=None, initial=0)), 0, -1):
        series *= twice_square
        series /= 2 * n + 1
        series += 1
    return (2 / math.sqrt(math.pi) * wide * np.exp(-wide * wide) * series).astype(x.dtype)


def convert(x: Array, dtype: DType) -> Array:
    """Cast an array. From float to integer it truncates and saturates, and NaN becomes 0."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
    # float64 cannot represent the largest int64, so that cannot be a bound of a clip.
    too_large = wide >= float(limits.max)
    inside = np.where(too_large, 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(too_large, dtype.type(limits.max), inside)


NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "clz": _count_leading_zeros,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "where": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "round": _round_away,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": _erf,
    "pow": np.power,
    "atan2": np.arctan2,
}


def compute(op: str, dtype: DType, *operands: Array) -> Array:
    """Apply one operation whose result has the type `dtype`."""
    if op == "cast":
        return np.asarray(convert(operands[0], dtype))
    if op == "bitcast":
        return operands[0].view(dtype)
    return np.asarray(NUMPY[op](*operands))
