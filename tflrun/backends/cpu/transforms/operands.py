"""Adds the maps that pad, convert and pack a contraction's operands for its microkernel.

The maps that read only constants become the setup, which packs the weights once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tflrun.backends.cpu.cost_model import Tile
from tflrun.backends.cpu.llvm.native import whole
from tflrun.backends.cpu.microkernels.dots import Dot, choose_dot
from tflrun.backends.cpu.target import CACHE_LINE
from tflrun.backends.cpu.transforms.packing import Problem, choose_packing
from tflrun.backends.cpu.transforms.recode import Recode
from tflrun.backends.cpu.transforms.rewriter import Rewriter, kernel_pass
from tflrun.classes import dataclass
from tflrun.ir.expr import Expr, substitute
from tflrun.ir.functions import where
from tflrun.ir.index import Index, clamped, coordinates, positioned, unravel
from tflrun.ir.kernel import ACCUMULATOR, Contract, Kernel, Store, accumulator
from tflrun.ir.layout import Layout
from tflrun.ir.reduction import reduce
from tflrun.ir.sizes import divides, equals, fitted
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import INT32, DType, Shape, ceil_div
from tflrun.ir.view import View, load, masked
from tflrun.ir.zero_point import zero_point_correction


@dataclass(frozen=True, slots=True, kw_only=True)
class Product(Contract):
    """A contraction with no padding and no zero points, in the types of its `dot`.

    w is [*groups, panels, *runs.counts, runs.steps, tile.vectors, lanes, dot.group].
    """

    dot: Dot
    tile: Tile
    runs: "Runs"

    @property
    def pixel_strides(self) -> tuple[int, int]:
        """The strides in x between the windows of adjacent results: down, and across."""
        down, across = self.x.layout.strides[-3:-1]
        return self.sliding.stride[0] * down, self.sliding.stride[1] * across

    @property
    def tap_strides(self) -> tuple[int, int]:
        down, across = self.x.layout.strides[-3:-1]
        return self.sliding.dilation[0] * down, self.sliding.dilation[1] * across


class Runs(NamedTuple):
    """A window's elements as runs that are contiguous in x: its rows if they are, else its taps."""

    counts: tuple[int, int]
    length: int
    steps: int  # dots per run. The last may read past the run's end, where the weights are zero.

    def __str__(self) -> str:
        return f"{self.counts[0]}x{self.counts[1]} of {self.length}"

    @staticmethod
    def of(x: View, sliding: Sliding, group: int) -> "Runs":
        (height, width), channels = sliding.size, x.shape[-1]
        if equals(sliding.dilation[1] * x.layout.strides[-2], channels):
            width, channels = 1, width * channels
        return Runs((height, width), channels, ceil_div(channels, group))


@kernel_pass
def pack_operands(kernel: Kernel, out: Rewriter) -> Kernel:
    """Turn a contraction into a `Product`: choose its tile, pad its input and pack its weights."""
    core, target = kernel.core, out.target
    if not isinstance(core, Contract):
        return kernel
    dot = choose_dot(core, target)
    x_recode, x_zero = _recoding(core.x, core.x_zero, dot.x)
    x = _prepared_input(core, x_recode, x_zero, dot.widest_group, out)
    kernel, x, sliding = _with_merged_pixels(kernel, x, replace(core.sliding, padding=(0, 0)))

    runs = Runs.of(x, sliding, dot.group)
    pixel_bytes = x.layout.strides[-2] * sliding.stride[1] * dot.x.itemsize
    problem = Problem(
        sliding.output, kernel.shape[-1], math.prod(runs.counts), runs.steps, pixel_bytes
    )
    tile, packing = choose_packing(core, problem, dot, out.context)
    dot, runs = replace(dot, w=packing.dtype), runs._replace(steps=packing.steps)
    w_recode, w_zero = _recoding(core.w, core.w_zero, dot.w)
    w = _distinct(core.w)
    packed = _packed(w, w_recode, runs, (tile.vectors, dot.lanes(target), dot.group), out)
    packed = packed.broadcast((*core.w.shape[:-4], *packed.shape[-7:]))
    product = Product(x, packed, sliding, dot.total, dot=dot, tile=tile, runs=runs)

    total, at = accumulator(dot.total), coordinates(kernel.shape)
    if x_zero:
        emit = partial(out.map, "sum weights")
        correction = zero_point_correction(w, 3, x_zero, core.w_zero, emit)
        total += correction.broadcast(core.w.shape[:-3])[(*at[:-4], at[-1])]
    if w_zero:
        total += _w_zero_shares(x, sliding, w_zero, out)[at[:-1]]
    if dot.total.kind == "f" and core.dtype.kind != "f":
        total = whole(total, core.dtype)
    return replace(with_accumulator(kernel, total.cast(core.dtype)), core=product)


