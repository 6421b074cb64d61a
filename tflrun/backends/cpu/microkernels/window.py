"""Writes the routine for a pooling or a depthwise convolution.

Lanes are channels, and the pixels of a tile share their loads. Padding needs no masks and no second
version of the code: before the loop over channels, each pointer to a row or column outside the
input is redirected to a block that holds the `fill` value.

With VNNI, a depthwise convolution of bytes interleaves up to four rows of x, and the same rows of
the filter, so that one dot takes a column of taps.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tflrun.backends.cpu.llvm.access import concatenate
from tflrun.backends.cpu.llvm.arithmetic import convert, emit_operation, first_if_beyond
from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.routine import (
    Axis,
    Bindings,
    Frame,
    Routine,
    element_of,
    tile_count,
)
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels import dots
from tflrun.backends.cpu.microkernels.epilogue import Epilogue
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.window_operands import ByteWindow
from tflrun.ir.expr import FALSE, TRUE
from tflrun.ir.index import Index, as_index, coordinate
from tflrun.ir.kernel import Kernel, Window
from tflrun.ir.reduction import identity
from tflrun.ir.sizes import fitted, hint
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import INT8, INT32, UINT8, ceil_div
from tflrun.ir.view import View

_TAP = ("tap_row", "tap_column")
_MOST_UNROLLED = (3, 7)  # rows and columns of taps
_BYTES = dots.Dot(UINT8, INT8, INT32, 4)
_GROUP = _BYTES.group


def write_window(kernel: Kernel, target: Target, label: str) -> Routine:
    core = kernel.core
    assert isinstance(core, Window)
    widest = max(core.dtype.itemsize, *(buffer.dtype.itemsize for buffer in kernel.writes))
    by_columns = isinstance(core, ByteWindow)
    lanes = fitted(target.vector_bytes // (_GROUP if by_columns else widest), kernel.shape[3])
    tiles = (1, *_choose_tile(core.sliding, by_columns, target), lanes)
    axes = [Axis(n, *both) for n, both in enumerate(zip(kernel.shape, tiles, strict=True))]
    batch, height, width, channels = axes
    epilogue = Epilogue(kernel, axes[1:], core.dtype, sums=core.combine == "add")

    code = Frame(target)
    with code.each_row(tile_count([batch, height])) as row, code.each_column(width.tiles) as column:
        bound = code.unravel(row, [batch, height]) | width.bind(code, column)
        with code.loop(0, channels.tiles) as loop:
            bound |= channels.bind(code, loop.index)
            totals = epilogue.initial(code, [bound], lanes)
            if core.combine == "max":
                least = Emitter(code, 1, {}).value(identity("max", core.dtype))
                totals = [code.splat(least, lanes)] * len(totals)
            tile = (_ByteTile if by_columns else _Tile)(code, core, axes)
            epilogue.finish(code, [bound], tile.combined(bound, totals))

    vectors = hint(tile_count(axes)) * height.tile * width.tile
    cycles = vectors * ((0.3 if by_columns else 0.7) * core.depth + epilogue.work / 2 + 1)
    return code.finish(kernel, label, [batch, height], width.tiles, cycles)


@functools.lru_cache(maxsize=256)
def _choose_tile(sliding: Sliding, by_columns: bool, target: Target) -> tuple[int, int]:
    """Choose the tile with the least work, among those that leave registers for the operands."""
    if target.compact:
        return 1, 1
    room, (rows, columns) = target.registers // 2, map(hint, sliding.output)
    depth = sliding.taps

    def cost(tile: tuple[int, int]) -> float:
        reached = 1
        for axis, count in enumerate(tile):
            taps = product(range(count), range(sliding.size[axis]))
            places = {n * sliding.stride[axis] + tap * sliding.dilation[axis] for n, tap in taps}
            unrolled = by_columns or sliding.size[axis] <= _MOST_UNROLLED[axis]
            reached *= len(places) if unrolled else count * sliding.size[axis]
        tiles = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
        return tiles * (tile[0] * tile[1] * (depth + 6) + reached + depth + 10)

    heights = range(1, min(rows, room if columns == 1 else 2) + 1)
    if by_columns:  # rows of results share their dots' x only if one group holds all that they read
        shifts = sliding.stride[0] == sliding.dilation[0]
        heights = heights[: max(_GROUP - sliding.size[0], 0) * shifts + 1]
    widths = range(1, min(columns, 8) + 1)
    return min((tile for tile in product(heights, widths) if tile[0] * tile[1] <= room), key=cost)


class _Line(NamedTuple):
    """A row or a column of x that a tile reads."""

    distance: int  # in elements, from the tile's first line
    inside: Value | None  # whether it lies inside x; None if it always does
    uses: list[tuple[int, int]]  # each output row or column that reads it, with the tap


class _Operands(NamedTuple):
    rows: list[_Line]
    columns: list[_Line]
    x_at: Callable[[_Line, _Line], Value]  # loads a vector, as it is stored
    weights: Callable[[int, int], Value | None]  # by a tap's row and column


class _Tile:
    """Combines one vector of channels over all taps, for each pixel of a tile."""

    def __init__(self, code: Frame, core: Window, axes: Sequence[Axis]) -> None:
        self._code, self._core, self._axes = code, core, axes
        sizes = zip(core.sliding.size, _MOST_UNROLLED, strict=True)
        self._iterations = [size if size > most else 1 for size, most in sizes]  # of each tap loop
        self._fill: View | None = None

    def combined(self, bound: Bindings, totals: list[Value], axis: int = 0) -> list[Value]:
        """Loop over the taps that are not unrolled, and return the updated totals."""
        if axis == 2:
            return self._unrolled(Emitter(self._code, 1, bound), list(totals))
        with self._code.loop(0, self._iterations[axis], totals) as loop:
            loop.carried = self.combined(bound | {_TAP[axis]: loop.index}, loop.carried, axis + 1)
        return loop.carried

    def _unrolled(self, emitter: Emitter, totals: list[Value]) -> list[Value]:
        """Combine the unrolled taps input by input, which loads each once and soon frees it."""
        core, width = self._core, self._axes[2].tile
        rows, columns, x_at, weights = self._operands(emitter)
        for row, column in product(rows, columns):
            x = convert(self._code, x_at(row, column), core.x.dtype, core.dtype)
            for (down, tap_row), (across, tap_column) in product(row.uses, column.uses):
                place, w = down * width + across, weights(tap_row, tap_column)
                if w and core.w:
                    w = convert(self._code, w, core.w.dtype, core.dtype)
                totals[place] = self._with(totals[place], x, w)
        return totals

    def _operands(self, emitter: Emitter) -> _Operands:
        code, core, (batch, _, _, channels) = self._code, self._core, self._axes
        tap = [
            coordinate(name, iterations)
            for name, iterations in zip(_TAP, self._iterations, strict=True)
        ]
        corner = [core.sliding.source(a, self._axes[1 + a].start, tap[a]) for a in (0, 1)]
        rows, columns = (self._lines(emitter, axis, corner[axis]) for axis in (0, 1))
        address = core.x.layout.address([batch.start, *corner, as_index(0)])
        start, element = emitter.pointer(core.x.buffer, address), element_of(core.x.dtype)
        weights, channel = self._weights(emitter, tap), emitter.offset(channels.start)

        def x_at(row: _Line, column: _Line) -> Value:
            pointer = self._or_fill(row, code.advanced(start, element, row.distance), columns)
            distance = column.distance
            if column.inside:
                pointer = self._or_fill(column, code.advanced(pointer, element, distance), columns)
                distance = 0
            pointer = code.advanced(pointer, element, channel.plus(distance))
            return code.load(pointer, element, channels.tile)

        return _Operands(rows, columns, x_at, weights)

    def _with(self, total: Value, x: Value, w: Value | None) -> Value:
        code, core = self._code, self._core
        if w and core.combine == "add" and core.dtype.kind == "f":
            return code.intrinsic("fmuladd", x, w, total)
        term = emit_operation(code, "mul", core.dtype, [x, w]) if w else x
        if core.combine == "max" and core.dtype.kind == "f":
            return first_if_beyond(code, "max", term, total)  # skips NaN
        return emit_operation(code, core.combine, core.dtype, [total, term])

    def _weights(
        self, emitter: Emitter, tap: Sequence[Index]
    ) -> Callable[[int, int], Value | None]:
        code, w, channels = self._code, self._core.w, self._axes[3]
        if w is None:
            return lambda row, column: None
        first = emitter.offset(w.layout.address([*tap, channels.start]))

        @functools.cache
        def weight(row: int, column: int) -> Value:
            at = first.plus(row * w.layout.strides[0] + column * w.layout.strides[1])
            return code.load(code.pointer(w.buffer, at), element_of(w.dtype), channels.tile)

        return weight

    def _lines(self, emitter: Emitter, axis: int, first: Index) -> list[_Line]:
        sliding, x = self._core.sliding, self._core.x
        uses = defaultdict(list)
        unrolled_taps = sliding.size[axis] // self._iterations[axis]
        for place, tap in product(range(self._axes[1 + axis].tile), range(unrolled_taps)):
            uses[place * sliding.stride[axis] + tap * sliding.dilation[axis]].append((place, tap))
        adds_zeros = x.dtype.kind == "f" and (self._core.combine, self._core.fill) == ("add", 0)
        lines = []
        for step in sorted(uses):
            inside = (first + step).within(x.shape[1 + axis])
            if inside is FALSE and adds_zeros:
                continue
            check = None if inside is TRUE else emitter.value(inside)
            lines.append(_Line(step * x.layout.strides[1 + axis], check, uses[step]))
        return lines

    def _or_fill(self, line: _Line, pointer: Value, columns: Sequence[_Line]) -> Value:
        """Redirect a pointer to the block of `fill` if its row or column is outside the input."""
        if line.inside is None:
            return pointer
        x, reach = self._core.x, columns[-1].distance
        # A row outside is read at the usual offsets, so the block must span all the columns.
        if self._fill is None:
            self._fill = View.of(np.full(abs(reach) + x.shape[3], self._core.fill, x.dtype))
        outside = self._code.pointer(self._fill.buffer, Offset(None, max(-reach, 0)))
        return self._code.select(line.inside, pointer, outside)


class _ByteTile(_Tile):
    """Sums with dots, whose four bytes are those of one channel in four rows."""

    def __init__(self, code: Frame, core: Window, axes: Sequence[Axis]) -> None:
        super().__init__(code, core, axes)
        self._iterations = [1, 1]

    def _unrolled(self, emitter: Emitter, totals: list[Value]) -> list[Value]:
        code, (_, height, width, channels) = self._code, self._axes
        rows, columns, x_at, weights = self._operands(emitter)
        groups = [rows[first : first + _GROUP] for first in range(0, len(rows), _GROUP)]

        @functools.cache
        def packed(group: int, column: int) -> Value:
            """Return the weights for the tile's first row of results."""
            uses = (use for line in groups[group] for use in line.uses)
            taps = (weights(tap, column) for down, tap in uses if not down)
            return self._interleaved([tap for tap in taps if tap])

        def dot(total: Value, x: Value, w: Value) -> Value:
            return dots.fused_dot(code, _BYTES, total, x, w)

        # A dot takes x unsigned. Flipping a sign bit adds 128, whose products come off the totals.
        signed, taps = self._core.x.dtype == INT8, range(self._core.sliding.size[1])
        excess, flip = (code.splat(literal(n, "i32"), channels.tile) for n in (0, 0x80808080))
        if signed:
            for group, tap in product(range(len(groups)), taps):
                excess = dot(excess, flip, packed(group, tap))
            totals = [code.binary("sub", total, excess) for total in totals]
        for group, column in product(range(len(groups)), columns):
            x = self._interleaved([x_at(row, column) for row in groups[group]])
            x = code.binary("xor", x, flip) if signed else x
            for down, (across, tap) in product(range(height.tile), column.uses):
                place, w = down * width.tile + across, packed(group, tap)
                totals[place] = dot(totals[place], x, code.binary("shl", w, 8 * down))
        return totals

    def _interleaved(self, rows: Sequence[Value]) -> Value:
        """Return each channel's bytes of up to four rows as one word, filled up with zeros."""
        code, lanes = self._code, rows[0].lanes
        words = [code.convert("bitcast", row, "i32", lanes // _GROUP) for row in rows]
        words += [Value("zeroinitializer", "i32", lanes // _GROUP)] * (_GROUP - len(rows))
        # One shuffle of words and one within 128 bits, which any AVX-512 has instructions for.
        first, second = concatenate(code, words[:2]), concatenate(code, words[2:])
        whole = code.shuffle(first, [n % 4 * 4 + n // 4 for n in range(lanes)], second)
        whole = code.convert("bitcast", whole, "i8", _GROUP * lanes)
        picks = [n // 16 * 16 + n % 4 * 4 + n % 16 // 4 for n in range(whole.lanes)]
        return code.convert("bitcast", code.shuffle(whole, picks), "i32", lanes)
