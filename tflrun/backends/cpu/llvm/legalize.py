"""Rewrites the operations that LLVM lacks, or whose LLVM instruction has other semantics."""

from collections.abc import Callable, Sequence

import numpy as np

from tflrun.backends.cpu.llvm import elementary, integers, widened
from tflrun.backends.cpu.llvm.native import native, whole
from tflrun.ir.expr import Expr, constant, operate, rewrite, walk
from tflrun.ir.functions import clamp, equal, maximum, not_equal, where
from tflrun.ir.index import Index
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import Reduction
from tflrun.ir.types import FLOAT16, FLOAT32, FLOAT64, INT16, INT32, DType

_ONLY_MOVE = ("bitcast", "constant", "load", "variable", "where")
_ON_FLOAT32: dict[str, Callable[..., Expr]] = {
    "exp": elementary.exp,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "sin": widened.sin,
    "cos": widened.cos,
    "atan2": widened.atan2,
    "pow": widened.power,
    "rem": widened.remainder,
}
_MAY_CHANGE = ("cast", "div", "round", *_ON_FLOAT32)


def legalize(kernel: Kernel) -> Kernel:
    return kernel.with_expressions(legal)


def legal(roots: Sequence[Expr]) -> Sequence[Expr]:
    """Rewrite expressions into operations that `arithmetic` can emit as they are."""
    # Most kernels need none of the rewrites, and looking costs less than rewriting.
    used = {(expr.op, expr.dtype) for expr in walk(roots)}
    ops = {op for op, _ in used}
    if any(integers.has_rule(*each) for each in used):
        roots = integers.shorten(roots)
    if ("cast", INT16) in used:
        roots = rewrite(roots, _widened_small_cast, lambda _: True)
    if "exp" in ops:
        roots = rewrite(roots, _sigmoid, lambda _: True)
    if not ops.isdisjoint(_MAY_CHANGE) or any(dtype == FLOAT16 for _, dtype in used):
        roots = rewrite(roots, _legal, lambda _: True)
    return roots


def _sigmoid(expr: Expr) -> Expr:
    one = constant(1, FLOAT32)
    if expr.op == "div" and expr.args[0] is one and expr.args[1].op == "add":
        power, term = expr.args[1].args
        if power.op == "exp" and power.args[0].op == "neg" and term is one:
            return elementary.sigmoid(power.args[0].args[0])
    return expr


def _widened_small_cast(expr: Expr) -> Expr:
    """Skip the int16 between a float and an int32, through which quantizing saturates."""
    if expr.op == "cast" and expr.args[0].op == "cast":
        (x,) = expr.args[0].args
        if (x.dtype, expr.args[0].dtype, expr.dtype) == (FLOAT32, INT16, INT32):
            return _small_cast(x, -(2**15), 2**15 - 1)
    return expr


def _legal(expr: Expr) -> Expr:
    if isinstance(expr, Index) or expr.op in _ONLY_MOVE:
        return expr
    x = expr.args[0]
    if FLOAT16 in (x.dtype, expr.dtype):
        return _through_float32(expr)
    if x.dtype.kind != "f":
        return _safe_division(expr) if expr.op in ("div", "rem") else expr
    if expr.op == "cast" and expr.dtype.kind in "iu":
        return _saturating_cast(x, expr.dtype)
    if expr.op == "round":
        below_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
        return native("trunc", x + native("copysign", below_half, x))
    if expr.dtype == FLOAT32 and expr.op in _ON_FLOAT32:
        return _ON_FLOAT32[expr.op](*expr.args)
    return expr


def _through_float32(expr: Expr) -> Expr:
    if expr.op == "cast":
        (x,) = expr.args
        if FLOAT32 in (x.dtype, expr.dtype):
            return expr
        return _legal(x.cast(FLOAT32).cast(expr.dtype))
    args = [arg.cast(FLOAT32) for arg in expr.args]
    if isinstance(expr, Reduction):
        return Reduction.make("reduce", tuple(args), FLOAT32, expr.payload).cast(FLOAT16)
    dtype = FLOAT32 if expr.dtype == FLOAT16 else expr.dtype
    return _legal(operate(expr.op, dtype, *args)).cast(expr.dtype)


def _safe_division(expr: Expr) -> Expr:
    """Avoid the integer divisions that trap: by 0, and of the least integer by -1."""
    a, b = expr.args
    is_minus_one = equal(b, -1) if b.dtype.kind == "i" else constant(False, bool)
    b = where(equal(b, 0) | is_minus_one, 1, b)
    if a.dtype.itemsize == 8 or b.is_constant:
        result = operate(expr.op, expr.dtype, a, b)
    else:
        # Vector units divide only floats. These are precise enough for an exact integer quotient.
        wide = FLOAT64 if a.dtype.itemsize == 4 else FLOAT32
        quotient = whole(a.cast(wide) / b.cast(wide), a.dtype)
        result = quotient if expr.op == "div" else a - quotient * b
    return where(is_minus_one, -a, result) if expr.op == "div" else result


def _saturating_cast(x: Expr, dtype: DType) -> Expr:
    """Cast a float to an integer type, saturating at its limits. NaN becomes 0."""
    limits = np.iinfo(dtype)
    if dtype.itemsize < 4:
        return _small_cast(x, int(limits.min), int(limits.max)).cast(dtype)
    number = where(not_equal(x, x), 0, x)
    # The largest integer is not representable as a float, so a clamp cannot produce it.
    return where(x >= float(limits.max), limits.max, maximum(number, limits.min).cast(dtype))


def _small_cast(x: Expr, low: int, high: int) -> Expr:
    """Cast a float to an int32 between two bounds.

    Quantization truncates and clamps before it casts. Those steps are folded into this one.
    """
    while x.op in ("min", "max") and x.args[1].is_constant:
        bound = float(x.args[1].payload)
        if not (bound.is_integer() and low <= bound <= high):
            break
        low, high = (low, int(bound)) if x.op == "min" else (int(bound), high)
        x = x.args[0]
    x = x.args[0] if x.op == "trunc" else x
    return whole(where(not_equal(x, x), 0, clamp(x, low, high)), INT32)
