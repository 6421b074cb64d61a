"""Operations that only this backend has. `arithmetic` spells them."""

from collections.abc import Sequence
from typing import Any

from tflrun.ir.expr import Expr, Term, constant
from tflrun.ir.types import INT32, DType


class Native(Expr):
    """NumPy has no spelling for it, so it is never folded."""

    __slots__ = ()

    def with_args(self, args: Sequence[Any]) -> Expr:
        return Native.make(self.op, tuple(args), self.dtype)


def native(op: str, *terms: Term) -> Expr:
    dtype = next(term.dtype for term in terms if isinstance(term, Expr))
    args = [term if isinstance(term, Expr) else constant(term, dtype) for term in terms]
    return Native.make(op, tuple(args), dtype)


def fma(a: Term, b: Term, c: Term) -> Expr:
    """a * b + c, rounded once where the processor can."""
    return native("fma", a, b, c)


def whole(x: Expr, dtype: DType) -> Expr:
    """The whole part of a float, which is known to fit this type."""
    return Native.make("whole", (x,), dtype)


def wide_product(a: Expr, b: Expr, addend: Expr, shift: int) -> Expr:
    """int32((int64(a) * b + addend) >> shift), for int32 factors and a shift of at most 32."""
    return Native.make("wide_product", (a, b, addend, constant(shift, INT32)), INT32)
