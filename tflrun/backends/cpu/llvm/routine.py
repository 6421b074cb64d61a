"""A routine is the LLVM function for one kernel. A call computes any block of its rows and columns.

A routine contains no address and no thread count. So equal layers share one, and the schedule is
free to split the work, and to move a buffer between calls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import field
from functools import cache, partial, reduce

from tflrun.backends.cpu.llvm.writer import Loop, Offset, Value, Writer
from tflrun.backends.cpu.target import Target
from tflrun.classes import cached_property, dataclass
from tflrun.ir.buffer import Buffer
from tflrun.ir.index import Index, coordinate
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import Size, divides, equals, hint, is_free, largest, polynomial
from tflrun.ir.types import INT64, UINT8, DType, ceil_div

PARAMETERS = "ptr %ranges, ptr %pointers"  # both are arrays, which pool.ll fills from the call
Bindings = dict[str, Offset]  # a value for each coordinate, by name

PARAMETER_WORDS = Buffer(0, INT64)  # a run's free sizes; the linker binds it to the SIZES cell
STREAMS = 2  # that a call can prefetch. Each takes two pointers, before those to its buffers.

_RANGES, _POINTERS = Value("%ranges", "ptr"), Value("%pointers", "ptr")


@cache
def element_of(dtype: DType) -> str:
    """Return a type's LLVM name in memory. A float16 is never computed on, so it is an i16."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


@dataclass(frozen=True)
class Axis:
    """An axis of a kernel, visited `tile` positions at a time.

    If the tiles do not divide the extent, the last one steps back to end where the axis does. The
    overlap is computed twice with the same result, which saves a remainder loop and masks.
    """

    number: int
    extent: int
    tile: int = 1

    def __post_init__(self) -> None:
        if self.tile > self.extent:  # for a free extent, this comparison also makes it a guard
            raise ValueError(f"a tile of {self.tile} is longer than its axis")

    @property
    def name(self) -> str:
        return f"i{self.number}"

    @property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.tile)

    @property
    def is_ragged(self) -> bool:
        return not divides(self.tile, self.extent)

    @cached_property
    def start(self) -> Index:
        """A tile's first position, in terms of the coordinate that `bind` defines."""
        if self.is_ragged:
            return coordinate(self.name, self.extent - self.tile + 1)
        return coordinate(self.name, self.tiles) * self.tile

    def position(self, code: Writer, tile: Offset) -> Offset:
        """Return the first position of a tile."""
        scale = 1 if self.is_ragged else self.tile
        return code.weighted_sum([(self.bind(code, tile)[self.name], scale)])

    def bind(self, code: Writer, tile: Offset, may_overrun: bool = False) -> Bindings:
        """Bind the coordinate to a tile. With `may_overrun`, tiles past the end repeat the last."""
        last = self.tiles - 1
        if self.is_ragged:
            tile, last = code.weighted_sum([(tile, self.tile)]), self.extent - self.tile
        elif not may_overrun:
            return {self.name: tile}
        if tile.variable is None and not is_free(last):
            return {self.name: Offset(None, min(tile.constant, last))}
        first = code.intrinsic("umin", code.materialize(tile), code.number(last))
        return {self.name: Offset(first)}


def tile_count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.tiles for axis in axes)


@dataclass(frozen=True, eq=False)
class Routine:
    """A kernel's code, with what the scheduler needs to know about it."""

    kernel: Kernel
    label: str
    body: str
    declarations: Sequence[str]
    pointers: Sequence[tuple[Buffer, int]]  # each with a byte offset
    rows: int  # like `columns`, it is a hint if sizes are free, and the routine scales its ranges
    row_axes: Sequence[Axis]  # a row is one tile of each; empty if rows follow no axes
    columns: int
    cycles: float  # estimated, for the whole kernel
    weight_bytes: int  # the data that every row reads again
    band: int  # the most rows in one call whose operands stay in the cache
    layer: object = field(default_factory=object)  # shared by kernels that differ only in buffers
    scratch: Mapping[Buffer, int] = field(default_factory=dict)  # sizes; each thread has a copy
    least_rows: int = 1  # a call with fewer loses over a sixth of its time to loading weights
    streaming_tiles: int = 0  # in one row of one column, if its calls take streams


