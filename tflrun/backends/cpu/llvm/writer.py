"""Writes one function of LLVM IR as text.

It does the two optimizations that kernels need, so that none of LLVM's slow ones has to run: an
instruction without effects is written once, and in the outermost loop that its operands allow.
Loads count as such, since a kernel never reads what it writes and every loop runs at least once.

Every memory access states its alignment. Without one, LLVM assumes the type's own, which is 16
bytes for `<3 x i32>`, and picks instructions that fault on any other address.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_ALIGNMENT = 1  # bytes: a vector may start at any element, and a file's weights at any byte
_UNSTATED_ALIGNMENT = re.compile(r"(%\S+ = )?(load|store|atomicrmw|cmpxchg) (?!.*, align \d)")


class Value(NamedTuple):
    name: str  # a register, a global or a literal
    element: str  # "i32", "float", "ptr"
    lanes: int = 1  # 1 is a scalar, which stands for every lane where it meets a vector
    depth: int = 0  # how many loops enclose its definition

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def mangled(self) -> str:
        """Its type, as the names of intrinsics have it."""
        return f"v{self.lanes}" * (self.lanes > 1) + _MANGLED.get(self.element, self.element)

    @property
    def is_literal(self) -> bool:
        return self.name[0] not in "%@"

    def __str__(self) -> str:
        name, element, lanes, _ = self
        return f"{element} {name}" if lanes == 1 else f"<{lanes} x {element}> {name}"


class Offset(NamedTuple):
    """An i64 with its constant part kept apart, so that it ends up inside an address."""

    variable: Value | None = None
    constant: int = 0

    def plus(self, constant: int) -> Offset:
        return Offset(self.variable, self.constant + constant)

    @property
    def depth(self) -> int:
        return self.variable.depth if self.variable else 0


@dataclass
class Loop:
    """The body replaces `carried` by the next turn's values. Afterwards it holds the last."""

    index: Offset
    carried: list[Value]
    again: Value | None = None  # the same as the index would tell, if the body knows it for less


@dataclass
class _Scope:
    label: str  # of the block that its last line is in
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)

    def append(self, instruction: str) -> None:
        if _UNSTATED_ALIGNMENT.match(instruction):
            raise ValueError(f"a memory access must state its alignment: {instruction}")
        self.lines.append(instruction)


def type_name(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: float, element: str = "i64") -> Value:
    if element in ("float", "double"):
        return Value("0x" + struct.pack(">d", number).hex(), element)
    return Value(str(int(number)), element)


def literals(numbers: Iterable[int], element: str = "i32") -> Value:
    parts = [f"{element} {number}" for number in numbers]
    return Value(f"<{', '.join(parts)}>", element, len(parts))


def load_instruction(pointer: Value, element: str, lanes: int) -> str:
    return f"load {type_name(element, lanes)}, {pointer}, align {_ALIGNMENT}"


