"""The ways that `matrix.cl` can divide a product among warps, and what each would cost."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tflrun.backends.acl_cl.codegen.routine import Tiling
from tflrun.ir.types import ceil_div

_MOST_STAGED_BYTES = 42 * 1024  # NVIDIA has 48 kB of local memory, and a launch takes some itself
_MOST_PREFETCHED_BYTES = 16 << 20
_LEAST_TILES_OF_ONE_STAGE = 8
FULL_GROUP = 8  # warps. A layer that is large enough for a launch of its own gets fewer


class Problem(NamedTuple):
    """The properties of a contraction that its best tiling depends on."""

    products: int
    rows: int
    columns: int
    steps: int
    split: bool  # float32, as three tf32 products
    pieces: int  # loads for each 16 bytes of input
    padded: bool
    plain: bool  # no prologue, and one constant matrix of whole bytes with no scale or zero point
    scaled: bool = False  # whether each half of a step has a scale


def group_count(problem: Problem, tiling: Tiling) -> int:
    down = ceil_div(problem.rows, tiling["WARPS_DOWN"] * tiling["PIXEL_TILES"] * 8)
    across = ceil_div(problem.columns, tiling["WARPS_ACROSS"] * tiling["CHANNEL_TILES"] * 16)
    return problem.products * down * across


@lru_cache(maxsize=1024)
def ranked(problem: Problem, warps: int, units: int) -> list[Tiling]:
    powers = [1 << bit for bit in range(warps.bit_length())]
    found: list[Tiling] = []
    for pixels, channels, across, slices in product((1, 2, 3, 4, 8), (1, 2, 3, 4), powers, powers):
        down = warps // (across * slices)
        wasted = slices > problem.steps or 16 * across * (channels - 1) >= problem.columns
        wasted |= 8 * down * (pixels - 1) >= problem.rows
        if not down or wasted or pixels * channels > 16 or pixels * problem.pieces > 32:
            continue
        tiling = {
            "PIXEL_TILES": pixels,
            "CHANNEL_TILES": channels,
            "WARPS_DOWN": down,
            "WARPS_ACROSS": across,
            "SLICES": slices,
        }
        found += [{**tiling, "STAGES": n} for n in _stages(problem, pixels, channels, slices)]
    found.sort(key=lambda tiling: _cycles(problem, tiling, warps, units))
    if problem.scaled:
        found = list({str(tiling): tiling for tiling in map(_with_short_loop, found)}.values())
    return [*_with_ring(problem, warps, units), *found]


def _with_short_loop(tiling: Tiling) -> Tiling:
    """Scaling many tiles takes much code, and more stages would overflow the instruction cache."""
    is_long = tiling["PIXEL_TILES"] * tiling["CHANNEL_TILES"] >= _LEAST_TILES_OF_ONE_STAGE
    return {**tiling, "STAGES": 1} if is_long else tiling


def _with_ring(problem: Problem, warps: int, units: int) -> list[Tiling]:
    """Return the tilings with a ring, best first, if they are faster than all without one.

    That takes a deep product of narrow types, which keeps every unit busy without slices.
    """
    suits = problem.plain and not problem.split and problem.pieces == 1
    if not suits or problem.steps < 8 or warps >= FULL_GROUP:
        return []

    def tiling(channels: int, across: int, stages: int, ring: int) -> Tiling:
        tiles = {"PIXEL_TILES": 6, "CHANNEL_TILES": channels}
        places = {"WARPS_DOWN": warps // across, "WARPS_ACROSS": across, "SLICES": 1}
        return {**tiles, **places, "STAGES": stages, "RING": ring}

    def fits(tiling: Tiling) -> bool:
        sums = group_count(problem, tiling) * warps * 128 * 6 * tiling["CHANNEL_TILES"]
        return sums <= 1.15 * problem.rows * problem.columns

    narrow = tiling(2, warps, next(n for n in (2, 3, 1) if problem.steps % n == 0), 3)
    wide = [tiling(4, across, 1, 4) for across in (warps, ceil_div(warps, 2))]
    for_each_unit = group_count(problem, narrow) / units
    if for_each_unit < 1.5 or problem.columns < 32 * warps:
        return []
    return list(filter(fits, [*wide, narrow] if for_each_unit > 2.2 else [narrow]))


def _stages(problem: Problem, pixels: int, channels: int, slices: int) -> list[int]:
    """Return the pipeline depths whose loads fit in the registers beside the sums."""
    step = 4 * pixels + 8 * channels
    room = (160 - 4 * pixels * channels - problem.split * 3 * step // 2) // step
    most = min(room, 1 if problem.pieces > 2 else 4, ceil_div(problem.steps, slices))
    return sorted({1, *range(2, most + 1)})


def _cycles(problem: Problem, tiling: Tiling, warps: int, units: int) -> float:
    """Estimate a tiling's time. The constants are fitted to many layers' timings on an H200."""
    pixels, channels, slices = tiling["PIXEL_TILES"], tiling["CHANNEL_TILES"], tiling["SLICES"]
    tiles, operands, stages = pixels * channels, 4 * pixels + 8 * channels, tiling["STAGES"]
    instructions = 2 * tiles + pixels * problem.pieces * (9 + problem.padded)
    instructions += 12 * tiles + 3 * operands if problem.split else 4 * operands * (stages == 1)
    distinct = slices * (tiling["WARPS_DOWN"] * pixels + 2 * tiling["WARPS_ACROSS"] * channels)
    limits = (
        4.6 * instructions,
        110 * (pixels * problem.pieces + channels),  # the first-level cache
        72 * distinct / warps,  # the second
        500 / max(stages - 1, 1),  # its latency
    )
    loop = ceil_div(problem.steps, slices) * (max(limits) + 0.05 * sum(limits))
    ending = ceil_div(tiles, slices) * (105 + 54 * slices) + 790 * pixels // staged_tiles(tiling)
    ending += 435 * pixels // (slices * tiling["WARPS_ACROSS"])  # short rows store less well
    rounds = ceil_div(group_count(problem, tiling), units)
    if warps < FULL_GROUP:  # two such groups share a unit, and many run the same code
        return (0.87 * ceil_div(rounds, 2) + 0.065 * rounds) * (loop + ending)
    # A warp waits for all of its loads at once, and only float32's products are long enough to
    # hide that in a further round.
    loop += 300 * (ceil_div(problem.steps, slices * stages) - 1) * (not problem.split)
    return rounds * (loop + ending) + 4 * instructions * stages


def prefetched_bytes(problem: Problem, tiling: Tiling) -> int:
    """Return how much of its weights a large layer requests at its start."""
    warps = tiling["WARPS_DOWN"] * tiling["WARPS_ACROSS"] * tiling["SLICES"]
    size = ceil_div(problem.columns, 16) * problem.steps * 16 * 64
    return min(size, _MOST_PREFETCHED_BYTES) * (problem.plain and warps < FULL_GROUP)


def ring_bytes(tiling: Tiling) -> int:
    rows = tiling["WARPS_DOWN"] * tiling["PIXEL_TILES"] * 8
    return tiling.get("RING", 0) * tiling["STAGES"] * rows * 64


def tile_bytes(tiling: Tiling) -> int:
    """Return the local memory that holds the sums of one pixel tile of every warp."""
    pitch = tiling["WARPS_ACROSS"] * tiling["CHANNEL_TILES"] * 16 + 4
    return tiling["SLICES"] * tiling["WARPS_DOWN"] * 8 * pitch * 4


def staged_tiles(tiling: Tiling) -> int:
    """Return how many of a warp's pixel tiles the epilogue passes through local memory at once."""
    pixels = tiling["PIXEL_TILES"]
    fitting = range(1, min(pixels, _MOST_STAGED_BYTES // tile_bytes(tiling)) + 1)
    return max(count for count in fitting if pixels % count == 0)
