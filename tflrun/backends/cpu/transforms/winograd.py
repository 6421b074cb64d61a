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
from itertools import product

import numpy as np

from tflrun.backends.cpu.cost_model import choose_tile
from tflrun.backends.cpu.executable import Variant
from tflrun.backends.cpu.llvm.native import fma
from tflrun.backends.cpu.microkernels.dots import Dot, choose_dot
from tflrun.backends.cpu.schedule import MEMORY_BYTES_PER_CYCLE, overlapped
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.backends.cpu.transforms.operands import element_or, odd_pitch, stores_at
from tflrun.backends.cpu.transforms.recode import Recode
from tflrun.backends.cpu.transforms.retry_flags import retry_unless_finite
from tflrun.backends.cpu.transforms.rewriter import Rewriter, is_plain_contraction, kernel_pass
from tflrun.backends.cpu.transforms.winograd_outliers import add_outlier_check, flag_large_input
from tflrun.backends.cpu.transforms.winograd_schemes import Scheme
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, as_index, coordinates, ravel
from tflrun.ir.kernel import Contract, Kernel, Store, accumulator
from tflrun.ir.layout import Layout
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, FLOAT64, INT16, DType, ceil_div
from tflrun.ir.view import View

_LEAST_CYCLES = 100_000  # a cheaper direct layer is not worth compiling three more routines
_LEAST_GAIN = 1.15
_TRANSFORM_CYCLES = 3  # for each vector that goes into the products, or comes out

Schemes = tuple[Scheme, ...]  # for height and width


@kernel_pass
def use_winograd(kernel: Kernel, out: Rewriter) -> Kernel:
    allowed = is_plain_contraction(kernel) and out.context.variant in (
        Variant.FAST,
        Variant.CHECKED,
    )
    schemes = _choose_schemes(kernel, out.target) if allowed else None
    return _winograd(kernel, schemes, out) if schemes else kernel


def _choose_schemes(kernel: Kernel, target: Target) -> Schemes | None:
    """Return the fastest schemes, if they clearly beat direct convolution."""
    core = kernel.core
    assert isinstance(core, Contract)
    if core.noise_sensitive and core.dtype.kind == "f":
        return None
    sliding, dot = core.sliding, choose_dot(core, target)
    plain = (*sliding.stride, *sliding.dilation) == (1, 1, 1, 1) and core.x.ndim == 4
    if not plain or core.w.data is None or sliding.taps == 1 or core.x.shape[3] < dot.lanes(target):
        return None
    candidates = product(*(_schemes(taps, _most_points(core, dot)) for taps in sliding.size))
    costs = {schemes: _cycles(kernel, core, schemes, dot, target) for schemes in candidates}
    best = min(costs, key=costs.__getitem__, default=None)
    pixels, outputs = math.prod(kernel.shape[:3]), kernel.shape[3]
    direct = _product_cycles(1, pixels, core.depth, outputs, dot, target)
    return best if best and direct >= max(_LEAST_CYCLES, _LEAST_GAIN * costs[best]) else None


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


def _cycles(kernel: Kernel, core: Contract, schemes: Schemes, dot: Dot, target: Target) -> float:
    tiles, points = math.prod(_tile_grid(kernel, schemes)), math.prod(s.points for s in schemes)
    channels, outputs = core.x.shape[3], kernel.shape[3]
    vectors = sum(ceil_div(count, dot.lanes(target)) for count in (channels, outputs))
    transforming = _TRANSFORM_CYCLES * tiles * points * vectors
    return transforming + _product_cycles(points, tiles, channels, outputs, dot, target)


def _product_cycles(
    groups: int, rows: int, depth: int, outputs: int, dot: Dot, target: Target
) -> float:
    steps = ceil_div(depth, dot.group)
    computing = groups * choose_tile((1, rows), outputs, steps, CACHE_LINE, dot, target).cycles
    fetching = groups * depth * outputs * dot.w.itemsize / MEMORY_BYTES_PER_CYCLE
    return overlapped(computing, fetching)


def _tile_grid(kernel: Kernel, schemes: Schemes) -> tuple[int, int, int]:
    batch, height, width, _ = kernel.shape
    return batch, ceil_div(height, schemes[0].outputs), ceil_div(width, schemes[1].outputs)


