"""Peephole rules that shorten the requantization of integer layers. Every result stays exact.

Each rule returns a cheaper expression, or None if range analysis cannot prove that it is equal.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import permutations, product

import numpy as np

from tflrun.backends.cpu.fingerprint import may_study, value_range
from tflrun.backends.cpu.llvm.native import wide_product
from tflrun.ir.expr import TRUE, Expr, constant, operate, rewrite
from tflrun.ir.types import INT32, INT64, DType
from tflrun.ir.view import Load

Bounds = tuple[int, int]

# These are monotonic in each argument, so their extremes occur at the arguments' extremes.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "cast": int,
    "max": max,
    "min": min,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "wide_product": lambda a, b, addend, shift: (a * b + addend) >> shift,
}


def has_rule(op: str, dtype: DType) -> bool:
    """Whether `shorten` might rewrite such an operation."""
    return op in _RULES and (dtype.kind in "iu" or op == "cast")


def shorten(roots: Sequence[Expr]) -> list[Expr]:
    def change(expr: Expr) -> Expr:
        if has_rule(expr.op, expr.dtype):
            shorter = _RULES[expr.op](expr)
            return expr if shorter is None else shorter
        return expr

    return rewrite(roots, change, lambda _: True)


def bounds(expr: Expr, depth: int = 8) -> Bounds:
    """Return the least and the greatest value that an integer expression can have."""
    limits, known = _limits(expr.dtype), _unwrapped_bounds(expr, depth)
    return known if known and limits[0] <= known[0] and known[1] <= limits[1] else limits


@functools.cache
def _limits(dtype: DType) -> Bounds:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _unwrapped_bounds(expr: Expr, depth: int) -> Bounds | None:
    if expr.is_constant:
        return int(expr.payload), int(expr.payload)
    if isinstance(expr, Load) and may_study(expr.payload):
        low, high = value_range(expr.payload.data)
        return (low, high) if expr.mask is TRUE else (min(low, 0), max(high, 0))
    if not depth or expr.op not in _MONOTONIC or expr.args[0].dtype.kind not in "iu":
        return None
    ranges = [bounds(arg, depth - 1) for arg in expr.args]
    if expr.op in ("shl", "shr"):
        ranges[1] = max(ranges[1][0], 0), max(min(ranges[1][1], 63), 0)
    corners = [_MONOTONIC[expr.op](*corner) for corner in product(*ranges)]
    return min(corners), max(corners)


def _cast(expr: Expr) -> Expr | None:
    """Drop an intermediate cast that loses nothing, or recognize a scaled product."""
    (x,) = expr.args
    if x.op == "cast" and x.dtype.kind in "iu" and x.args[0].dtype.kind in "iu":
        (low, high), limits = bounds(x.args[0]), _limits(x.dtype)
        if limits[0] <= low and high <= limits[1]:
            return x.args[0].cast(expr.dtype)
    if expr.dtype == INT32 and x.dtype == INT64 and x.op == "shr":
        return _scaled_product(*x.args)
    return None


def _scaled_product(total: Expr, count: Expr) -> Expr | None:
    """Rewrite int32((a * b + c) >> count) as a `wide_product`, if both factors fit an int32."""
    term, addend = total.args if total.op == "add" else (total, constant(0, INT64))
    if term.op != "mul":
        return None
    if not all(low >= -(2**31) and high < 2**31 for low, high in map(bounds, term.args)):
        return None
    a, b = shorten([factor.cast(INT32) for factor in term.args])
    if count.is_constant and count.payload <= 32:
        return wide_product(a, b, addend, int(count.payload))
    if bounds(count)[0] >= 32:
        return wide_product(a, b, addend, 32) >> (count.cast(INT32) - 32)
    return None


def _shift(expr: Expr) -> Expr | None:
    """Fold the rounding in ((h >> n) + 1) >> 1 into h, where h is a product shifted right by 31.

    Where results may be negative, h has its sign added first, so that ties round away from zero.
    """
    total, one = expr.args
    if one is not constant(1, INT32) or total.op != "add" or total.args[1] is not one:
        return None
    shifted = total.args[0]
    high, count = shifted.args if shifted.op == "shr" else (shifted, constant(0, INT32))
    signed = high.op == "add" and high.args[1] is high.args[0] >> 31
    high = high.args[0] if signed else high
    if not _is_product(high, 31) or bounds(count)[1] > 30:
        return None
    a, b, addend, _ = high.args
    if signed:
        return _signed_rounding(a, b, count) if addend is constant(2**30, INT64) else None
    # Otherwise h, or h + 1, could have wrapped.
    if reach(b) >= 2**31 - 1 or reach(addend) > 2**30:
        return None
    return wide_product(a, b, addend + (2**31 << count.cast(INT64)), 32) >> count


def _signed_rounding(a: Expr, b: Expr, count: Expr) -> Expr | None:
    """Take h from the high half of a product, which needs no shifts.

    For b >= 2**30, the int32 b + b is 2b - 2**32, so a must be added back. The sign of a serves for
    that of h: where they differ, h is 0, and so is the result either way.
    """
    least, most = bounds(b)
    if least < 2**30 or most + (1 << bounds(count)[1]) >= 2**31:  # h and its rounding could wrap
        return None
    addend = (2**32 << count.cast(INT64)) + 2**31
    return (wide_product(a, b + b, addend, 32) + (a + (a >> 31))) >> (count + 1)


def _sum(expr: Expr) -> Expr | None:
    """Move an added constant through clamps and other constants, into a product's addend."""
    x, term = expr.args
    if not term.is_constant or expr.dtype != INT32:
        return None
    number = int(term.payload)
    if x.op == "add" and x.args[1].is_constant:
        return _plus(x.args[0], x.args[1] + term)
    if x.op in ("min", "max") and x.args[1].is_constant:
        if max(map(reach, x.args)) + abs(number) < 2**31:
            return operate(x.op, INT32, _plus(x.args[0], term), x.args[1] + term)
    elif x.op == "shr" and _is_product(x.args[0], 32):
        (a, b, addend, _), count = x.args[0].args, x.args[1]
        if reach(addend) + (abs(number) << 32 + min(reach(count), 31)) < 2**62:
            return wide_product(a, b, _plus_shifted(addend, number << 32, count), 32) >> count
    return None


def _plus_shifted(addend: Expr, number: int, count: Expr) -> Expr:
    """Return addend + (number << count), with a single shift if the addend has one already."""
    count = count.cast(INT64)
    for shifted, rest in permutations(addend.args) if addend.op == "add" else ():
        if shifted.op == "shl" and shifted.args[0].is_constant and shifted.args[1] is count:
            return rest + ((shifted.args[0] + number) << count)
    return addend + (number << count)


def _plus(x: Expr, term: Expr) -> Expr:
    total = x + term
    shorter = _sum(total) if total.op == "add" else None
    return total if shorter is None else shorter


def reach(expr: Expr) -> int:
    """Return the largest magnitude that an integer expression can have."""
    return max(map(abs, bounds(expr)))


def _is_product(expr: Expr, shift: int) -> bool:
    return expr.op == "wide_product" and expr.args[3].payload == shift


_RULES = {"cast": _cast, "shr": _shift, "add": _sum}
