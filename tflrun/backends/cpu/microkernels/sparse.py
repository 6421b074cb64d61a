"""Writes the routine for a float contraction that skips the zeros in x.

A channel is skipped if it is zero in all the pixels of a tile. Neighbours have most of their zeros
in common, but not all, so a tile is very few pixels by many vectors. It then loads weights so often
that only L1 is fast enough. So the depth is cut into *chunks* whose weights fit there, and a band
of tiles passes over one chunk after another:

    for each band of rows:
        for each chunk, for each tile: note which channels are not zero, as the bits of a word
        for each panel, for each chunk, for each tile:
            for each bit of its word: add that channel's x times its weights to the tile's totals

The terms are added in the order of the dense routine, so the results are the same.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import product

from tflrun.backends.cpu.cost_model import LEAST_SPARSE_PIXELS
from tflrun.backends.cpu.llvm.routine import Axis, Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.grid import Grid, Place
from tflrun.backends.cpu.microkernels.prefetch import (
    Prefetch,
    fetch_all,
    is_worth_prefetching,
    next_of_streams,
)
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import hint
from tflrun.ir.types import FLOAT32, INT64, ceil_div, round_up

_BAND_PIXELS = 256  # their totals wait in L2 between chunks
_PREFETCHED_PIXELS = 4


def write_sparse(kernel: Kernel, target: Target, label: str) -> Routine:
    return _Sparse(kernel, target).routine(label)


class _Sparse:
    """Scratch memory has a band's words, [chunk, tile], and its totals, [tile, pixel, output]."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.grid = grid = Grid(kernel, target)
        self.core = core = grid.core
        self.run = Axis(0, core.runs.steps, core.tile.chunk)  # its tiles are the chunks
        self.chunks = math.prod(core.runs.counts) * self.run.tiles
        self.least_steps = self.run.tile // 2  # that prefetches expect of the hot loop
        self.code = code = Frame(target, grid.streaming_tiles * self.chunks)
        self.pixels = [pixel * core.pixel_strides[1] for pixel in range(core.tile.width)]  # in x
        self.outputs = core.tile.vectors * grid.lanes
        self.row_pixels = hint(grid.line) * core.tile.width
        self.band = min(ceil_div(_BAND_PIXELS, self.row_pixels), hint(grid.rows))
        self.tiles, self.tile_size = self.band * grid.line, core.tile.width * self.outputs
        self.words = code.scratch(self.chunks * self.tiles * INT64.itemsize)
        self.totals = code.scratch(self.tiles * self.tile_size * FLOAT32.itemsize)

    def routine(self, label: str) -> Routine:
        code = self.code
        with code.each_band(self.grid.rows, self.band) as rows:
            with code.loop(0, self.chunks) as chunk:
                self._find_nonzeros(rows, chunk.index)
            with code.each_column(self.grid.columns) as column, code.loop(0, self.chunks) as chunk:
                self._add_chunk(rows, column, chunk.index)
        least_rows = ceil_div(LEAST_SPARSE_PIXELS, self.row_pixels)
        return replace(self.grid.routine(code, f"{label} sparse"), least_rows=least_rows)

    @contextmanager
    def _each_tile(
        self, rows: tuple[Value, Value], column: Offset, chunk: Offset
    ) -> Iterator[tuple[Offset, Place]]:
        """Yield each tile's number in the band, and its operands from the start of a chunk."""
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

    def _word(self, chunk: Offset, tile: Offset) -> Value:
        at = self.code.weighted_sum([(chunk, self.tiles), (tile, 1)])
        return self.code.advanced(self.words, "i64", at)

    def _find_nonzeros(self, rows: tuple[Value, Value], chunk: Offset) -> None:
        code, size = self.code, self.run.tile
        # The last chunk of a run steps back, and must leave out the channels that it repeats.
        part = code.divided(chunk, self.run.tiles, "urem")
        repeated = code.weighted_sum([(part, size), (self.run.position(code, part), -1)])
        fresh = code.binary("shl", literal(-1), code.materialize(repeated))
        with self._each_tile(rows, Offset(), chunk) as (tile, place):
            xs = (code.load(code.advanced(place.x, "i32", at), "i32", size) for at in self.pixels)
            either = code.convert("bitcast", reduce(partial(code.binary, "or"), xs), "float")
            nonzero = code.binary("fcmp une", either, 0)
            word = code.convert("zext", code.convert("bitcast", nonzero, f"i{size}", 1), "i64")
            word = code.binary("and", word, fresh)
            # If all are zero, the last is kept, so that the hot loop always runs.
            word = code.select(code.binary("icmp eq", word, 0), literal(1 << size - 1), word)
            code.store(self._word(chunk, tile), word)

    def _add_chunk(self, rows: tuple[Value, Value], column: Offset, chunk: Offset) -> None:
        """The first chunk starts from the bias, and the last ends in the epilogue."""
        code, lanes, epilogue = self.code, self.grid.lanes, self.grid.epilogue
        with self._each_tile(rows, column, chunk) as (tile, place):
            self._prefetch_x(place)
            prefetches = next_of_streams(code, self.least_steps) + self._next_weights(
                rows, tile, place
            )
            word = code.reload(self._word(chunk, tile), "i64", 1)
            totals = epilogue.initial(code, place.vectors, lanes)
            if self.chunks == 1:
                epilogue.finish(code, place.vectors, self._sum(word, place, totals, prefetches))
                return
            first = code.advanced(self.totals, "float", code.weighted_sum([(tile, self.tile_size)]))
            kept = [code.advanced(first, "float", at) for at in range(0, self.tile_size, lanes)]
            number, last = code.materialize(chunk), self.chunks - 1
            with code.when(code.binary("icmp ne", number, 0), totals) as resumed:
                resumed.carried = [code.reload(pointer, "float", lanes) for pointer in kept]
            totals = self._sum(word, place, resumed.carried, prefetches)
            with code.when(code.binary("icmp ne", number, last)):
                for pointer, total in zip(kept, totals, strict=True):
                    code.store(pointer, total)
            with code.when(code.binary("icmp eq", number, last)):
                epilogue.finish(code, place.vectors, totals)

    def _sum(
        self, word: Value, place: Place, totals: list[Value], prefetches: list[Prefetch]
    ) -> list[Value]:
        """Write the hot loop, and return the new totals."""
        code, lanes = self.code, self.grid.lanes
        terms = list(enumerate(product(self.pixels, range(0, self.outputs, lanes))))
        if len(self.pixels) < self.core.tile.vectors:  # the fewer operands stay in registers
            terms.sort(key=lambda term: term[1][::-1])
        starts = [word, *(prefetch.start for prefetch in prefetches)]
        with code.loop(0, self.run.tile, [*starts, *totals]) as loop:
            (word, *ahead), totals = loop.carried[: len(starts)], loop.carried[len(starts) :]
            channel = Offset(code.call("llvm.cttz.i64", word, word, literal(1, "i1")))
            x = code.advanced(place.x, "float", channel)
            w = code.advanced(place.w, "float", code.weighted_sum([(channel, self.outputs)]))
            for number, (pixel, output) in terms:
                value = code.load(code.advanced(x, "float", pixel), "float")
                weights = code.load(code.advanced(w, "float", output), "float", lanes)
                totals[number] = code.intrinsic("fmuladd", value, weights, totals[number])
            rest = code.binary("and", word, code.binary("sub", word, 1))
            loop.carried = [rest, *fetch_all(code, prefetches, ahead), *totals]
            loop.again = code.binary("icmp ne", rest, 0)
        return loop.carried[len(starts) :]

    def _prefetch_x(self, place: Place) -> None:
        """Fetch a later tile's x into L1."""
        code, line = self.code, CACHE_LINE // FLOAT32.itemsize
        ahead = round_up(_PREFETCHED_PIXELS, len(self.pixels)) * self.core.pixel_strides[1]
        for pixel, channel in product(self.pixels, range(0, self.run.tile, line)):
            code.prefetch(code.advanced(place.x, "float", ahead + pixel + channel), level=1)

    def _next_weights(
        self, rows: tuple[Value, Value], tile: Offset, place: Place
    ) -> list[Prefetch]:
        """Plan to fetch a tile's share of the next chunk, if that pays."""
        code, size = self.code, self.run.tile * self.outputs * FLOAT32.itemsize
        if not is_worth_prefetching(self.grid, code.target):
            return []
        tiles = code.binary("mul", code.binary("sub", rows[1], rows[0]), self.grid.line)
        share = code.binary("udiv", literal(size), tiles)
        step = code.binary("udiv", share, self.least_steps)
        before = code.binary("mul", share, code.materialize(tile))
        start = code.advanced(place.w, "i8", Offset(before, size))
        return [Prefetch(start, code.intrinsic("umin", step, literal(CACHE_LINE)), lines=1)]