class Writer:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._scopes = [_Scope("entry")]
        self._allocations: list[str] = []
        self._names = 0

    @property
    def body(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._scopes[0].lines, "ret void"])

    def pure(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        depth = max([operand.depth for operand in operands])
        scope = self._scopes[depth]
        result = scope.known.get(text)
        if result is None:
            result = scope.known[text] = Value("%" + self._name(), element, lanes, depth)
            scope.append(f"{result.name} = {text}")
        return result

    def here(self, element: str, lanes: int, text: str) -> Value:
        """A result that depends on when it is computed."""
        result = Value("%" + self._name(), element, lanes, len(self._scopes) - 1)
        self.effect(f"{result.name} = {text}")
        return result

    def effect(self, text: str) -> None:
        self._scopes[-1].append(text)

    def stack(self, size: int) -> Value:
        room = Value("%" + self._name(), "ptr")
        self._allocations.append(f"{room.name} = alloca [{size} x i8], align 64")
        return room

    @contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        carried: Sequence[Value] = (),
        may_be_empty: bool = False,
    ) -> Iterator[Loop]:
        """One that `may_be_empty` carries nothing, and its loads must be safe even then."""
        if isinstance(start, int) and stop == start + 1:
            yield Loop(Offset(None, start), list(carried))
            return
        start, stop = (literal(end) if isinstance(end, int) else end for end in (start, stop))
        head, after, depth = self._name(), self._name(), len(self._scopes)
        initial = [start, *carried]
        phis = [Value("%" + self._name(), v.element, v.lanes, depth) for v in initial]
        loop = Loop(Offset(phis[0]), phis[1:])
        enter = f"br label %{head}"
        if may_be_empty:
            enter = f"br {self.binary('icmp ne', start, stop)}, label %{head}, label %{after}"
        self._scopes.append(_Scope(head))
        yield loop
        following = self.here("i64", 1, f"add nsw {phis[0]}, 1")
        again = loop.again or self.here("i1", 1, f"icmp ne {following}, {stop.name}")
        inner, outer = self._scopes.pop(), self._scopes[-1]
        outer.lines += [enter, f"{head}:"]
        for phi, first, later in zip(phis, initial, [following, *loop.carried], strict=True):
            sources = f"[{first.name}, %{outer.label}], [{later.name}, %{inner.label}]"
            outer.lines.append(f"{phi.name} = phi {phi.type} {sources}")
        outer.lines += [*inner.lines, f"br {again}, label %{head}, label %{after}", f"{after}:"]
        outer.label = after
        loop.carried = [value._replace(depth=depth - 1) for value in loop.carried]

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Write before the open loops that are deeper than this."""
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        yield
        self._scopes += inner

    def either(self, condition: Value, like: Value, then: str, otherwise: str) -> Value:
        """Branches to one of two instructions, whose results have the type of `like`."""
        yes, no, after = self._name(), self._name(), self._name()
        self.effect(f"br {condition}, label %{yes}, label %{no}")
        sources = []
        for label, text in ((yes, then), (no, otherwise)):
            self.effect(f"{label}:")
            sources.append(f"[{self.here(like.element, like.lanes, text).name}, %{label}]")
            self.effect(f"br label %{after}")
        self.effect(f"{after}:")
        self._scopes[-1].label = after
        return self.here(like.element, like.lanes, f"phi {like.type} {', '.join(sources)}")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.is_literal:
            return Value(f"splat ({value})", value.element, lanes)
        text = f"insertelement {type_name(value.element, lanes)} poison, {value}, i64 0"
        first = self.pure(value.element, lanes, text, value)
        text = f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(value.element, lanes, text, first)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max([value.lanes for value in values])
        return [self.splat(value, lanes) for value in values]

    def binary(self, op: str, a: Value, b: Value | int) -> Value:
        a, b = self.alike(a, literal(b, a.element) if isinstance(b, int) else b)
        element = "i1" if "cmp" in op else a.element
        return self.pure(element, a.lanes, f"{op} {a}, {b.name}", a, b)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        parts = self.alike(condition, then, otherwise)
        return self.pure(then.element, parts[0].lanes, f"select {_listed(parts)}", *parts)

    def convert(self, op: str, value: Value, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or value.lanes
        if (element, lanes) == (value.element, value.lanes):
            return value
        return self.pure(element, lanes, f"{op} {value} to {type_name(element, lanes)}", value)

    def shuffle(self, a: Value, picks: Sequence[int], b: Value | None = None) -> Value:
        """Lanes of a, and then of b, by their numbers."""
        if list(picks) == list(range(a.lanes)):
            return a
        if len(picks) == 1 and b is None:
            return self.pure(a.element, 1, f"extractelement {a}, i64 {picks[0]}", a)
        b = b or Value("poison", a.element, a.lanes)
        return self.pure(a.element, len(picks), f"shufflevector {a}, {b}, {literals(picks)}", a, b)

    def invocation(self, name: str, result: str, *args: Value) -> str:
        """The text of a call, with its function declared."""
        if name.startswith("llvm.masked."):
            raise ValueError(f"{name} takes an alignment: use masked_load or masked_store")
        return self._declared_call(name, result, *args)

    def call(self, name: str, like: Value, *args: Value) -> Value:
        return self.pure(like.element, like.lanes, self.invocation(name, like.type, *args), *args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """One whose operands and result have the same type."""
        alike = self.alike(*args)
        return self.call(f"llvm.{name}.{alike[0].mangled}", alike[0], *alike)

    def settled(self, offset: Offset) -> Value:
        if offset.variable is None:
            return literal(offset.constant)
        if not offset.constant:
            return offset.variable
        return self.binary("add nsw", offset.variable, offset.constant)

    def weighted_sum(self, parts: Iterable[tuple[Offset, int]], constant: int = 0) -> Offset:
        total = None
        for part, weight in sorted(parts, key=lambda item: item[0].depth):
            constant += part.constant * weight
            if (term := part.variable) and weight:
                term = term if weight == 1 else self.binary("mul nsw", term, weight)
                total = term if total is None else self.binary("add nsw", total, term)
        return Offset(total, constant)

    def divided(self, offset: Offset, divisor: int, op: str = "udiv") -> Offset:
        """The quotient of a number that is not negative, or with "urem" its remainder."""
        if offset.variable is None:
            return Offset(None, divmod(offset.constant, divisor)[op == "urem"])
        if divisor == 1:
            return offset if op == "udiv" else Offset()
        return Offset(self.binary(op, self.settled(offset), divisor))

    def advanced(self, pointer: Value, element: str, by: Offset | int) -> Value:
        offset = by if isinstance(by, Offset) else Offset(None, by)
        steps = [offset.variable, literal(offset.constant) if offset.constant else None]
        for step in filter(None, steps):
            text = f"getelementptr {element}, {pointer}, {step}"
            pointer = self.pure("ptr", step.lanes, text, pointer, step)
        return pointer

    def load(self, pointer: Value, element: str, lanes: int = 1) -> Value:
        text = f"{load_instruction(pointer, element, lanes)}, !invariant.load !{{}}"
        return self.pure(element, lanes, text, pointer)

    def reload(self, pointer: Value, element: str, lanes: int) -> Value:
        """Load what this function has stored. Unlike `load`, it is neither shared nor hoisted."""
        return self.here(element, lanes, load_instruction(pointer, element, lanes))

    def store(self, pointer: Value, value: Value) -> None:
        self.effect(f"store {value}, {pointer}, align {_ALIGNMENT}")

    def masked_load(self, pointer: Value, mask: Value, otherwise: Value) -> str:
        """The text of a masked load, or of a gather if `pointer` is a vector."""
        kind = "load" if pointer.lanes == 1 else "gather"
        name = f"llvm.masked.{kind}.{otherwise.mangled}.{pointer.mangled}"
        alignment = literal(_ALIGNMENT, "i32")
        return self._declared_call(name, otherwise.type, pointer, alignment, mask, otherwise)

    def masked_store(self, pointer: Value, value: Value, mask: Value) -> None:
        """Write a masked store, or a scatter if `pointer` is a vector."""
        kind = "store" if pointer.lanes == 1 else "scatter"
        name = f"llvm.masked.{kind}.{value.mangled}.{pointer.mangled}"
        alignment = literal(_ALIGNMENT, "i32")
        self.effect(self._declared_call(name, "void", value, pointer, alignment, mask))

    def prefetch(self, pointer: Value) -> None:
        hints = [literal(hint, "i32") for hint in (0, 2, 1)]  # to read, into L2, as data
        self.effect(self.invocation("llvm.prefetch.p0", "void", pointer, *hints))

    def _declared_call(self, name: str, result: str, *args: Value) -> str:
        self.declarations[f"declare {result} @{name}({', '.join(a.type for a in args)})"] = None
        return f"call {result} @{name}({_listed(args)})"

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"


def _listed(values: Sequence[Value]) -> str:
    return ", ".join(map(str, values))
