"""Chooses a contraction's tile together with the layout of its packed weights.

A tile's width in vectors fixes that layout. So where weights are worth sharing between shapes, the
first shape chooses for all, and later ones take the best tile of that width. No layout changes the
order of a sum, so results do not depend on which shape came first.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from tflrun.backends.cpu.cost_model import (
    LEAST_SPARSE_PIXELS,
    MOST_PIXELS,
    TRIPLE,
    Tile,
    choose_amx_tile,
    choose_compact_tile,
    choose_paired_tile,
    choose_sparse_tile,
    choose_tile,
)
from tflrun.backends.cpu.executable import Packing
from tflrun.backends.cpu.microkernels.dots import Dot, choose_dot
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.backends.cpu.transforms.rewriter import Context
from tflrun.classes import dataclass
from tflrun.ir.kernel import Contract
from tflrun.ir.sizes import fitted, hint, is_free
from tflrun.ir.types import FLOAT32, ceil_div, round_up
from tflrun.ir.view import View

_LEAST_SHARED_BYTES = 1 << 20
# With this few pixels any tile is memory-bound, so the weights are packed for more pixels.
_FEW_PIXELS, MANY_PIXELS = 8, 192
_LEAST_SPARSE_PRODUCTS = 4_000_000  # in trained networks, smaller layers meet fewer zeros


@dataclass(frozen=True, slots=True)
class Paired(Contract):
    """A pointwise contraction whose operands `paired.py` has balanced."""


class Problem(NamedTuple):
    pixels: tuple[int, int]
    outputs: int
    runs: int
    steps: int  # dots per run
    pixel_bytes: int  # between neighbours in x


def choose_packing(
    core: Contract, problem: Problem, dot: Dot, context: Context
) -> tuple[Tile, Packing]:
    w, target = core.w, context.target
    if target.compact:  # its layout would be a poor one for other shapes, so it is not noted
        steps = problem.runs * problem.steps
        small = choose_compact_tile(problem.pixels, problem.outputs, steps, dot, target)
        if isinstance(core, Paired):
            small = small._replace(depth=TRIPLE, paired=True)
        return small, Packing(dot.w, small.vectors, problem.steps)
    if isinstance(core, Paired):
        triples = problem.steps // TRIPLE - 1  # the last holds no channels
        paired = choose_paired_tile(_planned(problem.pixels[1]), problem.outputs, triples, target)
        return paired, Packing(dot.w, paired.vectors, problem.steps)
    if tile := _sparse_tile(core, problem, target, context.threads):
        return tile, Packing(dot.w, tile.vectors, problem.steps)
    if w.data is None or not is_shared(w, context):
        return _best(problem, dot, target)
    known = context.packings.setdefault(w.buffer, {})
    use = repr((w.layout, dot.x.name, dot.group, core.w_zero, problem.runs, problem.steps))
    if use not in known:
        if context.several_signatures:  # a decoder's speed depends on keeping its weights small
            dot = choose_dot(core, target, few_pixels=True)
        few = hint(math.prod(problem.pixels)) < _FEW_PIXELS
        typical = problem._replace(pixels=(1, MANY_PIXELS)) if few else problem
        _, known[use] = _best(typical, dot, target)
    return _best(problem, replace(dot, w=known[use].dtype), target, known[use])


def is_shared(w: View, context: Context) -> bool:
    """Return whether all shapes should read one packed copy of these weights."""
    return context.several_signatures or hint(w.buffer.nbytes) >= _LEAST_SHARED_BYTES


def direct_cycles(core: Contract, pixels: int, target: Target) -> float:
    """Estimate a contraction on one thread, without Winograd's methods."""
    runs = core.sliding.size[0]
    problem = Problem((1, pixels), core.w.shape[-4], runs, core.depth // runs, CACHE_LINE)
    sparse = _sparse_tile(core, problem, target, threads=1)
    return (sparse or _best(problem, choose_dot(core, target), target)[0]).cycles


def _sparse_tile(core: Contract, problem: Problem, target: Target, threads: int) -> Tile | None:
    """Return a tile that skips the zeros in x, if it has many and the layer is large enough."""
    (height, width), outputs, runs, steps, _ = problem
    grouped = core.x.ndim > 4  # its panels would not all read the same x
    if grouped or not (core.sparse_input and core.dtype == FLOAT32 and target.is_avx):
        return None
    image = hint(math.prod(core.sliding.output))
    if is_free(outputs, steps) or image < LEAST_SPARSE_PIXELS:
        return None
    if image * outputs * core.depth < _LEAST_SPARSE_PRODUCTS:
        return None
    panels = ceil_div(threads, image // LEAST_SPARSE_PIXELS)  # one for each thread's pixels
    return choose_sparse_tile((hint(height), _planned(width)), outputs, runs, steps, panels, target)


def _best(
    problem: Problem, dot: Dot, target: Target, fixed: Packing | None = None
) -> tuple[Tile, Packing]:
    _, outputs, runs, steps, _ = problem
    pixels = _planned(problem.pixels[0]), _planned(problem.pixels[1])
    pixel_bytes = hint(problem.pixel_bytes)
    panel, padded = (fixed.vectors, fixed.steps) if fixed else (0, steps)
    sizes = hint(outputs), hint(runs * padded), pixel_bytes
    tile = choose_tile(pixels, *sizes, dot, target, panel, is_free(outputs))
    best = tile, Packing(dot.w, tile.vectors, padded)
    if dot.amx and not is_free(outputs, runs, steps):
        amx = choose_amx_tile(pixels, outputs, runs, steps)
        packing = Packing(dot.w, amx.vectors, round_up(steps, amx.depth))
        if amx.cycles < tile.cycles and fixed in (None, packing):
            best = amx, packing
    return best


def _planned(extent: int) -> int:
    """A tile as long as a short free axis would need compiling again for each shorter length."""
    return fitted(MOST_PIXELS, extent) if hint(extent) < MOST_PIXELS else hint(extent)
