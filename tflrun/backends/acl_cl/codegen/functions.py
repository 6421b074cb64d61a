"""Generates the small functions that a template calls: its loads, its addresses and its epilogue.

Expressions are in coordinates named after the function's parameters, and in `lane`. Whatever does
not depend on the lane is computed once, and an access that steps with it becomes one vector.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tflrun.backends.acl_cl.codegen.expressions import (
    emit_operation,
    literal,
    register_type,
    stored_type,
)
from tflrun.backends.acl_cl.prologues import Prefaced, inlined_producer
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, constant, substitute, walk
from tflrun.ir.index import Index, coordinate, positioned
from tflrun.ir.kernel import ACCUMULATOR, Kernel, Store
from tflrun.ir.types import BOOL, FLOAT16, FLOAT32, DType
from tflrun.ir.view import Load, View

_LANE = "lane"
_PER_LANE = frozenset([_LANE, ACCUMULATOR])
_WIDEST_ACCESS = 16  # bytes
_HALVES_AT_ONCE = (2, 4, 8)  # the widths that accesses.cl has


def lane(count: int) -> Index:
    return coordinate(_LANE, count)


def lanes_for(extent: int, most: int = 4) -> int:
    """Return the width of the widest vector that divides an extent."""
    return next(count for count in (16, 8, 4, 2, 1) if count <= most and extent % count == 0)


def stores_at(kernel: Kernel, at: Sequence[Index]) -> Sequence[Store]:
    return kernel.with_expressions(lambda parts: substitute(parts, positioned(at))).stores


class Pointers:
    """A routine's pointer parameters, one for each buffer.

    Each starts near the first element that the routine touches. So kernels that differ only in
    where they work, such as the steps of a sequence, share code. Those of a prologue are included.
    """

    def __init__(self, kernel: Kernel, operands: Iterable[View]) -> None:
        accesses = [(view.buffer, _first_address(view)) for view in operands]
        prologue = kernel.prologue if isinstance(kernel, Prefaced) else ()
        for each in (kernel, *prologue):
            accesses += [(load.payload, load.address.low) for load in each.loads]
            accesses += [(store.buffer, store.address.low) for store in each.stores]
        self.local = kernel.local if isinstance(kernel, Prefaced) else ()
        if inlined_producer(kernel):  # its result is never in memory
            accesses = [access for access in accesses if access[0] not in self.local]
            self.local = prologue = ()
        self.written = {*kernel.writes, *self.local}
        # What a prologue writes passes between work-items, which `restrict` would rule out.
        self.exchanged = {buffer for each in prologue for buffer in each.writes}
        self.starts: dict[Buffer, int] = {}
        for buffer, address in accesses:
            start = max(address - address % _WIDEST_ACCESS, 0)
            self.starts[buffer] = min(start, self.starts.get(buffer, start))
        self.names = {buffer: f"p{position}" for position, buffer in enumerate(self.starts)}

    def moved(self, buffers: Mapping[Buffer, Buffer]) -> Pointers:
        """Return the pointers of an equal kernel, which has these buffers in place of ours."""
        other = copy.copy(self)
        other.local = tuple(buffers[buffer] for buffer in self.local)
        other.written = {buffers[buffer] for buffer in self.written}
        other.exchanged = {buffers[buffer] for buffer in self.exchanged}
        other.starts = {buffers[buffer]: start for buffer, start in self.starts.items()}
        other.names = {buffers[buffer]: name for buffer, name in self.names.items()}
        return other

    @property
    def declaration(self) -> str:
        return ", ".join(
            f"{self.kind(buffer)} {'restrict ' * (buffer not in self.exchanged)}{name}"
            for buffer, name in self.names.items()
        )

    def space(self, buffer: Buffer) -> str:
        return "local" if buffer in self.local else "global"

    def kind(self, buffer: Buffer) -> str:
        const = "const " * (buffer not in self.written)
        return f"{self.space(buffer)} {const}{stored_type(buffer.dtype)}*"


def _first_address(view: View) -> int:
    axes = zip(view.shape, view.layout.strides, strict=True)
    return view.layout.offset + sum(min(stride * (extent - 1), 0) for extent, stride in axes)


class Function:
    """Builds the body of one OpenCL C function. Several may add to the same `lines`."""

    def __init__(self, pointers: Pointers, lanes: int = 1, lines: list[str] | None = None) -> None:
        self._pointers, self._lanes = pointers, lanes
        self._lines = [] if lines is None else lines
        self._shared: dict[Expr, str] = {}
        self._by_lane: list[dict[Expr, str]] = [{} for _ in range(lanes)]

    def returning(self, signature: str, value: Expr) -> str:
        self._lines.append(f"return {self.values(value)[0]};")
        return self._text(register_type(value.dtype), signature)

    def returning_bytes(self, signature: str, value: Expr) -> str:
        """Emit a function that returns 16 bytes: the lanes' floats, as memory would hold them."""
        vector = f"(float{self._lanes})({', '.join(self.values(_unrounded(value)))})"
        self._lines.append(f"return {'narrowed8' if self._lanes == 8 else 'as_uint4'}({vector});")
        return self._text("uint4", signature)

    def filling(self, signature: str, value: Expr) -> str:
        """Emit a function that writes each lane's value to the array `out`."""
        self._lines += [f"out[{i}] = {name};" for i, name in enumerate(self.values(value))]
        return self._text("void", signature)

    def filling_words(self, signature: str, value: Expr) -> str:
        """Emit a function that writes the bytes of each four lanes to one int of `out`."""
        names, kind = self.values(value), _vector(value.dtype, 4)
        for i in range(self._lanes // 4):
            self._lines.append(f"out[{i}] = as_int(({kind})({', '.join(names[4 * i :][:4])}));")
        return self._text("void", signature)

    def finishing(self, parameters: str, stores: Sequence[Store]) -> str:
        """Emit `finish`, which computes a `Results`, and `store`, which writes one.

        They are separate so that a template can start the loads of several before the first store.
        """
        writes = [write for store in stores for write in self._writes(store)]
        fields, statements = [], []
        self._lines.append("Results results;")
        for n, (dtype, width, pointer, condition, value) in enumerate(writes):
            kind = _vector(dtype, width)
            fields.append(f"global {stored_type(dtype)}* to{n}; bool kept{n}; {kind} value{n};")
            self._lines.append(f"results.to{n} = {pointer}, results.value{n} = {value};")
            self._lines.append(f"results.kept{n} = {condition or 'true'};")
            write = _write("global", dtype, width, f"r.to{n}", f"r.value{n}")
            statements.append(f"if (r.kept{n}) {write}")
        self._lines.append("return results;")
        return "\n".join(
            [
                f"typedef struct {{ {' '.join(fields)} }} Results;",
                f"INLINE void store(Results r) {{ {' '.join(statements)} }}",
                self._text("Results", f"finish(BUFFERS, {parameters})"),
            ]
        )

    def finishing_in_two(self, place: str, sums: str, stores: Sequence[Store]) -> str:
        """Emit `gather`, which loads an epilogue's `Operands`, and a `finish` that takes them.

        A template can then start those loads before its loop.
        """
        parts = [part for store in stores for part in (store.address, store.value, store.mask)]
        gather = self.gathering("Operands", f"gather(BUFFERS, {place})", parts)
        return f"{gather}\n{self.finishing(f'{place}, {sums}, Operands operands', stores)}"

    def gathering(self, struct: str, signature: str, parts: Sequence[Expr]) -> str:
        """Emit a function that returns the loads of `parts` that wait for nothing, as a `struct`.

        This function must then take that as its parameter `operands`.
        """
        gather = Function(self._pointers, self._lanes)
        fields: dict[str, str] = {}
        for load in walk(parts, lambda expr: bool(expr.buffers)):
            exchanged = any(buffer in self._pointers.exchanged for buffer in load.buffers)
            waits = exchanged or ACCUMULATOR in load.variables
            if isinstance(load, Load) and not waits:
                first = len(fields)
                for value in gather.values(load)[: self._lanes if _LANE in load.variables else 1]:
                    fields[value] = f"{register_type(load.dtype)} f{len(fields)};"
                self.bind(load, [f"operands.f{n}" for n in range(first, len(fields))])
        gather._lines.append(f"return ({struct}){{{', '.join([*fields, '0'])}}};")
        declaration = f"typedef struct {{ {' '.join(fields.values())} char unused; }} {struct};"
        return f"{declaration}\n{gather._text(struct, signature)}"

    def bind(self, expr: Expr, names: Sequence[str]) -> None:
        """Say that an expression is already computed: one name for all lanes, or one for each."""
        if _PER_LANE.isdisjoint(expr.variables):
            self._shared[expr] = names[0]
        else:
            for known, name in zip(self._by_lane, names, strict=True):
                known[expr] = name

    def store(self, store: Store) -> list[str]:
        """Compute a store's value, and return the statements that write it."""
        space = self._pointers.space(store.buffer)
        return [
            f"if ({condition or 'true'}) {_write(space, dtype, width, pointer, value)}"
            for dtype, width, pointer, condition, value in dict.fromkeys(self._writes(store))
        ]

    def _text(self, returns: str, signature: str) -> str:
        return "\n    ".join([f"INLINE {returns} {signature} {{", *self._lines]) + "\n}\n"

    def values(self, root: Expr) -> list[str]:
        """Return a name or a literal for each lane's value."""
        for expr in walk([root], self._is_new):
            if _PER_LANE.isdisjoint(expr.variables):
                self._shared[expr] = self._compute(expr, 0)
            else:
                for i, names in enumerate(self._by_lane):
                    names[expr] = self._compute(expr, i)
        return [self._name(root, i) for i in range(self._lanes)]

    def _is_new(self, expr: Expr) -> bool:
        """Whether to visit an expression's operands. A load is emitted here instead."""
        if expr in self._shared or expr in self._by_lane[0]:
            return False
        if isinstance(expr, Load):
            self._load(expr)
        return not isinstance(expr, Load)

    def _name(self, expr: Expr, i: int) -> str:
        return self._shared.get(expr) or self._by_lane[i][expr]

    def _compute(self, expr: Expr, i: int) -> str:
        if expr.is_constant:
            return literal(expr.payload, expr.dtype)
        if not expr.args:
            (name,) = expr.variables
            return {_LANE: str(i), ACCUMULATOR: f"acc[{i}]"}.get(name, name)
        if _only_masks(expr):
            return self._name(expr.args[1], i)
        text = emit_operation(expr, [self._name(arg, i) for arg in expr.args])
        return self._define(register_type(expr.dtype), text)

    def _define(self, kind: str, text: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"const {kind} {name} = {text};")
        return name

    def _access(self, buffer: Buffer, address: Index, mask: Expr) -> list[tuple[int, str, str]]:
        """Return the width, the pointer and the condition of each access that the lanes need."""
        address -= self._pointers.starts[buffer]
        along = lane(self._lanes)
        start = address - along
        whole = _LANE not in start.variables | mask.variables and start.alignment % self._lanes == 0
        width = self._lanes if whole else 1
        offsets, masks = self.values(start if whole else address), self.values(mask)
        name = self._pointers.names[buffer]
        return [
            (width, f"{name} + {offsets[i]}", "" if mask is TRUE else masks[i])
            for i in range(0, self._lanes, width)
        ]

    def _load(self, load: Load) -> None:
        accesses = self._access(load.payload, load.address, load.mask)
        uniform = _PER_LANE.isdisjoint(load.variables)
        names = []
        for width, pointer, condition in accesses[:1] if uniform else accesses:
            names += self._read(load.payload, width, pointer, condition)
        if load.dtype == BOOL:
            names = [f"({name} != 0)" for name in names]
        self.bind(load, names)

    def _read(self, buffer: Buffer, width: int, pointer: str, condition: str) -> list[str]:
        """Emit one access, and return each of its elements."""
        dtype, space = buffer.dtype, self._pointers.space(buffer)
        kind, size = _vector(dtype, width), width * dtype.itemsize
        if condition and space == "global" and size <= _WIDEST_ACCESS:
            kind = f"ushort{_suffix(width)}" if dtype == FLOAT16 else kind
            name = self._define(kind, f"as_{kind}(load{size}_if({condition}, {pointer}))")
            return [f"half_of_bits({x})" if dtype == FLOAT16 else x for x in _elements(name, width)]
        text = f"*({space} const {kind}*)({pointer})"
        if (dtype.itemsize, width) == (1, 8):
            text = f"as_{kind}(as_words(*({space} const uint2*)({pointer})))"
        elif dtype == FLOAT16 and space == "global" and width in _HALVES_AT_ONCE:
            text = f"load_halves{width}({pointer})"
        elif dtype == FLOAT16:
            text = f"vload{_half(width)}(0, {pointer})"
        name = self._define(kind, f"{condition} ? {text} : ({kind})0" if condition else text)
        return _elements(name, width)

    def _writes(self, store: Store) -> Iterator[tuple[DType, int, str, str, str]]:
        """Yield the type, width, pointer, condition and value of each write of a store."""
        dtype, values = store.buffer.dtype, self.values(_unrounded(store.value))
        for i, access in enumerate(self._access(store.buffer, store.address, store.mask)):
            parts = [f"({_vector(dtype, 1)}){value}" for value in values[i : i + access[0]]]
            yield dtype, *access, f"({_vector(dtype, access[0])})({', '.join(parts)})"


def _write(space: str, dtype: DType, width: int, pointer: str, value: str) -> str:
    if dtype == FLOAT16 and space == "global" and width in _HALVES_AT_ONCE:
        return f"store_halves{width}({value}, {pointer});"
    if dtype == FLOAT16:
        return f"vstore{_half(width)}_rte({value}, 0, {pointer});"
    if (dtype.itemsize, width) == (1, 8):
        return f"*({space} uint2*)({pointer}) = as_words(as_uint2({value}));"
    return f"*({space} {_vector(dtype, width)}*)({pointer}) = {value};"


def _elements(vector: str, width: int) -> list[str]:
    return [f"{vector}.s{i:x}" for i in range(width)] if width > 1 else [vector]


def _only_masks(expr: Expr) -> bool:
    """Return whether an expression gives 0 just where the load that it selects already does."""
    if expr.op != "where" or not isinstance(load := expr.args[1], Load):
        return False
    return load.mask is expr.args[0] and expr.args[2] is constant(0, expr.dtype)


def _unrounded(value: Expr) -> Expr:
    """Drop a cast to float16 before a store, since storing a half rounds it anyway."""
    narrows = value.op == "cast" and (value.args[0].dtype, value.dtype) == (FLOAT32, FLOAT16)
    return value.args[0] if narrows else value


def _vector(dtype: DType, width: int) -> str:
    return stored_type(FLOAT32 if dtype == FLOAT16 else dtype) + _suffix(width)


def _half(width: int) -> str:
    return f"a_half{width}" if width > 1 else "_half"


def _suffix(width: int) -> str:
    return str(width) if width > 1 else ""
