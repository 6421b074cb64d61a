"""A routine is one kernel as a native function, which does any block of its rows and columns.

It holds no address and no thread count, so equal layers share one and the schedule is free to cut
the work up, and to move a buffer, from one call to the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property

from tflrun.backends.cpu.llvm.writer import Offset, Value, Writer, literal
from tflrun.backends.cpu.target import Target
from tflrun.ir.buffer import Buffer
from tflrun.ir.index import Index, coordinate
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import DType, ceil_div

PARAMETERS = "ptr %ranges, ptr %pointers"  # both are arrays, which pool.ll fills from the call
Bindings = dict[str, Offset]  # a value for each coordinate, by name

_RANGES, _POINTERS = Value("%ranges", "ptr"), Value("%pointers", "ptr")


@cache
def element_of(dtype: DType) -> str:
    """A type as memory holds it. A float16 is only ever moved or converted, so it is its bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


@dataclass(frozen=True)
class Axis:
    """An axis of a kernel, visited `tile` positions at a time.

    The last tile steps back to end where the axis does. What it does twice it does alike, so there
    is no code for remainders, and no mask.
    """

    number: int
    extent: int
    tile: int = 1

    @property
    def name(self) -> str:
        return f"i{self.number}"

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.tile)

    @cached_property
    def start(self) -> Index:
        """A tile's first position, in terms of the coordinate that `bind` gives a value."""
        if self.extent % self.tile:
            return coordinate(self.name, self.extent - self.tile + 1)
        return coordinate(self.name, self.tiles) * self.tile

    def position(self, code: Writer, tile: Offset) -> Offset:
        """The value of `start`."""
        scale = 1 if self.extent % self.tile else self.tile
        return code.weighted_sum([(self.bind(code, tile)[self.name], scale)])

    def bind(self, code: Writer, tile: Offset, may_overrun: bool = False) -> Bindings:
        """With `may_overrun`, a tile past the last is the last again."""
        last = self.tiles - 1
        if self.extent % self.tile:
            tile, last = code.weighted_sum([(tile, self.tile)]), self.extent - self.tile
        elif not may_overrun:
            return {self.name: tile}
        if tile.variable is None:
            return {self.name: Offset(None, min(tile.constant, last))}
        return {self.name: Offset(code.intrinsic("umin", code.settled(tile), literal(last)))}


def tile_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.tiles for axis in axes)


@dataclass(frozen=True, eq=False)
class Routine:
    kernel: Kernel
    label: str
    body: str
    declarations: Sequence[str]
    pointers: Sequence[tuple[Buffer, int]]  # each with a byte offset
    rows: int
    row_axes: Sequence[Axis]  # a row is one tile of each; empty if rows follow no axes
    columns: int
    cycles: float  # an estimate, for all of it
    weight_bytes: int  # what any row reads again
    band: int  # the most rows for one call, if their operands are to stay in the cache
    layer: object = field(default_factory=object)  # shared by kernels that differ only in buffers


class Frame(Writer):
    """A routine being written, with access to the operands of its call."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self._pointers: dict[Buffer, tuple[Value, int]] = {}
        self._bin: Value | None = None

    def bin(self, size: int) -> Value:
        """Where a store goes when it is not wanted: choosing an address needs no branch."""
        self._bin = self._bin or self.stack(size)
        return self._bin

    def operand(self, word: int) -> Value:
        """Load the call's first row (0), end row (1), first column (2) or end column (3)."""
        return self.load(self.advanced(_RANGES, "i64", word), "i64")

    def pointer(self, buffer: Buffer, at: Offset) -> Value:
        """The first constant offset into a buffer goes into the call, and not into the code."""
        if buffer not in self._pointers:
            start = self.load(self.advanced(_POINTERS, "ptr", len(self._pointers)), "ptr")
            self._pointers[buffer] = start, at.constant
        start, included = self._pointers[buffer]
        return self.advanced(start, element_of(buffer.dtype), at.plus(-included))

    @contextmanager
    def each_row(self, count: int) -> Iterator[Offset]:
        with self.loop(*self._range(0, count)) as loop:
            yield loop.index

    @contextmanager
    def each_column(self, count: int) -> Iterator[Offset]:
        with self.loop(*self._range(2, count)) as loop:
            yield loop.index

    def unravel(self, flat: Offset, axes: Sequence[Axis]) -> Bindings:
        """Binds the axes to the tiles that a row-major number names."""
        bound: Bindings = {}
        counted = [axis for axis in axes if axis.tiles > 1]
        for axis in reversed(counted[1:]):
            bound |= axis.bind(self, self.divided(flat, axis.tiles, "urem"))
            flat = self.divided(flat, axis.tiles)
        return bound | counted[0].bind(self, flat) if counted else bound

    def finish(
        self,
        kernel: Kernel,
        label: str,
        rows: Sequence[Axis],
        columns: int,
        cycles: float,
        weight_bytes: int = 0,
        band: int | None = None,
    ) -> Routine:
        pointers = [(b, at * b.dtype.itemsize) for b, (_, at) in self._pointers.items()]
        return Routine(
            kernel,
            label,
            self.body,
            list(self.declarations),
            pointers,
            tile_count(rows),
            rows,
            columns,
            cycles,
            weight_bytes,
            band or tile_count(rows),
        )

    def _range(self, word: int, count: int) -> tuple[Value | int, Value | int]:
        return (self.operand(word), self.operand(word + 1)) if count > 1 else (0, 1)