def with_accumulator(kernel: Kernel, value: Expr) -> Kernel:
    return kernel.with_expressions(lambda parts: substitute(parts, {ACCUMULATOR: value}))


def stores_at(kernel: Kernel, at: Sequence[Index], total: Expr) -> list[Store]:
    """Return the kernel's stores at one position, masked where a ragged tile passes its edge."""
    inside = at[-3].within(kernel.shape[-3]) & at[-2].within(kernel.shape[-2])

    def moved(parts: Sequence[Expr]) -> list[Expr]:
        return substitute(masked(substitute(parts, positioned(at)), inside), {ACCUMULATOR: total})

    stores = kernel.with_expressions(moved).stores
    return [replace(store, mask=store.mask & inside) for store in stores]


def has_dense_channels(x: View) -> bool:
    return x.shape[-1] == 1 or x.layout.strides[-1] == 1


def read_pixels(x: View, sliding: Sliding) -> View:
    """Return the pixels that a pointwise layer without padding reads."""
    steps = zip(sliding.output, sliding.stride, strict=True)
    return _cut_pixels(x, *(slice(0, count * step, step) for count, step in steps))


def odd_pitch(length: int, dtype: DType) -> int:
    """Round a row up to an odd number of cache lines, so that rows spread over the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(length, line) | 1) * line


def _recoding(operand: View, zero: int, dtype: DType) -> tuple[Recode, int]:
    """Return how to convert an operand to `dtype`, and the zero point that it then has.

    A wider type just subtracts the zero point. A byte has no bit to spare for that, so it only
    changes between signed and unsigned, and the totals are corrected for the zero point.
    """
    shift = -zero
    if dtype.itemsize == 1:
        shift = int(np.iinfo(dtype).min - np.iinfo(operand.dtype).min)
    return Recode(dtype, shift), zero + shift


def _prepared_input(core: Contract, recode: Recode, fill: int, group: int, out: Rewriter) -> View:
    """Return x recoded, with any padding in place, starting at its first window's corner."""
    x, sliding = core.x, core.sliding
    overhangs = sliding.may_overhang(x.shape[-3:-1])
    if overhangs and not has_dense_channels(x):  # masks would turn a transposition into gathers
        x = out.map("permute", x.shape, x.__getitem__)
    if overhangs or not has_dense_channels(x):
        return _padded(x, sliding, recode, fill, out)
    x = _cut_pixels(x, *(slice(-before, None) for before in sliding.padding))
    # A run may overread x, and only the backend's own buffers have slack after them.
    overshoots = not divides(group, Runs.of(x, sliding, group).length)
    changed = x.dtype != recode.dtype or recode.shift
    return out.recoded(x, recode) if changed or overshoots else x


def _padded(x: View, sliding: Sliding, recode: Recode, fill: int, out: Rewriter) -> View:
    """Copy x with its padding. That costs little, and the hot loop then needs no bounds checks."""
    height, width = sliding.reach(0), sliding.reach(1)
    leading, channels, (top, left) = x.shape[:-3], x.shape[-1], sliding.padding
    extents: Shape = (height, width, channels)
    before: Shape = (top, left, 0)
    if lines := x.layout.reshaped((*x.shape[:-2], x.shape[-2] * channels)):
        # Copy whole rows of the image, so that even few channels fill a vector.
        x, extents, before = (
            View(x.buffer, lines),
            (height, width * channels),
            (top, left * channels),
        )

    def element(at: Sequence[Index]) -> Expr:
        moves = zip(at, (0,) * len(leading) + before, strict=True)
        return element_or(x, [index - move for index, move in moves], fill, recode.in_bytes)

    padded = out.map("pad", (*leading, *extents), element)
    return View(padded.buffer, Layout.dense((*leading, height, width, channels)))


