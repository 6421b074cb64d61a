"""Operations that only this backend has. `arithmetic` emits them."""

from collections.abc import Sequence
from typing import Any

from tflrun.ir.expr import Expr, Term, constant
from tflrun.ir.types import INT32, DType

PATCHED = "patched_by_"


class Native(Expr):
    """An operation that NumPy cannot evaluate, so it is never constant-folded."""

    __slots__ = ()

    def with_args(self, args: Sequence[Any]) -> Expr:
        return Native.make(self.op, tuple(args), self.dtype)


def native(op: str, *terms: Term) -> Expr:
    dtype = next(term.dtype for term in terms if isinstance(term, Expr))
    args = [term if isinstance(term, Expr) else constant(term, dtype) for term in terms]
    return Native.make(op, tuple(args), dtype)


def fma(a: Term, b: Term, c: Term) -> Expr:
    """Return a * b + c, rounded once where the processor can."""
    return native("fma", a, b, c)


def patched(function: str, usual: Expr, rare: Expr, *args: Expr) -> Expr:
    """Return `usual`, except in the `rare` lanes, which call this function of the C library."""
    return Native.make(PATCHED + function, (usual, rare, *args), usual.dtype)


def whole(x: Expr, dtype: DType) -> Expr:
    """Truncate a float to an integer type that it is known to fit."""
    return Native.make("whole", (x,), dtype)


def wide_product(a: Expr, b: Expr, addend: Expr, shift: int) -> Expr:
    """Return int32((int64(a) * b + addend) >> shift), for int32 factors and a shift up to 32."""
    return Native.make("wide_product", (a, b, addend, constant(shift, INT32)), INT32)
