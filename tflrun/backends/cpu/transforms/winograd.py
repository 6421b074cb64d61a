"""Winograd's convolution: fewer products, for more sums and larger weights.

With a scheme along each axis, tiles of the image make one matrix product for each pair of points:

    x -> evaluate -> [point, tile, channel] -> contract -> [point, tile, output] -> combine

More points lose more digits, so floats stop at six to an axis, or eight along a single one.
Integers take four, and stay exact. A float result's error is relative to the largest input of its
tile. So a `noise_sensitive` layer stays direct, and a run that meets an infinity, a NaN or an
outlier (`winograd_outliers.py`) is repeated with direct convolution.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from operator import itemgetter

import numpy as np

from tflrun.backends.cpu.cost_model import Tile, choose_tile
from tflrun.backends.cpu.executable import Variant
from tflrun.backends.cpu.llvm.native import fma
from tflrun.backends.cpu.microkernels.dots import Dot, choose_dot
from tflrun.backends.cpu.schedule import MEMORY_BYTES_PER_CYCLE, overlapped, spill_cycles
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.backends.cpu.transforms.operands import element_or, odd_pitch, stores_at
from tflrun.backends.cpu.transforms.packing import direct_cycles
from tflrun.backends.cpu.transforms.recode import Recode
from tflrun.backends.cpu.transforms.retry_flags import retry_unless_finite
from tflrun.backends.cpu.transforms.rewriter import Rewriter, is_plain_contraction, kernel_pass
from tflrun.backends.cpu.transforms.winograd_by_axes import combine_by_axes, evaluate_by_axes
from tflrun.backends.cpu.transforms.winograd_outliers import add_outlier_check, flag_large_input
from tflrun.backends.cpu.transforms.winograd_schemes import Scheme
from tflrun.backends.cpu.transforms.winograd_tiles import Tiling
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, as_index, coordinates, ravel
from tflrun.ir.kernel import Contract, Kernel, Store, accumulator
from tflrun.ir.layout import Layout
from tflrun.ir.sizes import hint, is_free
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, FLOAT64, INT16, DType, ceil_div, round_up
from tflrun.ir.view import View

_LEAST_CYCLES = 100_000  # a cheaper direct layer is not worth compiling three more routines
_LEAST_FREE_CYCLES = 12_000  # at the hint, since the same code serves far longer lengths
_LEAST_GAIN = 1.15
_TRANSFORM_CYCLES = 3  # for each vector that goes into the products, or comes out
_EXPOSED_SPILL = 0.5  # the products' arithmetic hides the rest of their cache misses


@kernel_pass
def use_winograd(kernel: Kernel, out: Rewriter) -> Kernel:
    allowed = is_plain_contraction(kernel) and out.context.variant.allows_winograd
    tiling = _choose_tiling(kernel, out.target) if allowed else None
    return _winograd(kernel, tiling, out) if tiling else kernel


def _choose_tiling(kernel: Kernel, target: Target) -> Tiling | None:
    """Return the fastest tiling, if it clearly beats direct convolution."""
    core = kernel.core
    assert isinstance(core, Contract)
    if core.noise_sensitive and core.dtype.kind == "f":
        return None
    sliding, dot = core.sliding, choose_dot(core, target)
    plain = sliding.stride == (1, 1) and core.x.ndim == 4 and core.w.data is not None
    if not plain or sliding.taps == 1 or core.x.shape[3] < dot.lanes(target):
        return None
    # A dilation means nothing along an axis with one tap.
    down, across = (sliding.dilation[axis] if sliding.size[axis] > 1 else 1 for axis in (0, 1))
    sliding = replace(sliding, dilation=(down, across))
    heights, widths = (_schemes(taps, _most_points(core, dot)) for taps in sliding.size)
    candidates = [Tiling(kernel.shape[0], sliding, both) for both in product(heights, widths)]
    costs = [(_cycles(core, tiling, dot, target), tiling) for tiling in candidates]
    cycles, best = min(costs, key=itemgetter(0), default=(math.inf, None))
    pixels, outputs = hint(math.prod(kernel.shape[:3])), kernel.shape[3]
    direct = _product_cycles(1, pixels, core.depth, outputs, dot, target)
    if direct < (_LEAST_FREE_CYCLES if is_free(*kernel.shape) else _LEAST_CYCLES):
        return None
    if core.sparse_input:
        fetching = core.depth * outputs * dot.w.itemsize / MEMORY_BYTES_PER_CYCLE
        direct = min(direct, overlapped(direct_cycles(core, pixels, target), fetching))
    return best if direct >= _LEAST_GAIN * cycles else None


def _schemes(taps: int, most_points: int) -> list[Scheme]:
    if taps == 1:
        return [Scheme(1, 1)]
    return [Scheme(points - taps + 1, taps) for points in (4, 6, 8) if taps < points <= most_points]


def _most_points(core: Contract, dot: Dot) -> int:
    if core.dtype == FLOAT32:
        return 6 if min(core.sliding.size) > 1 else 8
    return 4 if dot.x == INT16 and _stays_exact(core) else 0


def _stays_exact(core: Contract) -> bool:
    """Whether the evaluated operands fit an int16, and four times a total fits an int32."""
    x, w = (
        max(np.iinfo(view.dtype).max - zero, zero - np.iinfo(view.dtype).min)
        for view, zero in ((core.x, core.x_zero), (core.w, core.w_zero))
    )
    return 9 * max(x, w) < 2**15 and 4 * x * w * core.depth < 2**31


def _cycles(core: Contract, tiling: Tiling, dot: Dot, target: Target) -> float:
    tiles, points = hint(tiling.tiles), math.prod(tiling.inputs)
    channels, outputs = core.x.shape[3], core.w.shape[0]
    vectors = tiles * points * sum(ceil_div(n, dot.lanes(target)) for n in (channels, outputs))
    transforming: float = _TRANSFORM_CYCLES * vectors
    if is_free(tiling.tiles):  # no cascade then keeps them in the cache
        transforming += _EXPOSED_SPILL * spill_cycles(vectors * target.vector_bytes, target)
    return transforming + _product_cycles(points, tiles, channels, outputs, dot, target)


def _product_cycles(
    groups: int, rows: int, depth: int, outputs: int, dot: Dot, target: Target
) -> float:
    steps = ceil_div(depth, dot.group)
    computing = groups * choose_tile((1, rows), outputs, steps, CACHE_LINE, dot, target).cycles
    fetching = groups * depth * outputs * dot.w.itemsize / MEMORY_BYTES_PER_CYCLE
    return overlapped(computing, fetching)


def _product_tile(rows: int, core: Contract, target: Target) -> Tile:
    dot = choose_dot(core, target)
    steps = ceil_div(core.x.shape[3], dot.group)
    return choose_tile((1, rows), core.w.shape[0], steps, CACHE_LINE, dot, target)


def _winograd(kernel: Kernel, tiling: Tiling, out: Rewriter) -> Kernel:
    """Add the transforms of both operands and their product, and return the output transform."""
    core, checked = kernel.core, out.context.variant is Variant.CHECKED
    assert isinstance(core, Contract)
    dtype = FLOAT32 if core.dtype == FLOAT32 else INT16
    tiles, points, outputs = tiling.tiles, math.prod(tiling.inputs), kernel.shape[3]
    if is_free(tiles):  # with spare rows, the products' register tile fits the shortest length too
        tiles = round_up(tiles, _product_tile(hint(tiles), core, out.target).width)
    w = _evaluated_filter(core, tiling.schemes, dtype, out)
    if dtype == FLOAT32 and checked:
        add_outlier_check(core, tiling, out)
    x = _by_tile(points, tiles, core.x.shape[3], dtype)
    _evaluate_input(core, tiling, x, out, flags_large=dtype == FLOAT32 and not checked)

    products = _by_tile(points, tiles, outputs, core.dtype)
    shape = (points, 1, 1, tiles, outputs)
    address = products.expand(1, 2).layout.address(coordinates(shape))
    store = Store(products.buffer, address, accumulator(core.dtype))
    matrices = Contract(x.expand(1, 2), w.expand(2, 3), Sliding((1, tiles)), core.dtype)
    name = "winograd " + "x".join(map(str, tiling.outputs))
    out.add(name, Kernel(shape, (store,), matrices, kernel.nodes))
    if _goes_by_axes(tiling, out.target):
        return combine_by_axes(kernel, products, tiling, out)
    return _combined(kernel, products, tiling)


def _goes_by_axes(tiling: Tiling, target: Target) -> bool:
    return target.compact and min(tiling.inputs) > 1


def _evaluated_filter(
    core: Contract, schemes: Sequence[Scheme], dtype: DType, out: Rewriter
) -> View:
    """Evaluate the filter at each point. Integer weights are doubled, to keep the factors whole.

    This runs only once, so it loops over a table of factors. Unrolled, it would take longer to
    compile than to run.
    """
    recode = Recode(FLOAT64 if dtype == FLOAT32 else INT16, -core.w_zero)
    matrices = [np.array(s.filter_matrix(1 if dtype == FLOAT32 else 2)) for s in schemes]
    factors = View.of(np.kron(*matrices).astype(recode.dtype))
    w = View.new((factors.shape[0], core.w.shape[0], core.w.shape[3]), dtype)

    def element(at: Sequence[Index]) -> Expr:
        output, channel, point = at
        first, *others = (
            (recode(core.w[(output, *tap, channel)]), factors[point, number])
            for number, tap in enumerate(np.ndindex(core.sliding.size))
        )
        total = first[0] * first[1]
        for weight, factor in others:
            total = fma(weight, factor, total) if dtype == FLOAT32 else total + weight * factor
        return total.cast(dtype)

    out.fill("evaluate weights", w.transpose((1, 2, 0)), element)
    return w


def _evaluate_input(
    core: Contract, tiling: Tiling, x: View, out: Rewriter, flags_large: bool
) -> None:
    source = core.x
    if source.dtype != x.dtype or core.x_zero:
        source = out.recoded(source, Recode(x.dtype, -core.x_zero))
    if _goes_by_axes(tiling, out.target):
        return evaluate_by_axes(source, tiling, x, out, flags_large)
    shape = (*tiling.grid, core.x.shape[3])
    *cell, channel = coordinates(shape)
    places = np.ndindex(tiling.inputs)
    pixels = [element_or(source, (*tiling.source(cell, place), channel), 0) for place in places]
    values = _along_both(Scheme.evaluate_input, tiling, pixels)
    tile = ravel(cell, tiling.grid)
    stores = [
        Store(x.buffer, x.layout.address((as_index(point), tile, channel)), value)
        for point, value in enumerate(values)
    ]
    if flags_large:
        stores.append(flag_large_input(core, tiling, pixels))
    out.add("evaluate", Kernel(shape, tuple(stores)))


def _combined(kernel: Kernel, products: View, tiling: Tiling) -> Kernel:
    shape = (*tiling.grid, kernel.shape[3])
    *cell, output = coordinates(shape)
    tile = ravel(cell, tiling.grid)
    values = [products[point, tile, output] for point in range(products.shape[0])]
    totals = _along_both(Scheme.combine, tiling, values)
    stores = []
    for place, total in zip(np.ndindex(tiling.outputs), totals, strict=True):
        stores += stores_at(kernel, (*tiling.result(cell, place), output), tiling.unscaled(total))
    if products.dtype.kind == "f":
        # Each product reaches some corner of the tile, so checking the corners is enough.
        width = tiling.outputs[1]
        probe = (totals[0] + totals[width - 1]) + (totals[-width] + totals[-1])
        stores.append(retry_unless_finite(probe))
    return Kernel(shape, tuple(stores), nodes=kernel.nodes, label="combine")


def _by_tile(points: int, tiles: int, channels: int, dtype: DType) -> View:
    """Return a new [point, tile, channel], stored by tile."""
    pitch = odd_pitch(points * channels, dtype)
    layout = Layout((points, tiles, channels), (channels, pitch, 1))
    return View(Buffer(tiles * pitch, dtype), layout)


def _along_both(
    transform: Callable[[Scheme, Sequence[Expr]], list[Expr]],
    tiling: Tiling,
    values: Sequence[Expr],
) -> list[Expr]:
    """Transform the columns of a row-major grid, and then its rows."""
    schemes, width = tiling.schemes, tiling.inputs[1]

    def along(axis: int, line: Sequence[Expr]) -> Sequence[Expr]:
        return line if schemes[axis].taps == 1 else transform(schemes[axis], line)

    columns = [along(0, values[column::width]) for column in range(width)]
    return [value for row in zip(*columns, strict=True) for value in along(1, row)]
