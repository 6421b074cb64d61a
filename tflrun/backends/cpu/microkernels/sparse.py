"""Writes the routine for a float contraction that skips the zeros in x.

Neighbouring pixels have their zeros in different places, so a tile is one pixel by many vectors.
Each multiply-add then loads its own weights, which only L1 is fast enough for. So the depth is cut
into *chunks* whose weights fit there, and a band of pixels passes over one chunk after another:

    for each band of rows:
        for each chunk, for each pixel: note which channels are not zero, as the bits of a word
        for each panel, for each chunk, for each pixel:
            for each bit of its word: add that channel's x times its weights to the pixel's totals

The terms are added in the order of the dense routine, so the results are the same.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from tflrun.backends.cpu.cost_model import LEAST_SPARSE_PIXELS
from tflrun.backends.cpu.llvm.routine import Axis, Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.grid import Grid, Place
from tflrun.backends.cpu.microkernels.prefetch import advance_streams
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import hint
from tflrun.ir.types import FLOAT32, INT64, ceil_div

_BAND_PIXELS = 256  # their totals wait in L2 between chunks
_PREFETCHED_PIXELS = 4


def write_sparse(kernel: Kernel, target: Target, label: str) -> Routine:
    return _Sparse(kernel, target).routine(label)


class _Sparse:
    """Scratch memory has a band's words, [chunk, pixel], and its totals, [pixel, vector, lane]."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.grid = grid = Grid(kernel, target)
        self.code = code = Frame(target, grid.streaming_tiles)
        self.core = core = grid.core
        self.run = Axis(0, core.runs.steps, core.tile.chunk)  # its tiles are the chunks
        self.chunks = math.prod(core.runs.counts) * self.run.tiles
        self.outputs = core.tile.vectors * grid.lanes
        self.band = min(ceil_div(_BAND_PIXELS, hint(grid.line)), hint(grid.rows))
        self.pixels = self.band * grid.line
        self.words = code.scratch(self.chunks * self.pixels * INT64.itemsize)
        self.totals = code.scratch(self.pixels * self.outputs * FLOAT32.itemsize)

    def routine(self, label: str) -> Routine:
        code, last = self.code, self.chunks - 1
        with code.each_band(self.grid.rows, self.band) as rows:
            with code.loop(0, self.chunks) as chunk:
                self._find_nonzeros(rows, chunk.index)
            with code.each_column(self.grid.columns) as column:
                # The first chunk starts from the bias, and the last ends in the epilogue.
                for first, end in pairwise(sorted({0, 1, last, last + 1})):
                    with code.loop(first, end) as chunk:
                        self._add_chunk(rows, column, chunk.index, first == 0, first == last)
        least_rows = ceil_div(LEAST_SPARSE_PIXELS, hint(self.grid.line))
        return replace(self.grid.routine(code, f"{label} sparse"), least_rows=least_rows)

    @contextmanager
    def _each_pixel(
        self, rows: tuple[Value, Value], column: Offset, chunk: Offset
    ) -> Iterator[tuple[Offset, Place]]:
        """Yield each pixel's number in the band, and its operands from the start of a chunk."""
        code, core, line = self.code, self.core, self.grid.line
        run, part = (code.divided(chunk, self.run.tiles, op) for op in ("udiv", "urem"))
        tap = (code.divided(run, core.runs.counts[1], op) for op in ("udiv", "urem"))
        channel = self.run.position(code, part)
        x_at = code.weighted_sum([*zip(tap, core.tap_strides, strict=True), (channel, 1)])
        w_at = code.weighted_sum([(run, core.runs.steps * self.outputs), (channel, self.outputs)])
        with code.loop(*rows) as row, code.loop(0, line) as across:
            x, w, vectors = self.grid.place(code, column, row.index, across.index)
            yield (
                code.weighted_sum([(Offset(rows[0]), -line), (row.index, line), (across.index, 1)]),
                Place(code.advanced(x, "float", x_at), code.advanced(w, "float", w_at), vectors),
            )

    def _word(self, chunk: Offset, pixel: Offset) -> Value:
        at = self.code.weighted_sum([(chunk, self.pixels), (pixel, 1)])
        return self.code.advanced(self.words, "i64", at)

    def _find_nonzeros(self, rows: tuple[Value, Value], chunk: Offset) -> None:
        code, size = self.code, self.run.tile
        # The last chunk of a run steps back, and must leave out the channels that it repeats.
        part = code.divided(chunk, self.run.tiles, "urem")
        repeated = code.weighted_sum([(part, size), (self.run.position(code, part), -1)])
        fresh = code.binary("shl", literal(-1), code.materialize(repeated))
        with self._each_pixel(rows, Offset(), chunk) as (pixel, place):
            nonzero = code.binary("fcmp une", code.load(place.x, "float", size), 0)
            word = code.convert("zext", code.convert("bitcast", nonzero, f"i{size}", 1), "i64")
            word = code.binary("and", word, fresh)
            # If all are zero, the last is kept, so that the hot loop always runs.
            word = code.select(code.binary("icmp eq", word, 0), literal(1 << size - 1), word)
            code.store(self._word(chunk, pixel), word)

    def _add_chunk(
        self, rows: tuple[Value, Value], column: Offset, chunk: Offset, first: bool, last: bool
    ) -> None:
        code, lanes, epilogue = self.code, self.grid.lanes, self.grid.epilogue
        with self._each_pixel(rows, column, chunk) as (pixel, place):
            self._prefetch(rows, pixel, place)
            at = code.weighted_sum([(pixel, self.outputs)])
            starts = range(0, self.outputs, lanes)
            kept = [code.advanced(self.totals, "float", at.plus(start)) for start in starts]
            if first:
                advance_streams(code)
                totals = epilogue.initial(code, place.vectors, lanes)
            else:
                totals = [code.reload(pointer, "float", lanes) for pointer in kept]
            word = code.reload(self._word(chunk, pixel), "i64", 1)
            totals = self._add_nonzeros(word, place, totals)
            if last:
                epilogue.finish(code, place.vectors, totals)
            else:
                for pointer, total in zip(kept, totals, strict=True):
                    code.store(pointer, total)

    def _add_nonzeros(self, word: Value, place: Place, totals: list[Value]) -> list[Value]:
        """Write the hot loop, and return the new totals."""
        code, lanes = self.code, self.grid.lanes
        with code.loop(0, self.run.tile, [word, *totals]) as loop:
            word, *totals = loop.carried
            channel = Offset(code.call("llvm.cttz.i64", word, word, literal(1, "i1")))
            x = code.load(code.advanced(place.x, "float", channel), "float")
            w = code.advanced(place.w, "float", code.weighted_sum([(channel, self.outputs)]))
            loop.carried = [code.binary("and", word, code.binary("sub", word, 1))]
            for number, total in enumerate(totals):
                weights = code.load(code.advanced(w, "float", number * lanes), "float", lanes)
                loop.carried.append(code.intrinsic("fmuladd", x, weights, total))
            loop.again = code.binary("icmp ne", loop.carried[0], 0)
        return loop.carried[1:]

    def _prefetch(self, rows: tuple[Value, Value], pixel: Offset, place: Place) -> None:
        """Fetch a later pixel's x into L1, and this pixel's share of the next weights into L2."""
        code, ahead = self.code, _PREFETCHED_PIXELS * self.core.pixel_strides[1]
        for channel in range(0, self.run.tile, CACHE_LINE // FLOAT32.itemsize):
            code.prefetch(code.advanced(place.x, "float", ahead + channel), level=1)
        size = self.run.tile * self.outputs * FLOAT32.itemsize
        pixels = code.binary("mul", code.binary("sub", rows[1], rows[0]), self.grid.line)
        lines = code.binary("udiv", code.binary("add", pixels, size // CACHE_LINE - 1), pixels)
        first = code.binary("mul", lines, code.materialize(pixel))
        with code.loop(0, lines) as line:
            at = code.weighted_sum([(Offset(first), CACHE_LINE), (line.index, CACHE_LINE)], size)
            code.prefetch(code.advanced(place.w, "i8", at))
