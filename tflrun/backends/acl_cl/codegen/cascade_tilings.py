"""Lists the tilings of `cascade.cl`, best first. The estimates are fitted to timings on an H200."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tflrun.backends.acl_cl.codegen.matrix_tilings import FULL_GROUP, Problem
from tflrun.backends.acl_cl.codegen.routine import Tiling
from tflrun.backends.acl_cl.traits import REGISTERS, WARP
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import Shape, ceil_div

_MOST_LOADS = 12  # of x, for each pixel
_MOST_TAPS = 25


class Cascade(NamedTuple):
    """The properties of the two kernels that their best tiling depends on."""

    product: Problem
    inner: Shape  # of the contraction's result
    sliding: Sliding
    is_integer: bool

    def span(self, band: int) -> tuple[int, int]:
        """Return the rows and the columns of a band, with the window's padding."""
        sliding = self.sliding
        rows = sliding.reach(0) - (sliding.output[0] - band) * sliding.stride[0]
        return rows, max(sliding.reach(1), sliding.padding[1] + self.inner[2])

    def groups(self, tiling: Tiling) -> int:
        across = ceil_div(self.inner[3], 16 * tiling["CHANNEL_TILES"])
        return self.inner[0] * ceil_div(self.sliding.output[0], tiling["BAND"]) * across

    def rounds(self, band: int, warps: int) -> int:
        """Return the most tiles of 8 pixels that a warp multiplies."""
        return ceil_div(min(self.span(band)[0], self.inner[1]) * self.inner[2], 8 * warps)

    def local_bytes(self, band: int, channel_tiles: int) -> int:
        (rows, columns), vectors = self.span(band), 4 * channel_tiles
        return 16 * (self.sliding.taps * vectors + rows * columns * (vectors + 1))


@lru_cache(maxsize=256)
def ranked(cascade: Cascade, warps: int, units: int, local_bytes: int) -> list[Tiling]:
    problem, (height, width) = cascade.product, cascade.sliding.output
    if problem.steps * problem.pieces > _MOST_LOADS or cascade.sliding.taps > _MOST_TAPS:
        return []
    found: list[Tiling] = []
    bands = {ceil_div(height, count) for count in range(1, height + 1)}
    for band, channels in product(sorted(bands), (1, 2, 4)):
        # A loop of several rounds keeps float32 weights split, which doubles them.
        words = 16 if problem.split and cascade.rounds(band, warps) > 1 else 8
        fits = problem.steps * (channels * words + 4) <= REGISTERS
        fits = channels == 1 or (fits and 8 * channels < problem.columns)
        if fits and cascade.local_bytes(band, channels) <= local_bytes:
            tiling = {"BAND": band, "CHANNEL_TILES": channels}
            found += [{**tiling, "PATCH_X": x} for x in (1, 2, 4) if x <= width]
    return sorted(found, key=lambda tiling: _cycles(cascade, tiling, warps, units))


def is_faster(cascade: Cascade, tiling: Tiling, warps: int, units: int) -> bool:
    """Return whether a cascade beats its two kernels. Each of its channel tiles loads x again."""
    problem, sliding = cascade.product, cascade.sliding
    multiplying = problem.rows * (40 + problem.steps * (6 * problem.pieces + 16 * problem.split))
    sliding_over = cascade.inner[0] * math.prod(sliding.output) * sliding.taps * 7
    apart = (multiplying + sliding_over) * problem.columns / (128 * units)
    return _cycles(cascade, tiling, warps, units) <= apart + (5400 if warps >= FULL_GROUP else 2000)


def _cycles(cascade: Cascade, tiling: Tiling, warps: int, units: int) -> float:
    problem, sliding = cascade.product, cascade.sliding
    channels, patch, steps = tiling["CHANNEL_TILES"], tiling["PATCH_X"], problem.steps
    rounds, groups = cascade.rounds(tiling["BAND"], warps), cascade.groups(tiling)
    step = 45 * problem.pieces + 90 * channels * problem.split
    multiplying = rounds * (60 + steps * step + channels * (250 if cascade.is_integer else 30))
    items = tiling["BAND"] * ceil_div(sliding.output[1], patch) * 4 * channels
    loads = sliding.size[0] * (sliding.size[1] + (patch - 1) * sliding.stride[1])
    work = multiplying + 110 * steps * channels + 44 * ceil_div(items, warps * WARP) * loads
    if warps < FULL_GROUP:  # several such groups share a unit, and hide each other's waits
        return (groups / units + 2) * work * warps / FULL_GROUP
    waits = 1000 + rounds * (200 + 85 * steps * problem.pieces + 90 * channels)
    return ceil_div(groups, units) * (work + waits)
