"""Writes the routine for a contraction of bytes on AMX, whose eight registers are small matrices.

Four registers hold a tile's totals, two the next bytes of its pixels, and two those of the panel.
The totals reach the vector units through the stack. The epilogue takes about as long as the
products, so the two are software-pipelined:

    for each tile, and once more:
        for each step along the window: multiply, and run part of the previous tile's epilogue
        store the totals on the stack
"""

import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product

import numpy as np

from tflrun.backends.cpu.llvm.routine import Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.grid import Grid
from tflrun.backends.cpu.microkernels.prefetch import next_panel
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import UINT8
from tflrun.ir.view import View

_X, _W = 4, 6  # the first register of each operand; the totals' is 0
_ROW_BYTES = 64


def write_amx(kernel: Kernel, target: Target, label: str) -> Routine:
    code, grid = Frame(target), Grid(kernel, target)
    unit, tiles = _Unit(code, grid.core), _Tiles(code, grid.line)
    parts = grid.epilogue.parts(grid.core.tile.vectors)
    unit.configure()
    with code.loop(0, code.binary("add", tiles.count, 1)) as iteration:
        # The first iteration only multiplies, and the last only runs the epilogue.
        number = code.materialize(iteration.index)
        sums = code.convert("zext", code.binary("icmp ne", number, tiles.count), "i64")
        due = code.select(code.binary("icmp ne", number, 0), literal(parts), literal(0))
        column, row, across = tiles.at(code.binary("sub", code.binary("add", number, sums), 1))
        place = grid.place(code, column, row, across)
        before = grid.place(code, *tiles.at(code.intrinsic("usub.sat", number, literal(1))))
        prefetch = next_panel(code, grid, place.w, row, across)
        unit.clear()
        with unit.each_step() as (step, x_at):
            with code.loop(0, sums, may_be_empty=True):
                unit.multiply(code.advanced(place.x, "i8", x_at), place.w, step)
                if prefetch:
                    prefetch.fetch(code, prefetch.after(code, step))
            first, end = (
                code.binary("udiv", code.binary("mul", due, code.materialize(done)), unit.steps)
                for done in (step, step.plus(1))
            )
            with code.loop(first, end, may_be_empty=True) as part:
                grid.epilogue.finish_part(code, before.vectors, unit.totals, part.index)
        unit.store()
    unit.release()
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


class _Unit:
    """Emits AMX instructions for one shape of tile, whose pixels form one or two *strips*."""

    def __init__(self, code: Frame, core: Product) -> None:
        self._code, self._core = code, core
        tile, (down, self._pixel_bytes) = core.tile, core.pixel_strides
        strips = tile.height * tile.width // tile.strip
        self._strip_bytes = down if tile.height > 1 else tile.strip * self._pixel_bytes
        self._registers = list(product(range(strips), range(tile.vectors)))  # of the totals
        self._pitch = tile.vectors * _ROW_BYTES  # of the panel, and of the totals
        self.totals = code.stack(strips * tile.strip * self._pitch)
        self.steps = math.prod(core.runs.counts) * core.runs.steps // tile.depth

    def configure(self) -> None:
        strip, depth = self._core.tile.strip, self._core.tile.depth
        row_bytes = [_ROW_BYTES] * 4 + [4 * depth] * 2 + [_ROW_BYTES] * 2
        rows = [strip] * 6 + [depth] * 2
        shapes = View.of(np.frombuffer(struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows), UINT8))
        self._do("ldtilecfg", [], self._code.pointer(shapes.buffer, Offset()))

    def clear(self) -> None:
        for register in range(len(self._registers)):
            self._do("tilezero", [register])

    @contextmanager
    def each_step(self) -> Iterator[tuple[Offset, Offset]]:
        """Loop over the steps, yielding each one's number and its byte offset in the window."""
        code, runs, depth = self._code, self._core.runs, self._core.tile.depth
        counts = (*runs.counts, runs.steps // depth)
        with ExitStack() as loops:
            at = [loops.enter_context(code.loop(0, count)).index for count in counts]
            yield (
                code.weighted_sum(zip(at, (counts[1] * counts[2], counts[2], 1), strict=True)),
                code.weighted_sum(zip(at, (*self._core.tap_strides, 4 * depth), strict=True)),
            )

    def multiply(self, x: Value, panel: Value, step: Offset) -> None:
        code, core = self._code, self._core
        w = code.advanced(panel, "i8", code.weighted_sum([(step, core.tile.depth * self._pitch)]))
        # Where windows do not overlap, x is read once, and should not push the panel out of L1.
        load_x = "tileloaddt164" if core.sliding.taps == 1 else "tileloadd64"
        for register, (strip, vector) in enumerate(self._registers):
            if not vector:
                start = code.advanced(x, "i8", strip * self._strip_bytes)
                self._do(load_x, [_X + strip], start, literal(self._pixel_bytes))
            if not strip:
                start = code.advanced(w, "i8", vector * _ROW_BYTES)
                self._do("tileloadd64", [_W + vector], start, literal(self._pitch))
            self._do("tdpbusd", [register, _X + strip, _W + vector])

    def store(self) -> None:
        for register, (strip, vector) in enumerate(self._registers):
            at = strip * self._core.tile.strip * self._pitch + vector * _ROW_BYTES
            start = self._code.advanced(self.totals, "i8", at)
            self._do("tilestored64", [register], start, literal(self._pitch))

    def release(self) -> None:
        """Release the registers, which the system would otherwise save at every context switch."""
        self._do("tilerelease", [])

    def _do(self, name: str, registers: list[int], *operands: Value) -> None:
        numbers = [literal(register, "i8") for register in registers]
        self._code.effect(self._code.invocation(f"llvm.x86.{name}", "void", *numbers, *operands))
