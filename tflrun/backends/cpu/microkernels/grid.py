"""Numbers a contraction's tiles, and finds the operands of each.

A column is one panel, and a row is a tile of pixels or a line of such tiles. If each group has its
own range of memory, as attention's heads do, the groups count as more rows, so that a cascade can
take them one by one. If their elements are interleaved, they count as more columns.
"""

import math
from typing import NamedTuple

from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.routine import Axis, Bindings, Frame, Routine, tile_count
from tflrun.backends.cpu.llvm.writer import Offset, Value
from tflrun.backends.cpu.microkernels.epilogue import Epilogue
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.ir.index import Index, as_index, coordinates
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import equals, fitted, hint
from tflrun.ir.types import ceil_div


class Place(NamedTuple):
    """Where one tile finds its operands and puts its results."""

    x: Value  # where its first window starts
    w: Value  # its panel
    vectors: list[Bindings]  # the kernel's position, for each vector of its first pixel


class Grid:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        core = kernel.core
        assert isinstance(core, Product)
        self._kernel, self._target, self.core = kernel, target, core
        self.lanes, self.outputs = core.dot.lanes(target), kernel.shape[-1]
        tiles = [core.tile.height, core.tile.width, fitted(self.lanes, kernel.shape[-1])]
        extents = zip(kernel.shape, [1] * (len(kernel.shape) - 3) + tiles, strict=True)
        axes = [Axis(number, *both) for number, both in enumerate(extents)]
        *self._groups, self._batch, height, width, self._channels = axes
        self._rows = [self._batch, width if equals(height.extent, 1) else height]
        self._line = [] if equals(height.extent, 1) else [width]
        self._panels, self._rows_to_a_group = core.w.shape[-7], tile_count(self._rows)
        self._column_groups = self._groups
        if _groups_lie_apart(kernel, core):
            self._rows, self._column_groups = [*self._groups, *self._rows], []
        self.rows, self.line = tile_count(self._rows), tile_count(self._line)
        self.columns = tile_count(self._column_groups) * self._panels
        self.tiles_to_a_panel = self._rows_to_a_group * self.line
        self.epilogue = Epilogue(kernel, axes[-3:], core.dtype)
        *leading, y, x = (axis.start for axis in axes[:-1])
        down, across = core.sliding.stride
        self._corner = core.x.layout.address([*leading, y * down, x * across, as_index(0)])

    @property
    def streaming_tiles(self) -> int:
        """The tiles in a row of a column, or 0 if the layer is too small to need streams."""
        kernel, target = self._kernel, self._target
        largest = max(hint(buffer.nbytes) for buffer in (self.core.x.buffer, *kernel.writes))
        exceeds = largest > target.cache_bytes * 3 // 4 and not target.compact
        return self.line if exceeds and not kernel.has_free_sizes else 0

    def place(self, code: Frame, column: Offset, row: Offset, across: Offset) -> Place:
        core, panels, count = self.core, self._panels, self.core.tile.vectors
        bound = code.unravel(code.divided(column, panels), self._column_groups)
        bound |= code.unravel(row, self._rows) | code.unravel(across, self._line)
        panel = column if equals(self.columns, panels) else code.divided(column, panels, "urem")
        strides = core.w.layout.strides
        parts = [(bound.get(axis.name, Offset()), strides[axis.number]) for axis in self._groups]
        w = code.pointer(core.w.buffer, code.weighted_sum([*parts, (panel, strides[-7])]))
        overruns = not equals(panels * count, self._channels.tiles)
        vectors = [
            bound | self._channels.bind(code, code.weighted_sum([(panel, count)], number), overruns)
            for number in range(count)
        ]
        return Place(Emitter(code, 1, bound).pointer(core.x.buffer, self._corner), w, vectors)

    def routine(self, code: Frame, label: str) -> Routine:
        kernel, tile = self._kernel, self.core.tile
        cycles = hint(tile_count([*self._groups, self._batch])) * tile.cycles
        cycles += hint(kernel.size) / self.lanes * self.epilogue.work / 2
        label = f"{label} {tile.height * tile.width}x{tile.vectors * self.lanes}"
        weight_bytes = hint(self.core.w.buffer.nbytes * self._rows_to_a_group) // hint(self.rows)
        return code.finish(
            kernel, label, self._rows, self.columns, cycles, weight_bytes, self._band()
        )

    def _band(self) -> int:
        """Return how many rows stay in the cache while they meet one panel after another."""
        if hint(self._panels) == 1:
            return hint(self.rows)
        kernel, core, cache_bytes = self._kernel, self.core, self._target.cache_bytes
        groups = hint(math.prod(kernel.shape[:-4]))
        read = hint(core.x.size) * core.x.dtype.itemsize
        written = hint(kernel.size) * sum(buffer.dtype.itemsize for buffer in kernel.writes)
        if hint(core.w.buffer.nbytes) // groups <= cache_bytes // 4:
            # Short bands keep x in L1. But the first one waits for all the weights, and a sparse
            # tile loads them into L1 again for each.
            fraction = 1 if read + written <= cache_bytes else 4 if core.tile.chunk else 16
            bands = ceil_div((read + written) // groups, cache_bytes // fraction)
        elif read // groups > cache_bytes // 2:
            bands = ceil_div(read // groups, cache_bytes // 4)
        else:
            bands = 1
        return ceil_div(hint(self._rows_to_a_group), bands)


def _groups_lie_apart(kernel: Kernel, core: Product) -> bool:
    """Whether the groups are the outermost axes in memory, of x or of the result."""
    at = coordinates(kernel.shape)
    groups = [index for index in at[:-4] if index.variables]
    pixels = [index for index in at[-4:-1] if index.variables]

    def apart(address: Index) -> bool:
        steps = [abs(hint(address.stride(index) or 0)) for index in (*groups, *pixels)]
        return min(steps[: len(groups)]) > max(steps[len(groups) :])

    addresses = core.x.layout.address(at), kernel.stores[0].address
    return bool(groups and pixels) and any(map(apart, addresses))