def _cut_pixels(x: View, rows: slice, columns: slice) -> View:
    return x.slice(*[slice(None)] * (x.ndim - 3), rows, columns)


def element_or(
    view: View, at: Sequence[Index], fill: int, recode: Callable[[Expr], Expr] = lambda x: x
) -> Expr:
    """Return the recoded element, or `fill` outside. A fill of 0 costs nothing."""
    inside = view.contains(at)
    loaded = load(view.buffer, view.layout.address(at), inside)
    value = recode(loaded)
    return value if value is loaded and not fill else where(inside, value, fill)


def _with_merged_pixels(kernel: Kernel, x: View, sliding: Sliding) -> tuple[Kernel, View, Sliding]:
    """Merge a pointwise layer's batch, rows and columns into one axis, if its strides allow."""
    if sliding.taps > 1:
        return kernel, x, sliding
    x = read_pixels(x, sliding)
    groups, pixels, count = x.shape[:-4], x.shape[-4:-1], math.prod(x.shape[-4:-1])
    layout = x.layout.reshaped((*groups, 1, 1, count, x.shape[-1]))
    if layout is None:
        return kernel, x, Sliding(sliding.output)
    shape = (*groups, 1, 1, count, kernel.shape[-1])
    at = coordinates(shape)
    moved = positioned([*at[:-4], *unravel(at[-2], pixels), at[-1]])
    kernel = replace(kernel.with_expressions(lambda parts: substitute(parts, moved)), shape=shape)
    return kernel, View(x.buffer, layout), Sliding((1, count))


def _distinct(w: View) -> View:
    """Return the weights without the repeats of a broadcast over groups."""
    return w.slice(*(slice(None if stride else 1) for stride in w.layout.strides[:-4]))


def _packed(
    w: View, recode: Recode, runs: Runs, block: tuple[int, int, int], out: Rewriter
) -> View:
    """Copy the weights in the order that a tile reads them. The last two vectors may overlap."""
    (vectors, lanes, group), (*groups, outputs, _, _, channels) = block, w.shape
    used = fitted(lanes, outputs)  # lanes
    panels = ceil_div(outputs, vectors * used)
    packed = View.new((*groups, panels, *runs.counts, runs.steps, *block), recode.dtype)
    by_runs = w.layout.reshaped((*groups, outputs, *runs.counts, runs.length))

    def element(at: Sequence[Index]) -> Expr:
        *leading, panel, vector, row, column, step, lane, member = at
        output = clamped((panel * vectors + vector) * used, 0, outputs - used) + lane
        along = step * group + member
        if by_runs is not None:
            place = (*leading, output, row, column, along)
            return element_or(View(w.buffer, by_runs), place, 0, recode)
        # A run is then a whole row of taps, and positions past its end are out of bounds.
        return element_or(
            w, (*leading, output, row, along // channels, along % channels), 0, recode
        )

    # Fill one vector of outputs at a time, so as to read fewer rows of w at once than a panel has.
    order = (*range(len(groups)), -7, -3, -6, -5, -4, -2, -1)
    out.fill("pack", packed.transpose(order), element)
    return packed


def _w_zero_shares(x: View, sliding: Sliding, w_zero: int, out: Rewriter) -> View:
    """Return, for each output pixel, the correction for the weights' zero point."""

    def of_pixel(at: Sequence[Index]) -> Expr:
        return reduce("add", x.shape[-1], lambda step: x[(*at, step)].cast(INT32)) * -w_zero

    def of_window(at: Sequence[Index]) -> Expr:
        def tap(step: Index) -> Expr:
            taps = unravel(step, sliding.size)
            return pixels[(*at[:-2], *(sliding.source(a, at[a - 2], taps[a]) for a in (0, 1)))]

        return reduce("add", sliding.taps, tap)

    pixels = out.map("sum pixels", x.shape[:-1], of_pixel)
    if sliding.taps == 1:
        return pixels
    return out.map("sum windows", (*x.shape[:-3], *sliding.output), of_window)
