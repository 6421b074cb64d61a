"""Cuts a convolution's results into Winograd's tiles.

With a dilation of d, results that lie d apart share their inputs. So a tile takes every d-th pixel,
and d interleaved tiles make up a *block*.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tflrun.backends.cpu.transforms.winograd_schemes import Scheme
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index
from tflrun.ir.sliding import Pair, Sliding
from tflrun.ir.types import Shape, ceil_div


class Tiling(NamedTuple):
    batch: int
    sliding: Sliding
    schemes: tuple[Scheme, Scheme]  # for height and width

    @property
    def grid(self) -> Shape:
        """The tiles: the batch, and then for each axis its blocks and the tiles in a block."""
        axes = zip(self.sliding.output, self.schemes, self.sliding.dilation, strict=True)
        counts = ((ceil_div(extent, scheme.outputs * d), d) for extent, scheme, d in axes)
        return (self.batch, *(count for both in counts for count in both))

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    @property
    def inputs(self) -> Pair:
        """The height and width of what a tile reads."""
        return self.schemes[0].points, self.schemes[1].points

    @property
    def outputs(self) -> Pair:
        return self.schemes[0].outputs, self.schemes[1].outputs

    def unscaled(self, total: Expr) -> Expr:
        """Undo the doubling of integer weights along each axis that has several taps."""
        doublings = sum(scheme.taps > 1 for scheme in self.schemes)
        return total if total.dtype.kind == "f" else total >> doublings

    def result(
        self, tile: Sequence[Index], place: Sequence[Index | int]
    ) -> tuple[Index, Index, Index]:
        """Return the batch, row and column of the result at a place in a tile of the grid."""
        y, x = (
            (tile[1 + 2 * axis] * self.outputs[axis] + place[axis]) * dilation + tile[2 + 2 * axis]
            for axis, dilation in enumerate(self.sliding.dilation)
        )
        return tile[0], y, x

    def source(
        self, tile: Sequence[Index], place: Sequence[Index | int]
    ) -> tuple[Index, Index, Index]:
        """Do as `result`, for an input. It may lie in the padding."""
        batch, y, x = self.result(tile, place)
        return batch, y - self.sliding.padding[0], x - self.sliding.padding[1]
