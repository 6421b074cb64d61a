"""Cheaper formulas for functions of 8-bit operands, each verified on every possible input."""

import functools
import itertools

import numpy as np

from tflrun.ir.evaluate import Formula, apply, evaluate
from tflrun.ir.expr import Expr, variable
from tflrun.ir.functions import clamp, maximum, minimum
from tflrun.ir.types import INT32, INT64, Array, DType
from tflrun.ir.view import lookup

_NUDGES = sorted(itertools.product(range(-3, 4), repeat=2), key=lambda pair: sum(map(abs, pair)))


def tabulated(exact: Formula, *operands: Expr) -> Expr:
    """Apply an integer formula, as a clamp or a table lookup if only one 8-bit operand varies."""
    varying = {operand for operand in operands if not operand.is_constant}
    x = next(iter(varying), operands[0])
    if len(varying) != 1 or x.dtype.itemsize != 1:
        return exact(*operands)
    traced = exact(*(variable("x", x.dtype) if each is x else each for each in operands))
    keys = _all_values(x.dtype)
    table = np.broadcast_to(evaluate([traced], {"x": keys})[0], keys.shape)
    if table.dtype.kind == "b":
        return exact(*operands)
    low, high = int(table.min()), int(table.max())
    middle = np.argmin(np.abs(table - (low + high) / 2))
    offset = int(table[middle]) - int(keys[middle])
    if np.array_equal(table, np.clip(keys.astype(INT64) + offset, low, high)):
        if offset or table.dtype != x.dtype:
            x = x.cast(INT32) + offset
        x = maximum(x, low) if low > int(keys[0]) + offset else x
        x = minimum(x, high) if high < int(keys[-1]) + offset else x
        return x.cast(table.dtype)
    return lookup(table, x, int(keys[0]))


def as_weighted_sum(exact: Formula, slopes: tuple[float, float], x: Expr, y: Expr) -> Expr:
    """Apply a nearly linear formula, as (a * x + b * y + c) >> n if some a, b and c are exact."""
    if x.dtype.itemsize != 1 or x.dtype != y.dtype or x.is_constant or y.is_constant:
        return exact(x, y)
    traced = exact(variable("x", x.dtype), variable("y", y.dtype))
    return (_fit(traced, slopes, x.dtype) or exact)(x, y)


@functools.lru_cache(maxsize=1024)
def _fit(traced: Expr, slopes: tuple[float, float], dtype: DType) -> Formula | None:
    """Search near `slopes` for a weighted sum that equals `traced` on all 65,536 inputs."""
    xs, ys = np.meshgrid(_all_values(dtype), _all_values(dtype), sparse=True)
    table = np.broadcast_to(evaluate([traced], {"x": xs, "y": ys})[0], (256, 256))
    low, high = int(table.min()), int(table.max())
    # The sum is centred on zero, so every bit that its range leaves free can be a fraction bit.
    bits = 31 - (int(128 * (abs(slopes[0]) + abs(slopes[1]))) + 2).bit_length()
    if low == high or bits < 16:
        return None
    # An input bounds c from below unless its result is clamped to `low`, and likewise from above.
    # Only those that were rounded the furthest can give the tightest bounds.
    rounding = table - (slopes[0] * xs + slopes[1] * ys)
    floors = _furthest(rounding, table > low, table, xs.ravel())
    ceilings = _furthest(np.negative(rounding, out=rounding), table < high, table, xs.ravel())
    for nudge in _NUDGES:
        a, b = (round(slope * 2**bits) + by for slope, by in zip(slopes, nudge, strict=True))
        c = int(np.max([2**bits, -a, -b] @ floors))
        if c < np.min([2**bits, -a, -b] @ ceilings) + 2**bits:
            break
    else:
        return None
    centre = round(((a + b) * float(xs.mean()) + c) / 2**bits)
    start = np.int64(c - (centre << bits)).astype(INT32)

    def short(x: Expr, y: Expr) -> Expr:
        total = x.cast(INT32) * a + y.cast(INT32) * b + start
        return clamp((total >> bits) + centre, low, high).cast(table.dtype)

    return short if np.array_equal(apply(short, xs, ys), table) else None


def _furthest(rounding: Array, counted: Array, table: Array, values: Array) -> Array:
    """Return rows of results, x and y, for the counted inputs with about the largest rounding."""
    largest = rounding.max(where=counted, initial=-np.inf)
    rows, columns = np.divmod(np.flatnonzero((rounding > largest - 0.01) & counted), values.size)
    return np.array([table[rows, columns], values[columns], values[rows]], INT64)


def _all_values(dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    return np.arange(limits.min, limits.max + 1).astype(dtype)
