"""Views, which are buffers seen through a layout, and the loads that read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike

from tflrun.classes import dataclass
from tflrun.errors import OperandError
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import FALSE, TRUE, Expr, Term, constant, rewrite
from tflrun.ir.functions import where
from tflrun.ir.index import Index, as_index, clamped
from tflrun.ir.layout import Layout
from tflrun.ir.types import Array, DType, Shape
from tflrun.limits import check_bytes


class Load(Expr):
    """The element of the buffer `payload` at `address`. Where `mask` is false it is 0, unread."""

    __slots__ = ()

    @property
    def address(self) -> Index:
        assert isinstance(self.args[0], Index)
        return self.args[0]

    @property
    def mask(self) -> Expr:
        return self.args[1]

    def _complete(self) -> None:
        if self.payload not in self.buffers:
            self.buffers += (self.payload,)

    def with_args(self, args: Sequence[Any]) -> Expr:
        return load(self.payload, *args)


def load(buffer: Buffer, address: Index, mask: Expr = TRUE) -> Expr:
    if mask is FALSE:
        return constant(0, buffer.dtype)
    if buffer.data is not None and buffer.size == 1 and mask is TRUE:
        return constant(buffer.data[0], buffer.dtype)
    return Load.make("load", (address, mask), buffer.dtype, buffer)


def masked(roots: Sequence[Expr], mask: Expr) -> list[Expr]:
    """Add `mask` to every load that could be out of bounds where it is false."""
    if mask is TRUE:
        return list(roots)

    def restrict(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        if expr.mask is TRUE and expr.address.within(expr.payload.size) is TRUE:
            return expr
        return load(expr.payload, expr.address, expr.mask & mask)

    return rewrite(roots, restrict, lambda expr: bool(expr.buffers))


def replace_loads(
    roots: Sequence[Expr], buffers: Iterable[Buffer], value: Callable[[Load], Expr]
) -> list[Expr]:
    """Replace each load from one of `buffers` with `value(load)`."""
    wanted = set(buffers)

    def change(expr: Expr) -> Expr:
        return value(expr) if isinstance(expr, Load) and expr.payload in wanted else expr

    return rewrite(roots, change, lambda expr: not wanted.isdisjoint(expr.buffers))


@dataclass(frozen=True, slots=True)
class View:
    """A tensor in a buffer. Transposing, slicing and broadcasting change only its layout."""

    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(shape: Sequence[int], dtype: DType) -> View:
        """Return a dense view of a new buffer."""
        layout = Layout.dense(shape)
        check_bytes(layout.size * dtype.itemsize)
        if not layout.size:
            return View.of(np.empty(layout.shape, dtype))
        return View(Buffer(layout.size, dtype), layout)

    @staticmethod
    def of(value: ArrayLike, dtype: DTypeLike | None = None) -> View:
        """Return a view of a constant."""
        array = np.asarray(value, dtype)
        check_bytes(array.nbytes)  # a broadcast array takes its full size once it is flattened
        return View(Buffer(array.size, array.dtype, np.ravel(array)), Layout.dense(array.shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def data(self) -> Array | None:
        """The values of a constant, not copied, or None.

        An empty view is always a constant. A view with free sizes never is, even of a constant.
        """
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if self.buffer.data is None or self.layout.has_free_sizes:
            return None
        return self.over(self.buffer.data)

    def over(self, storage: Array) -> Array:
        """Return this view of `storage`, a flat array with the contents of its buffer."""
        start = self.layout.offset
        if self.layout.is_dense or not self.size:
            return storage[start : start + self.size].reshape(self.shape)
        strides = [stride * storage.itemsize for stride in self.layout.strides]
        return as_strided(storage[start:], self.shape, strides, writeable=False)

    def transpose(self, order: Sequence[int]) -> View:
        return View(self.buffer, self.layout.transposed(order))

    def untranspose(self, order: Sequence[int]) -> View:
        """Undo `transpose(order)`."""
        return self.transpose([order.index(axis) for axis in range(self.ndim)])

    def slice(self, *cuts: slice) -> View:
        return View(self.buffer, self.layout.sliced(cuts))

    def broadcast(self, shape: Sequence[int]) -> View:
        return View(self.buffer, self.layout.broadcast(shape))

    def expand(self, *axes: int) -> View:
        """Insert axes of extent 1 at these positions of the result."""
        shape, strides = list(self.shape), list(self.layout.strides)
        for axis in sorted(axis % (self.ndim + len(axes)) for axis in axes):
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return View(self.buffer, Layout(tuple(shape), tuple(strides), self.layout.offset))

    def __getitem__(self, at: Index | int | Sequence[Index | int]) -> Expr:
        """Load one element. The position must be provably in bounds, which keeps kernels safe."""
        position = self._position(at)
        if self.contains(position) is not TRUE:
            raise OperandError(f"an operand of shape {list(self.shape)} is too small")
        return load(self.buffer, self.layout.address(position))

    def get(self, at: Sequence[Index | int], outside: Term) -> Expr:
        """Load one element, or give `outside` where the position is out of bounds."""
        position = self._position(at)
        inside = self.contains(position)
        return where(inside, load(self.buffer, self.layout.address(position), inside), outside)

    def contains(self, at: Sequence[Index]) -> Expr:
        """Return the condition that a position is in bounds."""
        inside = TRUE
        for index, extent in zip(at, self.shape, strict=True):
            if not index.stays_within(extent):
                inside &= index.within(extent) if extent else FALSE
        return inside

    def _position(self, at: Index | int | Sequence[Index | int]) -> list[Index]:
        position = [as_index(index) for index in (at if isinstance(at, Sequence) else [at])]
        if len(position) != self.ndim:
            raise OperandError(f"an operand has rank {self.ndim} where {len(position)} is needed")
        return position


def lookup(table: Array, key: Expr, first: int = 0) -> Expr:
    """Return table[key - first] as an expression, with the key clamped to the table."""
    return View.of(table)[clamped(key, first, first + table.size - 1) - first]


def shared_transposition(views: Iterable[View]) -> tuple[int, ...] | None:
    """Return the views' `Layout.transposition`, if all agree that are not constant or broadcast."""
    computed = [view.layout for view in views if view.buffer.data is None]
    orders = {layout.transposition for layout in computed if not layout.is_broadcast}
    return orders.pop() if len(orders) == 1 else None
