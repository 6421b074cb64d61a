"""Typed scalar expressions. A formula is written once, and each backend emits code for it.

Expressions are hash-consed: equal ones are the same object, so `is` compares them and common
subexpressions are shared. Types never promote. A Python number takes the type of the other operand,
and any other conversion needs a cast.
"""

from __future__ import annotations

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from operator import methodcaller
from types import MethodType
from typing import Any, TypeAlias, TypeVar, cast
from weakref import ref

import numpy as np
from numpy.typing import DTypeLike

from tflrun.errors import OperandError
from tflrun.ir.buffer import Buffer
from tflrun.ir.scalar_ops import compute
from tflrun.ir.sizes import Size
from tflrun.ir.types import BOOL, DType

Term: TypeAlias = "Expr | bool | int | float | np.generic"
E = TypeVar("E", bound="Expr")

_NOTHING: frozenset[Any] = frozenset()


class _Entry(ref[Any]):
    """A weak reference in the intern table. `WeakValueDictionary` doubles the cost of `make`."""

    __slots__ = ("remove",)
    remove: Callable[[], None]  # takes its key out of the table, unless a live entry has that key


_interned: dict[tuple[Any, ...], _Entry] = {}
# The callback of an entry is made of C functions, since Python discards a Ctrl-C that arrives
# while a callback runs Python code. The removal is atomic, so the table needs no lock.
_remove_key = partial(_remove_dead_weakref, _interned)
_on_death = methodcaller("remove")


class Expr:
    """An immutable expression. `op` is in `scalar_ops`, "constant", "variable", or a subclass's."""

    __slots__ = (
        "__weakref__", "args", "buffers", "depth", "divisions", "dtype", "is_constant", "op",
        "payload", "reduces", "variables",
    )  # fmt: skip
    __array_ufunc__ = None  # makes `numpy_scalar + expr` call `__radd__`

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    payload: Any
    variables: frozenset[str]  # its free variables
    buffers: tuple[Buffer, ...]  # those that it loads from, in the order that `walk` meets them
    reduces: bool  # whether it contains a reduction
    depth: int
    divisions: int  # how deeply the quotients and remainders of indices nest in it
    is_constant: bool

    @classmethod
    def make(cls: type[E], op: str, args: tuple[Expr, ...], dtype: DType, payload: Any = None) -> E:
        """Return the one expression with these parts, creating it if necessary."""
        # Scalars are compared by their bits, since NaN != NaN and -0.0 == 0.0.
        by_bits = not args and isinstance(payload, np.generic)
        key = (cls, op, args, dtype, payload.tobytes() if by_bits else payload)
        entry = _interned.get(key)
        known: E | None = entry() if entry else None
        if known is not None:
            return known
        made = cls()
        made.op, made.args, made.dtype, made.payload = op, args, dtype, payload
        made.is_constant = op == "constant"
        variables, reduces, depth, divisions = _NOTHING, op == "reduce", 0, 0
        buffers: tuple[Buffer, ...] = ()
        for arg in args:
            # Sharing an argument's set, where it is large enough, saves time and memory.
            if not arg.variables <= variables:
                variables = variables | arg.variables if variables else arg.variables
            if arg.buffers and arg.buffers != buffers:
                buffers = (*dict.fromkeys(buffers + arg.buffers),) if buffers else arg.buffers
            if arg.reduces:
                reduces = True
            if arg.depth >= depth:
                depth = arg.depth + 1
            if arg.divisions > divisions:
                divisions = arg.divisions
        made.variables, made.buffers, made.reduces = variables, buffers, reduces
        made.depth, made.divisions = depth, divisions
        made._complete()
        entry = _Entry(made, _on_death)
        entry.remove = MethodType(_remove_key, key)
        # Another thread may have been quicker, or the last entry may still await its callback.
        while (known := _interned.setdefault(key, entry)()) is None:
            entry.remove()
        return cast("E", known)

    def _complete(self) -> None:
        """Set the attributes that are not simply inherited from the arguments."""
        if self.op == "variable":
            self.variables = frozenset([self.payload])

    def with_args(self, args: Sequence[Any]) -> Expr:
        """Return the same operation on other arguments, simplified again."""
        return operate(self.op, self.dtype, *args)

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
        """Divide as C does: integers truncate."""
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
    # As keys of the cache, 0.0 and -0.0 would be equal.
    cacheable = type(value) is int or (type(value) is float and value != 0)
    return (_cached_constant if cacheable else _constant)(value, dtype)