class Frame(Writer):
    """A routine that is being written, with access to the arguments of its call."""

    def __init__(self, target: Target, streaming_tiles: int = 0) -> None:
        super().__init__()
        self.streaming_tiles = streaming_tiles
        self.target = target
        self._pointers: dict[Buffer, tuple[Value, int]] = {}
        self._discard: Value | None = None
        self._counts = [1, 1]  # of the kernel's rows and columns
        self._scratch: dict[Buffer, int] = {}

    def scratch(self, size: int) -> Value:
        """Return aligned bytes of the thread's own, for what may be too large for the stack."""
        buffer = Buffer(largest(size), UINT8)
        self._scratch[buffer] = buffer.size
        return self.pointer(buffer, Offset())

    def discard(self, size: int) -> Value:
        """Return scratch memory for masked-off stores: selecting an address needs no branch."""
        self._discard = self._discard or self.stack(size)
        return self._discard

    def operand(self, word: int) -> Value:
        """Load the call's first row (0), end row (1), first column (2) or end column (3)."""
        given, count = (
            self.load(self.advanced(_RANGES, "i64", word), "i64"),
            self._counts[word // 2],
        )
        if not is_free(count):
            return given
        return self.binary("udiv", self.binary("mul", given, count), hint(count))

    def stream(self, number: int) -> list[Value]:
        """Return where the call keeps the two ends of a stream's next step. It may move them."""
        return [self.advanced(_POINTERS, "ptr", 2 * number + end) for end in range(2)]

    def free_size(self, size: Size) -> Value:
        """Compute a free size from the run's parameters, once, on entry."""
        terms = [
            (Offset(reduce(partial(self.binary, "mul"), [self._atom(size, a) for a in atoms])), n)
            if atoms
            else (Offset(None, 1), n)
            for atoms, n in polynomial(size)
        ]
        return self.materialize(self.weighted_sum(terms))

    def _atom(self, size: Size, number: int) -> Value:
        atom = size.scope.atoms[number]
        if isinstance(atom, int):
            return self.load(self.pointer(PARAMETER_WORDS, Offset(None, atom)), "i64")
        numerator, divisor = map(self.number, atom)
        rounded_up = self.binary("icmp slt", self.binary("srem", numerator, divisor), 0)
        excess = self.convert("zext", rounded_up, "i64")
        return self.binary("sub", self.binary("sdiv", numerator, divisor), excess)

    def pointer(self, buffer: Buffer, at: Offset) -> Value:
        """Return a pointer to an element of a buffer, which becomes an argument on first use.

        The first constant offset goes into that argument, so that more routines have the same code.
        """
        if buffer not in self._pointers:
            number = len(self._pointers) + 2 * STREAMS * bool(self.streaming_tiles)
            start = self.load(self.advanced(_POINTERS, "ptr", number), "ptr")
            self._pointers[buffer] = start, 0 if is_free(at.constant) else at.constant
        start, included = self._pointers[buffer]
        return self.advanced(start, element_of(buffer.dtype), at.plus(-included))

    @contextmanager
    def each_row(self, count: int) -> Iterator[Offset]:
        with self._over_range(0, count) as loop:
            yield loop.index

    @contextmanager
    def each_band(self, count: int, size: int) -> Iterator[tuple[Value, Value]]:
        """Loop over the call's rows, at most `size` at a time. Yield each band's first and end."""
        first, end = self._range(0, count)
        rows = self.binary("sub", end, first)
        bands = self.binary("udiv", self.binary("add", rows, size - 1), size)
        with self.loop(0, bands) as band:
            before, after = (
                self.binary("udiv", self.binary("mul", rows, self.materialize(done)), bands)
                for done in (band.index, band.index.plus(1))
            )
            yield self.binary("add", first, before), self.binary("add", first, after)

    @contextmanager
    def each_column(self, count: int) -> Iterator[Offset]:
        with self._over_range(2, count) as loop:
            yield loop.index

    def unravel(self, flat: Offset, axes: Sequence[Axis]) -> Bindings:
        """Bind each axis to its tile, given a row-major index over all their tiles."""
        bound: Bindings = {}
        counted = [axis for axis in axes if not equals(axis.tiles, 1)]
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
            hint(tile_count(rows)),
            rows,
            hint(columns),
            cycles,
            hint(weight_bytes),
            band or hint(tile_count(rows)),
            scratch=self._scratch,
            streaming_tiles=self.streaming_tiles,
        )

    def _over_range(self, word: int, count: int) -> AbstractContextManager[Loop]:
        return self.loop(0, 1) if equals(count, 1) else self.loop(*self._range(word, count))

    def _range(self, word: int, count: int) -> tuple[Value, Value]:
        self._counts[word // 2] = count
        first, end = self.operand(word), self.operand(word + 1)
        if is_free(count):  # a run with fewer rows than the hint leaves some calls none
            with self.outside(0):
                self.return_if(self.binary("icmp eq", first, end))
        return first, end
