"""Chooses a contraction's register tile, by estimating the cycles of each candidate."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tflrun.backends.cpu.microkernels.dots import Dot
from tflrun.backends.cpu.target import AMX_ROWS, Target
from tflrun.ir.types import FLOAT32, ceil_div, round_up

MOST_PIXELS, _MOST_VECTORS = 16, 8
_MOST_COMPACT_PIXELS = 6
_L1_BYTES, _L1_WAYS, _L1_WAY_BYTES = 24 << 10, 8, 4096  # weights can count on 24 KB of L1
_L2_BYTES_PER_CYCLE = 24
# A shallow product of bytes spends most of its time requantizing. A tile with this few totals
# leaves registers for that, and does it without a trip through the stack.
_SHALLOW_STEPS, _MOST_SHALLOW_TOTALS = 16, 16
_AMX_SETUP_CYCLES = 2000  # to configure the registers, and to fill and drain the pipeline
LEAST_SPARSE_PIXELS = 36  # that share a chunk; fewer do not repay bringing its weights into L1
_MOST_SPARSE_PIXELS, _MOST_SPARSE_VECTORS = 4, 12
_LONGEST_CHUNK = 64  # its channels are the bits of one word
# After a ReLU, n neighbours are all zero in about _ZEROS / n**_ZEROS_DECAY of their channels.
# That fits trained MobileNets on a photograph.
_ZEROS, _ZEROS_DECAY = 0.47, 0.4
_SPARSE_LOADS_PER_CYCLE = 1.8
_MISPREDICTION_CYCLES = 16
TRIPLE = 3  # the channels in one step of a paired product
BALANCING_CYCLES = 7  # for each vector of a paired product's x


class Tile(NamedTuple):
    """A block of pixels by vectors of outputs. A *panel* is the weights of those outputs."""

    height: int
    width: int
    vectors: int
    cycles: float  # an estimate for the whole contraction, without its stores
    strip: int = 0  # on AMX, the pixels in one register
    depth: int = 1  # the dots that one step adds to a total
    chunk: int = 0  # if zeros are skipped, the channels whose weights are in L1 together
    paired: bool = False
    halved: bool = False  # whether two pixels share the last vector, which is half empty

    def __str__(self) -> str:
        vectors = f"{self.vectors} vector{'s' * (self.vectors > 1)}"
        amx = f" in strips of {self.strip}" if self.strip else ""
        sparse = f" in sparse chunks of {self.chunk}" if self.chunk else ""
        how = ", paired" * self.paired + ", the last halved" * self.halved
        return f"{self.height}x{self.width} pixels by {vectors}{amx}{sparse}{how}"


@functools.lru_cache(maxsize=1024)
def choose_tile(
    pixels: tuple[int, int],
    outputs: int,
    steps: int,
    pixel_bytes: int,
    dot: Dot,
    target: Target,
    panel: int = 0,
    free_outputs: bool = False,
) -> Tile:
    """Return the tile with the least estimated cycles.

    `steps` dots go into each total, and neighbouring pixels of x are `pixel_bytes` apart. `panel`
    fixes the number of vectors, for weights that are already packed.
    """
    lanes = dot.lanes(target)
    needed = ceil_div(outputs, lanes)
    # Halving trades a dot for a blend, which gains only if units other than the multipliers do it.
    half_empty = target.has_adders and needed > 1 and 0 < 2 * (outputs % lanes) <= lanes
    half_empty &= not free_outputs
    # Reserve registers for x and a product. On NEON, LLVM loads several x ahead, and would spill.
    spare = 3 if target.family == "neon" else min(dot.instructions, 2)
    # Pixels a multiple of a large power of two apart compete for the same few cache lines.
    apart = math.gcd(pixel_bytes, _L1_WAY_BYTES)
    most_in_row = min(MOST_PIXELS, (_L1_WAYS - 1) * _L1_WAY_BYTES // apart)
    best = Tile(1, 1, 1, math.inf)
    for vectors in [panel] if panel else range(1, min(needed, _MOST_VECTORS) + 1):
        free = target.registers - spare - vectors
        if dot.group == 4 and steps <= _SHALLOW_STEPS:
            free = min(free, _MOST_SHALLOW_TOTALS)
        halved = half_empty and vectors == needed and pixels[1] > 1 and free > 2 * vectors
        room = (free - 2) // (2 * vectors - 1) * 2 if halved else free // vectors
        room, panels = min(room, most_in_row), ceil_div(needed, vectors)
        by_size = [_tile_cycles(n + 1, vectors, halved, steps, dot, target) for n in range(room)]
        for width in range(1, min(room, pixels[1]) + 1):
            for height in range(1, min(room // width, pixels[0]) + 1):
                count = ceil_div(pixels[0], height) * ceil_div(pixels[1], width)
                cycles = count * panels * (by_size[height * width - 1] + height)
                if cycles < best.cycles and not (halved and height * width % 2):
                    best = Tile(height, width, vectors, cycles, halved=halved)
    return best


def _tile_cycles(
    pixels: int, vectors: int, halved: bool, steps: int, dot: Dot, target: Target
) -> float:
    """Estimate one tile, if a cycle can issue two dots, two loads and four instructions."""
    dots, loads = (pixels * vectors - halved * (pixels // 2)) * dot.instructions, pixels + vectors
    weight_bytes = vectors * target.vector_bytes
    streamed = 4 * pixels + weight_bytes * (steps * weight_bytes > _L1_BYTES)
    streaming = streamed / _L2_BYTES_PER_CYCLE
    limits = (dots / 2, loads / 2, (dots + loads + 3) / 4, 4, streaming)
    # The tightest limit is never quite reached, since the loads interfere with it.
    step = max(limits) + 0.1 * (loads / 2 + streaming)
    return steps * step + pixels * vectors * 2 + 20


@functools.lru_cache(maxsize=1024)
def choose_paired_tile(pixels: int, outputs: int, triples: int, target: Target) -> Tile:
    """Choose a tile for Winograd's inner product, in which each total takes a cycle for a triple.

    Its vectors do not depend on `pixels`, so that all batch sizes share the packed weights.
    """
    needed = ceil_div(outputs * FLOAT32.itemsize, target.vector_bytes)

    def room(vectors: int) -> int:
        """A pair takes two registers for each vector, two for x, and three for their sums."""
        return min((target.registers - 2 * vectors - 5) // vectors, MOST_PIXELS)

    def tile(pixels: int, width: int, vectors: int) -> Tile:
        others = TRIPLE * (width + vectors) + 6  # the loads, and the loop's own instructions
        step = max(width * vectors, 10) + 0.12 * others
        each = triples * step + width * vectors * 4 + 20
        cycles = ceil_div(pixels, width) * ceil_div(needed, vectors) * each
        return Tile(1, width, vectors, cycles, depth=TRIPLE, paired=True)

    vectors = min((2, 3), key=lambda n: tile(1, room(n), n).cycles / room(n))
    tiles = (tile(pixels, width + 1, vectors) for width in range(min(room(vectors), pixels)))
    return min(tiles, key=lambda tile: tile.cycles)


@functools.lru_cache(maxsize=1024)
def choose_sparse_tile(
    pixels: tuple[int, int], outputs: int, runs: int, steps: int, panels: int, target: Target
) -> Tile | None:
    """Choose a tile that skips the zeros in x, or None if dense products are quicker.

    More pixels share each load of weights, but have fewer zeros in common. The tile is narrow
    enough to make this many `panels`. Its vectors do not depend on `pixels`, so that all batch
    sizes share the packed weights.
    """
    lanes = target.vector_bytes // FLOAT32.itemsize
    needed = ceil_div(outputs, lanes)
    if steps < 2 * lanes or needed < max(panels, 2):
        return None

    def tile(pixels: tuple[int, int], width: int, vectors: int) -> Tile:
        fitting = target.l1_bytes * 3 // 4 // (vectors * target.vector_bytes)
        chunks = ceil_div(steps, min(fitting, _LONGEST_CHUNK, steps) // lanes * lanes)
        dots, loads = width * vectors, width + vectors
        # A channel takes at least a multiply-add's latency.
        step = max(dots / 2, loads / _SPARSE_LOADS_PER_CYCLE, 4) + 0.1 * loads
        products = (1 - _ZEROS * width**-_ZEROS_DECAY) * steps * step
        each = products + chunks * (dots + 2 * width + _MISPREDICTION_CYCLES)
        run = ceil_div(needed, vectors) * each + width * steps / lanes  # with finding the zeros
        cycles = pixels[0] * ceil_div(pixels[1], width) * runs * run
        return Tile(1, width, vectors, cycles, chunk=round_up(ceil_div(steps, chunks), lanes))

    def best(pixels: tuple[int, int], choices: Sequence[int]) -> Tile:
        widths = range(1, min(pixels[1], _MOST_SPARSE_PIXELS) + 1)
        shapes = [(n, v) for n in widths for v in choices if n * v + min(n, v) < target.registers]
        return min((tile(pixels, *shape) for shape in shapes), key=lambda tile: tile.cycles)

    widest = min(ceil_div(needed, panels), _MOST_SPARSE_VECTORS)
    unragged = (1, math.factorial(_MOST_SPARSE_PIXELS))
    chosen = best(pixels, [best(unragged, range(1, widest + 1)).vectors])
    return chosen if chosen.cycles < math.prod(pixels) * needed * runs * steps / 2 else None


def choose_compact_tile(
    pixels: tuple[int, int], outputs: int, steps: int, dot: Dot, target: Target
) -> Tile:
    """Choose a few pixels by one vector, for which the epilogue is written only once."""
    across = ceil_div(pixels[1], _MOST_COMPACT_PIXELS)
    width, count = ceil_div(pixels[1], across), pixels[0] * across
    count *= ceil_div(outputs, dot.lanes(target))
    return Tile(1, width, 1, count * _tile_cycles(width, 1, False, steps, dot, target))


def choose_amx_tile(pixels: tuple[int, int], outputs: int, runs: int, steps: int) -> Tile:
    """Choose one or two strips of pixels by one or two vectors, for `runs` of `steps` dots each."""
    needed, chunks = ceil_div(outputs, AMX_ROWS), ceil_div(steps, AMX_ROWS)
    vectors, depth = min(needed, 2), ceil_div(steps, chunks)

    def tile(height: int, width: int, strip: int) -> Tile:
        loaded_rows = height * width + vectors * depth
        multiplying = height * width // strip * vectors * AMX_ROWS
        step = max(multiplying, 1.5 * loaded_rows) + 0.1 * loaded_rows
        each = runs * chunks * step + height * width * vectors * 2 + 60
        count = ceil_div(pixels[0], height) * ceil_div(pixels[1], width) * ceil_div(needed, vectors)
        return Tile(height, width, vectors, _AMX_SETUP_CYCLES + count * each, strip, depth)

    tiles = [
        tile(height, width, strip)
        for strip in range(1, AMX_ROWS + 1)
        for height, width in ((1, strip), (1, 2 * strip), (2, strip))
        if height <= pixels[0] and width <= pixels[1]
    ]
    return min(tiles, key=lambda tile: tile.cycles)