def _constant(value: Any, dtype: Any) -> Expr:
    dtype = np.dtype(dtype)
    if type(value) is Size:
        from tflrun.ir.index import as_index

        return as_index(value).cast(dtype)
    if dtype.kind in "iu" and isinstance(value, float | np.floating):
        raise OperandError(f"{value} is not an {dtype}")
    return Expr.make("constant", (), dtype, dtype.type(value))


_cached_constant: Callable[[Any, Any], Expr] = lru_cache(maxsize=4096, typed=True)(_constant)


def variable(name: str, dtype: DType) -> Expr:
    return Expr.make("variable", (), dtype, name)


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def unify(a: Term, b: Term) -> tuple[Expr, Expr]:
    """Return both operands as expressions of one type."""
    if not isinstance(a, Expr):
        if not isinstance(b, Expr):
            raise TypeError("one operand must be an expression, to give the type")
        return constant(a, b.dtype), b
    if not isinstance(b, Expr):
        return a, constant(b, a.dtype)
    if a.dtype is not b.dtype and a.dtype != b.dtype:
        raise OperandError(f"operands have different types: {a.dtype} and {b.dtype}")
    return a, b


def binary(op: str, a: Term, b: Term, dtype: DType | None = None) -> Expr:
    left, right = unify(a, b)
    return operate(op, left.dtype if dtype is None else dtype, left, right)


def operate(op: str, dtype: DType, *args: Expr) -> Expr:
    """Apply one of `scalar_ops`, folding constants and dropping identities such as x * 1."""
    if args[0].is_constant and all(arg.is_constant for arg in args):
        return _folded(op, dtype, args)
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


@lru_cache(maxsize=1024)
def _folded(op: str, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    with np.errstate(all="ignore"):
        value = compute(op, dtype, *(np.asarray(arg.payload, arg.dtype) for arg in args))
    return constant(value[()], dtype)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yield each expression once, after its arguments. Skip any subtree that `enter` rejects."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr, Iterator[Expr]]] = []  # each open expression, and its later siblings
    pending = iter(tuple(roots))
    while True:
        for expr in pending:
            if expr not in seen:
                seen.add(expr)
                if enter is None or enter(expr):
                    if expr.args:
                        stack.append((expr, pending))
                        pending = iter(expr.args)
                        break
                    yield expr
        else:
            if not stack:
                return
            expr, pending = stack.pop()
            yield expr


def rewrite(
    roots: Sequence[Expr], change: Callable[[Expr], Expr], enter: Callable[[Expr], bool]
) -> list[Expr]:
    """Rebuild the expressions that `enter` accepts bottom-up, passing each through `change`."""
    done: dict[Expr, Expr] = {}
    for expr in walk(roots, enter):
        args = tuple(map(done.get, expr.args, expr.args))
        done[expr] = change(expr if args == expr.args else expr.with_args(args))
    return [done.get(root, root) for root in roots]


def substitute(roots: Sequence[Expr], values: Mapping[str, Expr]) -> list[Expr]:
    """Replace variables by name, simultaneously."""
    done: dict[Expr, Expr] = {}
    names = frozenset(values)
    for expr in walk(roots, lambda expr: not names.isdisjoint(expr.variables)):
        args = tuple(map(done.get, expr.args, expr.args))
        if not args:
            done[expr] = values[min(expr.variables)]
        elif args != expr.args:
            done[expr] = expr.with_args(args)
    return [done.get(root, root) for root in roots]