def _winograd(kernel: Kernel, schemes: Schemes, out: Rewriter) -> Kernel:
    """Add the transforms of both operands and their product, and return the output transform."""
    core, checked = kernel.core, out.context.variant is Variant.CHECKED
    assert isinstance(core, Contract)
    dtype = FLOAT32 if core.dtype == FLOAT32 else INT16
    grid, points = _tile_grid(kernel, schemes), math.prod(scheme.points for scheme in schemes)
    tiles, outputs = math.prod(grid), kernel.shape[3]
    w = _evaluated_filter(core, schemes, dtype, out)
    if dtype == FLOAT32 and checked:
        add_outlier_check(core, schemes, grid, out)
    x = _evaluated_input(core, schemes, grid, dtype, out, dtype == FLOAT32 and not checked)

    products = _by_tile(points, tiles, outputs, core.dtype)
    shape = (points, 1, 1, tiles, outputs)
    address = products.expand(1, 2).layout.address(coordinates(shape))
    store = Store(products.buffer, address, accumulator(core.dtype))
    matrices = Contract(x.expand(1, 2), w.expand(2, 3), Sliding((1, tiles)), core.dtype)
    name = "winograd " + "x".join(str(scheme.outputs) for scheme in schemes)
    out.add(name, Kernel(shape, (store,), matrices, kernel.nodes))
    return _combined(kernel, products, schemes, grid)


def _evaluated_filter(core: Contract, schemes: Schemes, dtype: DType, out: Rewriter) -> View:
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


def _evaluated_input(
    core: Contract,
    schemes: Schemes,
    grid: tuple[int, int, int],
    dtype: DType,
    out: Rewriter,
    flags_large: bool,
) -> View:
    shape = (*grid, core.x.shape[3])
    batch, *cell, channel = coordinates(shape)
    top, left = (cell[a] * schemes[a].outputs - core.sliding.padding[a] for a in (0, 1))
    source = core.x
    if source.dtype != dtype or core.x_zero:
        source = out.recoded(source, Recode(dtype, -core.x_zero))
    pixels = [
        element_or(source, (batch, top + row, left + column, channel), 0)
        for row, column in np.ndindex(schemes[0].points, schemes[1].points)
    ]
    values = _along_both(Scheme.evaluate_input, schemes, pixels, schemes[1].points)
    x, tile = _by_tile(len(values), math.prod(grid), shape[3], dtype), ravel((batch, *cell), grid)
    stores = [
        Store(x.buffer, x.layout.address((as_index(point), tile, channel)), value)
        for point, value in enumerate(values)
    ]
    if flags_large:
        stores.append(flag_large_input(core, schemes, grid, pixels))
    out.add("evaluate", Kernel(shape, tuple(stores)))
    return x


def _combined(
    kernel: Kernel, products: View, schemes: Schemes, grid: tuple[int, int, int]
) -> Kernel:
    shape = (*grid, kernel.shape[3])
    batch, *cell, output = coordinates(shape)
    tile = ravel((batch, *cell), grid)
    values = [products[point, tile, output] for point in range(products.shape[0])]
    totals = _along_both(Scheme.combine, schemes, values, schemes[1].points)
    doublings = sum(scheme.taps > 1 for scheme in schemes)
    stores = []
    for place, total in zip(np.ndindex(*(s.outputs for s in schemes)), totals, strict=True):
        y, x = (cell[a] * schemes[a].outputs + place[a] for a in (0, 1))
        result = total if total.dtype.kind == "f" else total >> doublings
        stores += stores_at(kernel, (batch, y, x, output), result)
    if products.dtype.kind == "f":
        # Each product reaches some corner of the tile, so checking the corners is enough.
        width = schemes[1].outputs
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
    schemes: Schemes,
    values: Sequence[Expr],
    width: int,
) -> list[Expr]:
    """Transform the columns of a row-major grid, and then its rows."""

    def along(axis: int, line: Sequence[Expr]) -> Sequence[Expr]:
        return line if schemes[axis].taps == 1 else transform(schemes[axis], line)

    columns = [along(0, values[column::width]) for column in range(width)]
    return [value for row in zip(*columns, strict=True) for value in along(1, row)]
