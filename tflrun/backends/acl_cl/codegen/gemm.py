"""Views a contraction as a batch of matrix products, for `contract.cl` and `matrix.cl`."""

import math

from tflrun.backends.acl_cl.codegen.expressions import register_type
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for, stores_at
from tflrun.classes import dataclass
from tflrun.ir.index import Index, coordinate, unravel
from tflrun.ir.kernel import Contract, Kernel
from tflrun.ir.types import DType


@dataclass(frozen=True)
class Gemm:
    """Rows are output pixels, columns are output channels; the depth is taps, then channels.

    The sizes and the epilogue also serve a `PackedProduct`.
    """

    kernel: Kernel
    most_lanes: int = 4

    @property
    def core(self) -> Contract:
        assert isinstance(self.kernel.core, Contract)
        return self.kernel.core

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        assert self.kernel.core
        return self.kernel.core.dtype

    @property
    def depth(self) -> int:
        assert self.kernel.core
        return self.kernel.core.depth

    @property
    def products(self) -> int:
        return math.prod(self.kernel.shape[:-4])

    @property
    def rows(self) -> int:
        return math.prod(self.kernel.shape[-4:-1])

    @property
    def columns(self) -> int:
        return self.kernel.shape[-1]

    @property
    def lanes(self) -> int:
        return lanes_for(self.columns, self.most_lanes)

    @property
    def column(self) -> Index:
        """The output channel, in terms of the coordinates `vector` and `lane`."""
        return coordinate("vector", self.columns // self.lanes) * self.lanes + lane(self.lanes)

    def x_position(self, depth: Index) -> tuple[Index, ...]:
        """Return the position in x of a step of the depth, in terms of `product` and `row`."""
        sliding = self.core.sliding
        image, y, x = self._pixel()
        tap_y, tap_x, channel = unravel(depth, self.core.w.shape[-3:])
        return (
            *self.product(),
            image,
            sliding.source(0, y, tap_y),
            sliding.source(1, x, tap_x),
            channel,
        )

    def w_position(self, column: Index, depth: Index) -> tuple[Index, ...]:
        return (*self.product(), column, *unravel(depth, self.core.w.shape[-3:]))

    def product(self) -> tuple[Index, ...]:
        return unravel(coordinate("product", self.products), self.kernel.shape[:-4])

    def finish(self, pointers: Pointers, in_two: bool = False) -> str:
        """Emit the epilogue. With `in_two`, its loads are a function of their own."""
        stores = stores_at(self.kernel, (*self.product(), *self._pixel(), self.column))
        place, sums = "int product, int row, int vector", f"const {register_type(self.dtype)}* acc"
        function = Function(pointers, self.lanes)
        if in_two:
            return function.finishing_in_two(place, sums, stores)
        return function.finishing(f"{place}, {sums}", stores)

    def _pixel(self) -> tuple[Index, ...]:
        return unravel(coordinate("row", self.rows), self.kernel.shape[-4:-1])
