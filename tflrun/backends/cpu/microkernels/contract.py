"""Writes the routine for a contraction on the vector units, with a tile of totals in registers.

for each column of the grid, for each row:
    for each step along the window: load the panel's vectors, and dot them with each pixel's x
    run the epilogue on the tile
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from tflrun.backends.cpu.cost_model import TRIPLE
from tflrun.backends.cpu.llvm.routine import Frame, Routine, element_of
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels import dots, halves
from tflrun.backends.cpu.microkernels.grid import Grid, Place
from tflrun.backends.cpu.microkernels.prefetch import (
    Prefetch,
    fetch_all,
    next_of_streams,
    next_panel,
)
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import ceil_div

_BLOCK_TRIPLES = 128
_LEAST_REPEATED = 0.025  # of the pixels


def write_contract(kernel: Kernel, target: Target, label: str) -> Routine:
    grid = Grid(kernel, target)
    code, tile, runs = Frame(target, grid.streaming_tiles), grid.core.tile, grid.core.runs
    with (
        code.each_column(grid.columns) as column,
        code.each_row(grid.rows) as row,
        code.loop(0, grid.line) as across,
    ):
        place = grid.place(code, column, row, across.index)
        prefetches = next_of_streams(code, math.prod(runs.counts) * runs.steps // tile.depth)
        prefetches += filter(None, [next_panel(code, grid, place.w, row, across.index)])
        if narrow := _remainder_grid(kernel, grid.core, target):
            number, last = code.materialize(row), grid.rows - 1
            with code.when(code.binary("icmp ne", number, last)):
                _write_tile(code, grid, place, prefetches)
            with code.when(code.binary("icmp eq", number, last)):
                place = narrow.place(code, column, Offset(None, narrow.rows - 1), Offset())
                _write_tile(code, narrow, place, prefetches)
        else:
            _write_tile(code, grid, place, prefetches)
    return grid.routine(code, label + " paired" * tile.paired + " halved" * tile.halved)


def _remainder_grid(kernel: Kernel, core: Product, target: Target) -> Grid | None:
    """Return a grid whose last tile has just the pixels that whole tiles leave, if that pays.

    A paired tile has few widths to choose from, so its last one may repeat many pixels.
    """
    *leading, pixels, _ = kernel.shape
    if not core.tile.paired or target.compact or kernel.has_free_sizes or math.prod(leading) > 1:
        return None
    repeated = -pixels % core.tile.width
    if repeated < _LEAST_REPEATED * pixels:
        return None
    narrow = core.tile._replace(width=core.tile.width - repeated)
    return Grid(replace(kernel, core=replace(core, tile=narrow)), target)


def _write_tile(code: Frame, grid: Grid, place: Place, prefetches: list[Prefetch]) -> None:
    tile, totals = grid.core.tile, grid.epilogue.initial(code, place.vectors, grid.lanes)
    summed = _sum_pairs if tile.paired else _sum_tile
    if tile.halved:
        totals = halves.shared(code, totals, tile.vectors)
    totals = summed(code, grid.core, place.x, place.w, totals, prefetches)
    if tile.halved:
        totals = halves.separated(code, totals, tile.vectors, grid.outputs)
    grid.epilogue.finish(code, place.vectors, totals)


def _sum_tile(
    code: Frame, core: Product, x: Value, w: Value, totals: list[Value], prefetches: list[Prefetch]
) -> list[Value]:
    """Write the hot loop, and return the tile's totals."""
    dot, tile, runs = core.dot, core.tile, core.runs
    lanes, x_type, w_type = totals[0].lanes, element_of(dot.x), element_of(dot.w)
    down, across = core.pixel_strides
    pixels = [y * down + x * across for y, x in product(range(tile.height), range(tile.width))]
    vector = lanes * dot.group

    def step(x: Value, w: Value, totals: Sequence[Value]) -> list[Value]:
        weights = [
            dots.load_w(code, dot, code.advanced(w, w_type, number * vector), lanes)
            for number in range(tile.vectors)
        ]
        last = halves.upper_half_twice(code, weights.pop()) if tile.halved else None
        before, after = iter(totals), []
        values: list[Value] = []
        for pixel in pixels:
            values.append(dots.load_x(code, dot, code.advanced(x, x_type, pixel), lanes))
            factors = [(values[-1], vector) for vector in weights]
            if last and len(values) % 2 == 0:
                factors.append((halves.blended(code, *values[-2:]), last))
            after += [dots.accumulate(code, dot, next(before), *both) for both in factors]
        return after

    def run(tap: Sequence[Offset], totals: Sequence[Value]) -> list[Value]:
        first = code.weighted_sum(zip(tap, (runs.counts[1] * runs.steps, runs.steps), strict=True))
        starts = [
            code.advanced(x, x_type, code.weighted_sum(zip(tap, core.tap_strides, strict=True))),
            code.advanced(w, w_type, code.weighted_sum([(first, tile.vectors * vector)])),
            *(prefetch.after(code, first) for prefetch in prefetches),
        ]
        with code.loop(0, runs.steps, [*starts, *totals]) as loop:
            (x_at, w_at, *ahead), totals = loop.carried[: len(starts)], loop.carried[len(starts) :]
            loop.carried = [
                code.advanced(x_at, x_type, dot.group),
                code.advanced(w_at, w_type, tile.vectors * vector),
                *fetch_all(code, prefetches, ahead),
                *step(x_at, w_at, totals),
            ]
            end = code.advanced(starts[0], x_type, runs.steps * dot.group)
            loop.again = code.binary("icmp ne", loop.carried[0], end)
        return loop.carried[len(starts) :]

    with code.loop(0, runs.counts[0], totals) as rows:
        with code.loop(0, runs.counts[1], rows.carried) as columns:
            columns.carried = run((rows.index, columns.index), columns.carried)
        rows.carried = columns.carried
    return rows.carried


