"""Writes one function of LLVM IR as text.

The writer does the two optimizations that kernels need, so that LLVM's slow optimizer need not run:
it eliminates common subexpressions, and hoists loop invariants. It treats loads as pure, since a
kernel never reads what it writes and every loop runs at least once.

Every memory access states its alignment. Without one, LLVM assumes the type's own, which is 16
bytes for `<3 x i32>`, and picks instructions that fault on any other address.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import NamedTuple

from tflrun.classes import dataclass
from tflrun.ir.sizes import Size, equals

_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_ALIGNMENT = 1  # bytes: a vector may start at any element, and a file's weights at any byte
_MEMORY_ACCESSES = ("load ", "store ", "atomicrmw ", "cmpxchg ")


class Value:
    """An operand: a register, a global or a literal. `str` gives it with its type."""

    __slots__ = ("depth", "element", "lanes", "name", "type", "typed")

    def __init__(self, name: str, element: str, lanes: int = 1, depth: int = 0) -> None:
        self.name = name
        self.element = element  # "i32", "float", "ptr"
        self.lanes = lanes  # 1 is a scalar, which is broadcast where it meets a vector
        self.depth = depth  # how many loops enclose its definition
        self.type = element if lanes == 1 else f"<{lanes} x {element}>"
        self.typed = f"{self.type} {name}"

    @property
    def mangled(self) -> str:
        """Its type, as the names of intrinsics have it."""
        return _mangled(self.element, self.lanes)

    @property
    def is_literal(self) -> bool:
        return self.name[0] not in "%@"

    def __str__(self) -> str:
        return self.typed


class Offset(NamedTuple):
    """An i64 whose constant part is kept apart, so that it can become an address's displacement."""

    variable: Value | None = None
    constant: int = 0

    def plus(self, constant: int) -> Offset:
        return Offset(self.variable, self.constant + constant)

    @property
    def depth(self) -> int:
        return self.variable.depth if self.variable else 0


@dataclass
class Loop:
    """An open loop. Its body assigns the next iteration's values to `carried`.

    After the loop, `carried` holds the final values.
    """

    index: Offset
    carried: list[Value]
    again: Value | None = None  # whether to repeat, if the body has a cheaper test than the index


@dataclass
class _Scope:
    label: str  # of the basic block that is being written
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


def _check_alignment(instruction: str) -> None:
    if instruction.startswith(_MEMORY_ACCESSES) and ", align " not in instruction:
        raise ValueError(f"a memory access must state its alignment: {instruction}")


@functools.cache
def _mangled(element: str, lanes: int) -> str:
    return f"v{lanes}" * (lanes > 1) + _MANGLED.get(element, element)


def type_name(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: float, element: str = "i64") -> Value:
    if element in ("float", "double"):
        return Value("0x" + struct.pack(">d", number).hex(), element)
    return _integer(int(number), element)


@functools.lru_cache(maxsize=1024)
def _integer(number: int, element: str) -> Value:
    return Value(str(number), element)


@functools.lru_cache(maxsize=1024)
def literals(numbers: tuple[int, ...]) -> Value:
    """Return a constant vector of i32."""
    parts = [f"i32 {int(number)}" for number in numbers]
    return Value(f"<{', '.join(parts)}>", "i32", len(parts))


def load_instruction(pointer: Value, element: str, lanes: int) -> str:
    return f"load {type_name(element, lanes)}, {pointer.typed}, align {_ALIGNMENT}"


