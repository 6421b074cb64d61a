"""Typed scalar expressions: a formula is written once, and each backend spells it.

Equal expressions are one object, so `is` compares them and common parts are shared for free.
Types never promote: a Python number takes the type of the other operand, and all else is a cast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from tflrun.errors import OperandError
from tflrun.forking import run_lock
from tflrun.ir.buffer import Buffer
from tflrun.ir.scalar_ops import compute
from tflrun.ir.types import BOOL, DType

Term: TypeAlias = "Expr | bool | int | float | np.generic"
E = TypeVar("E", bound="Expr")

_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_interning = run_lock()
_NOTHING: frozenset[Any] = frozenset()


class Expr:
    """`op` is one of `scalar_ops`, or "constant", "variable", or what a subclass adds."""

    __slots__ = (
        "__weakref__", "args", "buffers", "depth", "dtype", "op", "payload", "reduces", "variables",
    )  # fmt: skip
    __array_ufunc__ = None  # makes `numpy_scalar + expr` come here

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    payload: Any
    variables: frozenset[str]  # the names it depends on
    buffers: frozenset[Buffer]  # the memory it reads
    reduces: bool  # whether it holds a reduction
    depth: int

    @classmethod
    def make(cls: type[E], op: str, args: tuple[Expr, ...], dtype: DType, payload: Any = None) -> E:
        # By bits, since NaN differs from itself and -0.0 does not differ from 0.0.
        identity = payload.tobytes() if isinstance(payload, np.generic) else payload
        key = (cls, op, args, dtype, identity)
        known: E | None = _interned.get(key)
        if known is not None:
            return known
        made = cls()
        made.op, made.args, made.dtype, made.payload = op, args, dtype, payload
        variables, buffers, reduces, depth = _NOTHING, _NOTHING, op == "reduce", 0
        for arg in args:
            variables = variables | arg.variables if variables else arg.variables
            buffers = buffers | arg.buffers if buffers else arg.buffers
            reduces |= arg.reduces
            depth = max(depth, arg.depth + 1)
        made.variables, made.buffers, made.reduces, made.depth = variables, buffers, reduces, depth
        made._complete()
        with _interning:
            made = _interned.setdefault(key, made)
        return made

    def _complete(self) -> None:
        """Fill in whatever does not simply follow from the arguments."""
        if self.op == "variable":
            self.variables = frozenset([self.payload])

    def with_args(self, args: Sequence[Any]) -> Expr:
        """The same operation on other arguments, simplified anew."""
        return operate(self.op, self.dtype, *args)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def cast(self, dtype: DTypeLike) -> Expr:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else operate("cast", dtype, self)

    def bitcast(self, dtype: DTypeLike) -> Expr:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else operate("bitcast", dtype, self)

    def __add__(self, other: Term) -> Expr:
        return binary("add", self, other)

    def __radd__(self, other: Term) -> Expr:
        return binary("add", self, other)

    def __sub__(self, other: Term) -> Expr:
        return binary("sub", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return binary("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return binary("mul", self, other)

    def __rmul__(self, other: Term) -> Expr:
        return binary("mul", self, other)

    def __truediv__(self, other: Term) -> Expr:
        """As in C: integers truncate."""
        return binary("div", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return binary("div", other, self)

    def __neg__(self) -> Expr:
        return operate("neg", self.dtype, self)

    def __abs__(self) -> Expr:
        return operate("abs", self.dtype, self)

    def __invert__(self) -> Expr:
        return operate("not", self.dtype, self)

    def __and__(self, other: Term) -> Expr:
        return binary("and", self, other)

    def __or__(self, other: Term) -> Expr:
        return binary("or", self, other)

    def __xor__(self, other: Term) -> Expr:
        return binary("xor", self, other)

    def __lshift__(self, other: Term) -> Expr:
        return binary("shl", self, other)

    def __rlshift__(self, other: Term) -> Expr:
        return binary("shl", other, self)

    def __rshift__(self, other: Term) -> Expr:
        return binary("shr", self, other)

    def __lt__(self, other: Term) -> Expr:
        return binary("lt", self, other, BOOL)

    def __le__(self, other: Term) -> Expr:
        return binary("le", self, other, BOOL)

    def __gt__(self, other: Term) -> Expr:
        return binary("lt", other, self, BOOL)

    def __ge__(self, other: Term) -> Expr:
        return binary("le", other, self, BOOL)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while it is traced; use where()")

    def __repr__(self) -> str:
        if not self.args:
            return str(self.payload)
        shown = [repr(arg) for arg in self.args] if self.depth < 8 else ["..."]
        if self.payload is not None:
            shown.insert(0, str(self.payload))
        return f"{self.op}({', '.join(shown)})"


def constant(value: Any, dtype: DTypeLike) -> Expr:
    dtype = np.dtype(dtype)
    if dtype.kind in "iu" and isinstance(value, float | np.floating):
        raise OperandError(f"{value} is not an {dtype}")
    return Expr.make("constant", (), dtype, dtype.type(value))


def variable(name: str, dtype: DType) -> Expr:
    return Expr.make("variable", (), dtype, name)


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def unify(a: Term, b: Term) -> tuple[Expr, Expr]:
    """Two operands as expressions of one type."""
    if not isinstance(a, Expr):
        if not isinstance(b, Expr):
            raise TypeError("one operand must be an expression, to give the type")
        return constant(a, b.dtype), b
    if not isinstance(b, Expr):
        return a, constant(b, a.dtype)
    if a.dtype != b.dtype:
        raise OperandError(f"operands have different types: {a.dtype} and {b.dtype}")
    return a, b


def binary(op: str, a: Term, b: Term, dtype: DType | None = None) -> Expr:
    left, right = unify(a, b)
    return operate(op, left.dtype if dtype is None else dtype, left, right)


def operate(op: str, dtype: DType, *args: Expr) -> Expr:
    """One of `scalar_ops`, unless its result is plain already."""
    if all(arg.is_constant for arg in args):
        with np.errstate(all="ignore"):
            value = compute(op, dtype, *(np.asarray(arg.payload, arg.dtype) for arg in args))
        return constant(value[()], dtype)
    if op == "where" and (args[0].is_constant or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if op in ("and", "or") and dtype == BOOL:
        neutral = TRUE if op == "and" else FALSE
        for one, other in (args, args[::-1]):
            if one.is_constant or one is other:
                return other if one is neutral else one
    if len(args) == 2 and args[1].is_constant:
        if op in ("mul", "div") and args[1].payload == 1:
            return args[0]
        if op in ("add", "sub", "shl", "shr") and dtype.kind in "iu" and args[1].payload == 0:
            return args[0]
    return Expr.make(op, args, dtype)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each expression once, after its arguments; with `enter`, only those that it admits."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            if enter is None or enter(expr):
                stack.append((expr, True))
                stack.extend([(arg, False) for arg in reversed(expr.args)])


def rewrite(
    roots: Sequence[Expr], change: Callable[[Expr], Expr], enter: Callable[[Expr], bool]
) -> list[Expr]:
    """Rebuild what `enter` admits from the leaves up, passing each part through `change`."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots, enter):
        args = tuple([done.get(arg, arg) for arg in expr.args])
        done[expr] = change(expr if args == expr.args else expr.with_args(args))
    return [done.get(root, root) for root in roots]


def substitute(roots: Sequence[Expr], values: Mapping[str, Expr]) -> list[Expr]:
    """Replace variables by name, all at once."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots, lambda expr: not expr.variables.isdisjoint(values)):
        args = [done.get(arg, arg) for arg in expr.args]
        done[expr] = expr.with_args(args) if args else values[min(expr.variables)]
    return [done.get(root, root) for root in roots]