def _sum_pairs(
    code: Frame, core: Product, x: Value, w: Value, biases: list[Value], prefetches: list[Prefetch]
) -> list[Value]:
    """Do as `_sum_tile`, by Winograd's inner product. `transforms/paired.py` explains it."""
    tile, lanes, triples = core.tile, biases[0].lanes, core.runs.steps // TRIPLE - 1

    def operands(x: Value, w: Value, channel: int) -> list[tuple[Value, Value]]:
        """Load one channel's x and w for each total."""
        pixels = (channel + pixel * core.pixel_strides[1] for pixel in range(tile.width))
        vectors = (lanes * (channel * tile.vectors + vector) for vector in range(tile.vectors))
        weights = [code.load(code.advanced(w, "float", at), "float", lanes) for at in vectors]
        values = [code.load(code.advanced(x, "float", at), "float") for at in pixels]
        return list(product(values, weights))

    starts = [x, w, *(prefetch.start for prefetch in prefetches)]
    count = len(starts)  # of the pointers that the loops carry before the totals

    def step(pointers: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        x, w, *ahead = pointers
        paired, pairs = [], zip(operands(x, w, 0), operands(x, w, 1), totals, strict=True)
        for (x0, w0), (x1, w1), total in pairs:
            sums = code.binary("fadd", x0, w1), code.binary("fadd", x1, w0)
            paired.append(code.intrinsic("fmuladd", *sums, total))
        thirds = zip(operands(x, w, 2), paired, strict=True)
        return [
            code.advanced(x, "float", TRIPLE),
            code.advanced(w, "float", TRIPLE * tile.vectors * lanes),
            *fetch_all(code, prefetches, ahead),
            *(code.intrinsic("fmuladd", *third, total) for third, total in thirds),
        ]

    # Paired totals are larger than direct ones. Summing in blocks wins back the digits they lose.
    blocks = ceil_div(triples, _BLOCK_TRIPLES)
    zeros = [code.splat(literal(0, "float"), lanes)] * len(biases)
    with code.loop(0, blocks, [*starts, *zeros]) as block:
        done = code.divided(code.weighted_sum([(block.index.plus(1), triples)]), blocks)
        end = code.advanced(x, "float", code.weighted_sum([(done, TRIPLE)]))
        with code.loop(0, triples, [*block.carried[:count], *zeros]) as loop:
            loop.carried = step(loop.carried[:count], loop.carried[count:])
            loop.again = code.binary("icmp ne", loop.carried[0], end)
        if blocks > 1:
            both = zip(block.carried[count:], loop.carried[count:], strict=True)
            loop.carried[count:] = [code.binary("fadd", *each) for each in both]
        block.carried = loop.carried
    (x, w), totals = block.carried[:2], block.carried[count:]
    results = []
    terms = zip(totals, biases, operands(x, w, 0), operands(x, w, 1), strict=True)
    for total, bias, (x_norm, w_norm), corrections in terms:
        for correction in corrections:
            total = code.binary("fsub", total, correction)
        results.append(code.intrinsic("fmuladd", code.binary("fmul", total, x_norm), w_norm, bias))
    return results