class Writer:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._scopes = [_Scope("entry")]
        self._allocations: list[str] = []
        self._declared: set[str] = set()  # the names of functions that `call` has declared
        self._names = 0

    @property
    def body(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._scopes[0].lines, "ret void"])

    def pure(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """Write an instruction without effects, once and as far out as its operands allow."""
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        scope = self._scopes[depth]
        result = scope.known.get(text)
        if result is None:
            _check_alignment(text)
            self._names += 1
            result = scope.known[text] = Value(f"%v{self._names}", element, lanes, depth)
            scope.lines.append(f"{result.name} = {text}")
        return result

    def here(self, element: str, lanes: int, text: str) -> Value:
        """Write an instruction whose result depends on when it runs, in the innermost loop."""
        _check_alignment(text)
        result = Value("%" + self._name(), element, lanes, len(self._scopes) - 1)
        self._scopes[-1].lines.append(f"{result.name} = {text}")
        return result

    def in_this_block(self, element: str, lanes: int, text: str) -> Value:
        """Write an instruction without effects once in the current basic block, never hoisted."""
        scope = self._scopes[-1]
        if (key := f"{scope.label}: {text}") not in scope.known:
            scope.known[key] = self.here(element, lanes, text)
        return scope.known[key]

    def effect(self, text: str) -> None:
        """Write an instruction without a result, in the innermost loop."""
        _check_alignment(text)
        self._scopes[-1].lines.append(text)

    def stack(self, size: int) -> Value:
        """Allocate `size` bytes on the stack."""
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
        """Open a loop from `start` up to `stop`, or just inline the body if it runs once.

        Loads may be hoisted out of a loop that `may_be_empty`, so they must be safe even then.
        """
        if isinstance(start, int) and isinstance(stop, int) and equals(stop, start + 1):
            yield Loop(Offset(None, start), list(carried))
            return
        start, stop = (end if isinstance(end, Value) else self.number(end) for end in (start, stop))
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
        before, outer.label = outer.label, after
        loop.carried = [Value(v.name, v.element, v.lanes, depth - 1) for v in loop.carried]
        if may_be_empty:
            for number, (first, last) in enumerate(zip(carried, loop.carried, strict=True)):
                text = f"phi {last.type} [{first.name}, %{before}], [{last.name}, %{inner.label}]"
                loop.carried[number] = self.here(last.element, last.lanes, text)

    @contextmanager
    def when(self, condition: Value, carried: Sequence[Value] = ()) -> Iterator[Loop]:
        """Open a block that runs only if the condition holds, as a loop of at most one turn."""
        with self.loop(0, self.convert("zext", condition, "i64"), carried, True) as block:
            block.again = literal(0, "i1")
            yield block

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Write in front of the open loops that are deeper than `depth`."""
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        yield
        self._scopes += inner

    def return_if(self, condition: Value) -> None:
        """Leave the function early. No loop may be open."""
        leave, after = self._name(), self._name()
        self.effect(f"br {condition}, label %{leave}, label %{after}\n{leave}:\nret void\n{after}:")
        self._scopes[-1].label = after

    def either(self, condition: Value, like: Value, then: str, otherwise: str) -> Value:
        """Branch to one of two instructions, whose results have the type of `like`."""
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

    def number(self, number: int, element: str = "i64") -> Value:
        """Return an integer as an operand: a literal, unless it is a free size."""
        if type(number) is Size:
            return self.convert("trunc", self.free_size(number), element)
        return literal(number, element)

    def free_size(self, size: Size) -> Value:
        raise NotImplementedError

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        element = value.element
        if value.is_literal:
            return Value(f"splat ({value.typed})", element, lanes)
        text = f"insertelement <{lanes} x {element}> poison, {value.typed}, i64 0"
        first = self.pure(element, lanes, text, value)
        text = f"shufflevector {first.typed}, {first.type} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(element, lanes, text, first)

    def broadcast(self, *values: Value) -> Sequence[Value]:
        """Broadcast the scalars among some values, if there are vectors too."""
        for value in values:
            if value.lanes != values[0].lanes:
                lanes = max(value.lanes, values[0].lanes)
                return [self.splat(each, lanes) for each in values]
        return values

    def binary(self, op: str, a: Value, b: Value | int) -> Value:
        if not isinstance(b, Value):
            b = self.number(b, a.element)
        if a.lanes != b.lanes:
            a, b = self.broadcast(a, b)
        element = "i1" if "cmp" in op else a.element
        return self.pure(element, a.lanes, f"{op} {a.typed}, {b.name}", a, b)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        condition, then, otherwise = self.broadcast(condition, then, otherwise)
        text = f"select {condition.typed}, {then.typed}, {otherwise.typed}"
        return self.pure(then.element, then.lanes, text, condition, then, otherwise)

    def convert(self, op: str, value: Value, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or value.lanes
        if element == value.element and lanes == value.lanes:
            return value
        text = f"{op} {value.typed} to {type_name(element, lanes)}"
        return self.pure(element, lanes, text, value)

    def shuffle(self, a: Value, picks: Sequence[int], b: Value | None = None) -> Value:
        """Pick lanes by number, where those of `b` follow those of `a`."""
        picks = tuple(picks)
        if len(picks) == a.lanes and picks == tuple(range(a.lanes)):
            return a
        if len(picks) == 1 and b is None:
            return self.pure(a.element, 1, f"extractelement {a.typed}, i64 {picks[0]}", a)
        second = b.typed if b else f"{a.type} poison"
        text = f"shufflevector {a.typed}, {second}, {literals(picks).typed}"
        return self.pure(a.element, len(picks), text, a, b or a)

    def invocation(self, name: str, result: str, *args: Value) -> str:
        """Declare a function, and return the text of a call to it."""
        if name.startswith("llvm.masked."):
            raise ValueError(f"{name} takes an alignment: use masked_load or masked_store")
        return self._declared_call(name, result, *args)

    def call(self, name: str, like: Value, *args: Value) -> Value:
        """Call a function without effects, whose result has the type of `like`."""
        if name in self._declared:
            text = f"call {like.type} @{name}({_listed(args)})"
        else:
            text = self.invocation(name, like.type, *args)
            self._declared.add(name)
        return self.pure(like.element, like.lanes, text, *args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an intrinsic whose operands and result all have the same type."""
        alike = self.broadcast(*args)
        first = alike[0]
        return self.call(f"llvm.{name}.{_mangled(first.element, first.lanes)}", first, *alike)

    def materialize(self, offset: Offset) -> Value:
        """Return an offset as a single value, with its constant added."""
        if offset.variable is None:
            return self.number(offset.constant)
        if equals(offset.constant, 0):
            return offset.variable
        return self.binary("add nsw", offset.variable, offset.constant)

    def weighted_sum(self, parts: Iterable[tuple[Offset, int]], constant: int = 0) -> Offset:
        """Sum the outermost terms first, so that the partial sums can be hoisted."""
        terms: list[tuple[int, int, Value, int]] = []
        for (term, offset), weight in parts:
            constant += offset * weight
            if term and not equals(weight, 0):
                terms.append((term.depth, len(terms), term, weight))
        total = None
        for _, _, term, weight in sorted(terms):
            term = term if equals(weight, 1) else self.binary("mul nsw", term, weight)
            total = term if total is None else self.binary("add nsw", total, term)
        return Offset(total, constant)

    def divided(self, offset: Offset, divisor: int, op: str = "udiv") -> Offset:
        """Return the quotient of a non-negative offset, or with "urem" its remainder."""
        if offset.variable is None:
            number = offset.constant
            return Offset(None, number % divisor if op == "urem" else number // divisor)
        if equals(divisor, 1):
            return offset if op == "udiv" else Offset()
        return Offset(self.binary(op, self.materialize(offset), divisor))

    def advanced(self, pointer: Value, element: str, by: Offset | int) -> Value:
        """Return the pointer that lies `by` elements further."""
        step, constant = by if isinstance(by, Offset) else (None, by)
        if step:
            text = f"getelementptr {element}, {pointer.typed}, {step.typed}"
            pointer = self.pure("ptr", step.lanes, text, pointer, step)
        if not equals(constant, 0):
            text = f"getelementptr {element}, {pointer.typed}, {self.number(constant).typed}"
            pointer = self.pure("ptr", 1, text, pointer)
        return pointer

    def load(self, pointer: Value, element: str, lanes: int = 1) -> Value:
        text = f"{load_instruction(pointer, element, lanes)}, !invariant.load !{{}}"
        return self.pure(element, lanes, text, pointer)

    def reload(self, pointer: Value, element: str, lanes: int) -> Value:
        """Load what this function has stored. Unlike `load`, it is neither shared nor hoisted."""
        return self.here(element, lanes, load_instruction(pointer, element, lanes))

    def store(self, pointer: Value, value: Value) -> None:
        self.effect(f"store {value.typed}, {pointer.typed}, align {_ALIGNMENT}")

    def masked_load(self, pointer: Value, mask: Value, otherwise: Value) -> str:
        """Return the text of a masked load, or of a gather if `pointer` is a vector."""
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

    def prefetch(self, pointer: Value, level: int = 2) -> None:
        """Fetch a line of data, to be read, into this level of the cache."""
        hints = [literal(hint, "i32") for hint in (0, 4 - level, 1)]
        self.effect(self.invocation("llvm.prefetch.p0", "void", pointer, *hints))

    def _declared_call(self, name: str, result: str, *args: Value) -> str:
        self.declarations[f"declare {result} @{name}({', '.join([a.type for a in args])})"] = None
        return f"call {result} @{name}({_listed(args)})"

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"


def _listed(values: Sequence[Value]) -> str:
    return ", ".join([value.typed for value in values])
