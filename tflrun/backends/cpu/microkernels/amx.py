"""Writes the routine for a contraction of bytes on AMX.

The epilogue takes about as long as the products, so the two are software-pipelined:

    for each tile, and once more:
        for each step along the window: multiply, and run part of the previous tile's epilogue
        store the totals on the stack
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tflrun.backends.cpu.llvm.routine import Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.amx_unit import AmxUnit, Rows
from tflrun.backends.cpu.microkernels.grid import Grid
from tflrun.backends.cpu.microkernels.prefetch import next_panel
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.ir.kernel import Kernel


def write_amx(kernel: Kernel, target: Target, label: str) -> Routine:
    code, grid = Frame(target), Grid(kernel, target)
    tile, runs, tiles = grid.core.tile, grid.core.runs, _Tiles(code, grid.line)
    strips = tile.height * tile.width // tile.strip
    unit = AmxUnit(code, strips, tile.strip, tile.vectors, tile.depth)
    steps = math.prod(runs.counts) * runs.steps // tile.depth
    parts = grid.epilogue.parts(tile.vectors)
    with unit.configured(), code.loop(0, code.binary("add", tiles.count, 1)) as iteration:
        # The first iteration only multiplies, and the last only runs the epilogue.
        number = code.materialize(iteration.index)
        sums = code.convert("zext", code.binary("icmp ne", number, tiles.count), "i64")
        due = code.select(code.binary("icmp ne", number, 0), literal(parts), literal(0))
        column, row, across = tiles.at(code.binary("sub", code.binary("add", number, sums), 1))
        place = grid.place(code, column, row, across)
        before = grid.place(code, *tiles.at(code.intrinsic("usub.sat", number, literal(1))))
        prefetch = next_panel(code, grid, place.w, row, across)
        unit.clear()
        with _each_step(code, grid.core) as (step, x_at):
            with code.loop(0, sums, may_be_empty=True):
                _multiply(code, unit, grid.core, code.advanced(place.x, "i8", x_at), place.w, step)
                if prefetch:
                    prefetch.fetch(code, prefetch.after(code, step))
            first, end = (
                code.binary("udiv", code.binary("mul", due, code.materialize(done)), steps)
                for done in (step, step.plus(1))
            )
            with code.loop(first, end, may_be_empty=True) as part:
                grid.epilogue.finish_part(code, before.vectors, unit.totals, part.index)
        unit.store()
    return grid.routine(code, f"{label} amx")


class _Tiles:
    """The tiles of one call, numbered column by column."""

    def __init__(self, code: Frame, line: int) -> None:
        self._code, self._line = code, line
        first_row, end_row, first_column, end_column = map(code.operand, range(4))
        self._first_row, self._first_column = Offset(first_row), first_column
        self._in_column = code.binary("mul", code.binary("sub", end_row, first_row), line)
        columns = code.binary("sub", end_column, first_column)
        self.count = code.binary("mul", self._in_column, columns)

    def at(self, number: Value) -> tuple[Offset, Offset, Offset]:
        """Return a tile's column, its row, and its place in that row."""
        code = self._code
        column, rest = (code.binary(op, number, self._in_column) for op in ("udiv", "urem"))
        row, across = (code.divided(Offset(rest), self._line, op) for op in ("udiv", "urem"))
        row = code.weighted_sum([(row, 1), (self._first_row, 1)])
        return Offset(code.binary("add", column, self._first_column)), row, across


@contextmanager
def _each_step(code: Frame, core: Product) -> Iterator[tuple[Offset, Offset]]:
    """Loop over the steps, yielding each one's number and its byte offset in the window."""
    counts = (*core.runs.counts, core.runs.steps // core.tile.depth)
    with ExitStack() as loops:
        at = [loops.enter_context(code.loop(0, count)).index for count in counts]
        yield (
            code.weighted_sum(zip(at, (counts[1] * counts[2], counts[2], 1), strict=True)),
            code.weighted_sum(zip(at, (*core.tap_strides, 4 * core.tile.depth), strict=True)),
        )


def _multiply(code: Frame, unit: AmxUnit, core: Product, x: Value, w: Value, step: Offset) -> None:
    tile, (down, across) = core.tile, core.pixel_strides
    w = code.advanced(w, "i8", code.weighted_sum([(step, tile.depth * unit.pitch)]))
    pixels = Rows(x, across, once=core.sliding.taps == 1)  # since its windows do not overlap
    strip_bytes = down if tile.height > 1 else tile.strip * across
    unit.multiply("tdpbusd", pixels, strip_bytes, Rows(w, unit.pitch))
