"""Winograd's transforms as compact code: a kernel for a tile's columns, and one for its rows.

Each loops over the lines of a tile, where `winograd.py` unrolls them all. The operations are the
same, but their values go through memory between the two kernels.
"""

from tflrun.backends.cpu.transforms.operands import element_or, stores_at
from tflrun.backends.cpu.transforms.retry_flags import retry_unless_finite
from tflrun.backends.cpu.transforms.rewriter import Rewriter
from tflrun.backends.cpu.transforms.winograd_outliers import flag_large_values
from tflrun.backends.cpu.transforms.winograd_tiles import Tiling
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, as_index, coordinates, ravel
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.types import Shape
from tflrun.ir.view import View


def evaluate_by_axes(
    source: View, tiling: Tiling, x: View, out: Rewriter, flags_large: bool
) -> None:
    """Add the kernels that transform `source` into x, which is [point, tile, channel]."""
    (height, width), (down, across), channels = tiling.inputs, tiling.schemes, x.shape[2]
    halfway = View.new((tiling.tiles, height, width, channels), x.dtype)

    shape = (*tiling.grid, width, channels)
    *cell, column, channel = coordinates(shape)
    places = (tiling.source(cell, (row, column)) for row in range(height))
    pixels = [element_or(source, (*place, channel), 0) for place in places]
    tile, values = ravel(cell, tiling.grid), enumerate(down.evaluate_input(pixels))
    stores = [_store(halfway, value, tile, row, column, channel) for row, value in values]
    if flags_large:
        stores.append(flag_large_values([pixels]))
    out.add("evaluate", Kernel(shape, tuple(stores)))

    shape = (tiling.tiles, height, channels)
    tile, row, channel = coordinates(shape)
    values = enumerate(
        across.evaluate_input([halfway[tile, row, n, channel] for n in range(width)])
    )
    stores = [_store(x, value, row * width + n, tile, channel) for n, value in values]
    out.add("evaluate", Kernel(shape, tuple(stores)))


def combine_by_axes(kernel: Kernel, products: View, tiling: Tiling, out: Rewriter) -> Kernel:
    """Add the kernel that combines the columns of `products`, and return that for the rows."""
    (height, width), (down, across), outputs = tiling.inputs, tiling.schemes, kernel.shape[3]
    halfway = View.new((tiling.tiles, down.outputs, width, outputs), products.dtype)

    shape: Shape = (tiling.tiles, width, outputs)
    tile, column, output = coordinates(shape)
    totals = down.combine([products[column + n * width, tile, output] for n in range(height)])
    stores = [_store(halfway, total, tile, n, column, output) for n, total in enumerate(totals)]
    out.add("combine", Kernel(shape, tuple(stores)))

    shape = (*tiling.grid, down.outputs, outputs)
    *cell, row, output = coordinates(shape)
    tile, stores = ravel(cell, tiling.grid), []
    totals = across.combine([halfway[tile, row, n, output] for n in range(width)])
    for n, total in enumerate(totals):
        at = (*tiling.result(cell, (row, n)), output)
        stores += stores_at(kernel, at, tiling.unscaled(total))
    if products.dtype.kind == "f":  # each product reaches an end of some row
        stores.append(retry_unless_finite(totals[0] + totals[-1]))
    return Kernel(shape, tuple(stores), nodes=kernel.nodes, label="combine")


def _store(result: View, value: Expr, *at: Index | int) -> Store:
    return Store(result.buffer, result.layout.address([as_index(index) for index in at]), value)
