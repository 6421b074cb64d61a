"""Run-time checks for an input that dwarfs the rest of its Winograd tile.

One pixel of -1e30 would bury in rounding error the results whose windows do not hold it. A pixel's
magnitude is its largest over all channels, since after a ReLU any one channel is often zero. A tile
has an outlier if some pixel is `_MOST_RATIO` times both 1 and every pixel of one of its windows.

That test takes another pass over the input. So the FAST variant only looks for a value that is
large enough to be an outlier, and leaves the test to the CHECKED variant.
"""

from collections.abc import Sequence
from functools import reduce as fold
from itertools import product

import numpy as np

from tflrun.backends.cpu.executable import NEEDS_CHECKS, NEEDS_DIRECT
from tflrun.backends.cpu.llvm.native import fma
from tflrun.backends.cpu.transforms.operands import element_or
from tflrun.backends.cpu.transforms.retry_flags import set_flag
from tflrun.backends.cpu.transforms.rewriter import Rewriter
from tflrun.backends.cpu.transforms.winograd_tiles import Tiling
from tflrun.ir.expr import Expr
from tflrun.ir.functions import maximum
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Contract, Kernel, Store
from tflrun.ir.reduction import reduce

_MOST_RATIO = 1024.0  # costs 10 of float32's 24 bits


def flag_large_input(core: Contract, tiling: Tiling, pixels: Sequence[Expr]) -> Store:
    """Set NEEDS_CHECKS if a tile's `pixels`, in row-major order, may hold an outlier."""

    def share(axis: int) -> range:
        """Return the pixels that a tile checks. Tiles overlap, so a part of each may suffice."""
        scheme, dilation = tiling.schemes[axis], tiling.sliding.dilation[axis]
        padding, misaligned = divmod(core.sliding.padding[axis], dilation)
        covered = tiling.grid[1 + 2 * axis] * scheme.outputs * dilation >= core.x.shape[1 + axis]
        if covered and not misaligned and 0 <= padding < scheme.taps:
            return range(padding, padding + scheme.outputs)
        return range(scheme.points)

    width = tiling.inputs[1]
    return flag_large_values([[pixels[y * width + x] for x in share(1)] for y in share(0)])


def flag_large_values(lines: Sequence[Sequence[Expr]]) -> Store:
    """Set NEEDS_CHECKS if any of these values may be large enough to be an outlier.

    A sum of squares takes one instruction for each value, and is at least the largest square.
    """

    def squares(line: Sequence[Expr]) -> Expr:
        first, *others = line
        return fold(lambda total, x: fma(x, x, total), others, first * first)

    return set_flag(NEEDS_CHECKS, fold(Expr.__add__, map(squares, lines)) >= _MOST_RATIO**2)


def add_outlier_check(core: Contract, tiling: Tiling, out: Rewriter) -> None:
    """Add the kernels that set NEEDS_DIRECT if any tile has an outlier."""
    x, sliding, tile = core.x, core.sliding, coordinates(tiling.grid)
    magnitudes = out.map(
        "magnitudes",
        x.shape[:3],
        lambda at: reduce("max", x.shape[3], lambda channel: abs(x[(*at, channel)])),
    )

    def largest(rows: range, columns: range) -> Expr:
        places = (tiling.source(tile, place) for place in product(rows, columns))
        return fold(maximum, (element_or(magnitudes, at, 0) for at in places))

    limit = largest(*map(range, tiling.inputs)) * (1 / _MOST_RATIO)
    dwarfed = []
    for row, column in np.ndindex(tiling.outputs):
        window = largest(range(row, row + sliding.size[0]), range(column, column + sliding.size[1]))
        _, down, across = tiling.result(tile, (row, column))
        inside = down.within(sliding.output[0]) & across.within(sliding.output[1])
        dwarfed.append(inside & (window < limit))
    found = (limit > 1) & fold(Expr.__or__, dwarfed)
    out.add("outliers", Kernel(tiling.grid, (set_flag(NEEDS_DIRECT, found),)))
