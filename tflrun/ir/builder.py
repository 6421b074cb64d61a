"""The builder, with which an operator's lowering emits kernels.

A lowering emits each step as a kernel of its own. Fusion removes the temporaries later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from tflrun.classes import dataclass
from tflrun.errors import InputError, OperandError
from tflrun.ir.evaluate import Formula, apply, evaluate, position_grid
from tflrun.ir.expr import Expr, constant, walk
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, as_index, coordinates, has_free_sizes, ravel, unravel
from tflrun.ir.kernel import Contract, Core, Jump, Kernel, Store, Window, accumulator
from tflrun.ir.layout import Layout, common_shape
from tflrun.ir.packed import PackedProduct
from tflrun.ir.reduction import reduce, reductions
from tflrun.ir.sizes import is_free
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT32, Array, DType, Shape
from tflrun.ir.view import View, load, shared_transposition
from tflrun.ir.zero_point import zero_point_correction
from tflrun.limits import NUMPY_ELEMENT, check_bytes, spend

Position = tuple[Index, ...]
Placed = tuple[View, Callable[[Position], Sequence[Index | int]]]
T = TypeVar("T")


class Refused(Exception):
    """This use of the operator has no lowering. The message is the reason that users see."""


@dataclass(frozen=True)
class Check:
    """A run-time assertion: the run fails with `message` unless the scalar `passed` is true."""

    passed: View
    message: str
    node: Node


class Border(NamedTuple):
    """Records that a feature map is `inner` padded with `fill`, so a reader can skip the PAD."""

    inner: View
    before: tuple[int, int]
    fill: float


@dataclass
class Builder:
    """Collects the kernels and checks of one operator. Work on constants is folded at once."""

    node: Node
    read_on_host: Callable[[View], Array]
    borders: dict[View, Border] = field(default_factory=dict)  # shared by a whole segment
    for_gpu: bool = False  # a GPU is the preferred backend, and would refuse a sequential kernel
    # The results of `once`: for the segment's earlier operators, and for this one.
    inherited: Mapping[Hashable, Any] = field(default_factory=dict)
    emitted: dict[Hashable, Any] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    jumps: list[Jump] = field(default_factory=list)
    counts: dict[View, View] = field(default_factory=dict)  # of the results that are `counted`

    def value(self, operand: View) -> Array:
        """Return the values of an operand that determines a shape.

        Unless the operand is constant, this adds a guard: the plan then holds only for these
        values. Never call it on ordinary data. Free sizes come in an array of objects.
        """
        spend(operand.size * 100 * NUMPY_ELEMENT)  # callers loop over the values in Python
        data = operand.data
        return self.read_on_host(operand) if data is None else data

    def integers(self, operand: View) -> list[int]:
        """Return `value(operand)` as a flat list of integers."""
        if operand.size and operand.dtype.kind not in "iu":
            raise OperandError(f"an operand is {operand.dtype} where integers are needed")
        return list(self.value(operand).ravel().tolist())

    def once(self, emit: Callable[..., T], *operands: Hashable) -> T:
        """Return `emit(self, *operands)`, or else what that gave for an earlier operator.

        Fusion would merge the equal kernels too, but more slowly. Do not call it inside a loop.
        """
        if (key := (emit, *operands)) in self.inherited:
            return cast(T, self.inherited[key])
        self.emitted[key] = result = emit(self, *operands)
        return result

    def map(self, shape: Sequence[int], dtype: DType, element: Callable[[Position], Expr]) -> View:
        """Emit a tensor given its element at each position. If it reads only constants, fold it."""
        result = View.new(shape, dtype)
        if result.size:
            at = coordinates(result.shape)
            value = element(at)
            if value.dtype != dtype:
                raise OperandError(f"the result is {value.dtype} where {dtype} is declared")
            known = all(buffer.data is not None for buffer in value.buffers)
            if known and not is_free(result.size) and not has_free_sizes([value]):
                _check_evaluation(value, result.size)
                (data,) = evaluate([value], position_grid(result.shape))
                return View.of(np.broadcast_to(data, (*result.shape, 1))[..., 0])
            self._emit(result.shape, Store(result.buffer, ravel(at, result.shape), value))
        return result

    def map_like(self, x: View, shape: Shape, element: Callable[[Position], Expr]) -> View:
        """Do as `map`, for a result that has the type of x and is transposed as x is."""
        if not (order := shared_transposition([x])):
            return self.map(shape, x.dtype, element)

        def stored(at: Position) -> Expr:
            return element(tuple(at[order.index(axis)] for axis in range(x.ndim)))

        return self.map([shape[axis] for axis in order], x.dtype, stored).untranspose(order)

    def vector(self, numbers: Sequence[int], dtype: DType) -> View:
        """Return some integers as a tensor. It is a constant unless one of them is a free size."""
        if not is_free(*numbers):
            return View.of(numbers, dtype)

        def element(at: Position) -> Expr:
            value = constant(numbers[-1], dtype)
            for position in reversed(range(len(numbers) - 1)):
                value = where(at[0] <= position, constant(numbers[position], dtype), value)
            return value

        return self.map((len(numbers),), dtype, element)

    def apply(self, formula: Formula, *operands: View | Array, dense: bool = False) -> View:
        """Emit an elementwise formula on operands that broadcast together.

        Unless it must be `dense`, the result of transposed operands is transposed alike, so that a
        later transpose can cancel it.
        """
        views = [view if isinstance(view, View) else View.of(view) for view in operands]
        shape = common_shape(*(view.shape for view in views))
        if not math.prod(shape):
            return View.of(apply(formula, *(np.empty(view.shape, view.dtype) for view in views)))
        constants = [data for view in views if (data := view.data) is not None]
        if len(constants) == len(views):
            return View.of(apply(formula, *constants))
        transposed = not dense and any(view.layout.transposition for view in views)
        if order := transposed and shared_transposition(view.broadcast(shape) for view in views):
            stored = self.apply(formula, *(v.broadcast(shape).transpose(order) for v in views))
            return stored.untranspose(order)
        value = formula(*[load(v.buffer, _broadcast_address(v.layout, shape)) for v in views])
        return self.map(shape, value.dtype, lambda _: value)

    def copy(self, x: View) -> View:
        """Copy a view into a dense buffer of its own."""
        data = x.data
        return self.map(x.shape, x.dtype, x.__getitem__) if data is None else View.of(data)

    def reshape(self, x: View, shape: Sequence[int]) -> View:
        """Reshape a view, copying it only if strides cannot express the new shape."""
        layout = x.layout.reshaped(shape)
        return self.reshape(self.copy(x), shape) if layout is None else View(x.buffer, layout)

    def assemble(self, shape: Sequence[int], dtype: DType, parts: Sequence[Placed]) -> View:
        """Emit a tensor from parts, each with a function that gives its elements' destinations.

        The parts must fill the tensor without overlapping. Elements that land outside it are
        dropped. Fusion can then make each part's producer write in place.
        """
        result = View.new(shape, dtype)
        for part, destination in parts:
            if part.dtype != dtype:
                raise OperandError(f"an operand is {part.dtype} where {dtype} is needed")
            if part.size and result.size:
                at = coordinates(part.shape)
                to = [as_index(index) for index in destination(at)]
                store = Store(
                    result.buffer, result.layout.address(to), part[at], result.contains(to)
                )
                self._emit(part.shape, store)
        return result

    def contract(
        self,
        x: View,
        w: View,
        sliding: Sliding,
        dtype: DType = FLOAT32,
        x_zero: int = 0,
        w_zero: int = 0,
    ) -> View:
        """Emit a convolution or a matrix product. See `Contract` for the shapes."""
        if (
            x.ndim < 4
            or w.shape[:-4] != x.shape[:-4]
            or w.shape[-3:] != (*sliding.size, x.shape[-1])
        ):
            raise OperandError(f"weights {list(w.shape)} do not fit an input {list(x.shape)}")
        if (border := self.borders.get(x)) and border.fill == x_zero:
            x, sliding = border.inner, _widened(sliding, border)
        shape = (*x.shape[:-3], *sliding.output, w.shape[-4])
        # Zero times infinity must still give NaN. A GPU skips no zeros, so it saves this look.
        sparse = self.node.sparse_input and not self.for_gpu and _is_finite(w.buffer.data)
        marks = self.node.noise_sensitive, sparse, self.node.dense_weights
        return self._accumulate(shape, Contract(x, w, sliding, dtype, x_zero, w_zero, *marks))

    def matmul(
        self, x: View, w: View, dtype: DType = FLOAT32, x_zero: int = 0, w_zero: int = 0
    ) -> View:
        """Emit [..., rows, depth] times [..., outputs, depth]. The leading axes broadcast."""
        groups = common_shape(x.shape[:-2], w.shape[:-2])
        rows, outputs = x.shape[-2], w.shape[-2]
        x = x.broadcast((*groups, *x.shape[-2:])).expand(-4, -3)
        w = w.broadcast((*groups, *w.shape[-2:])).expand(-3, -2)
        product = self.contract(x, w, Sliding((1, rows)), dtype, x_zero, w_zero)
        return self.reshape(product, (*groups, rows, outputs))

    def packed_product(self, core: PackedProduct) -> View:
        """Emit a product with packed weights, which gives [rows, outputs]."""
        return self._accumulate((core.x.shape[0], core.w.shape[0]), core)

    def zero_point_correction(self, w: View, x_zero: int, w_zero: int = 0) -> View:
        """Return `zero_point_correction` for each row of w, as a constant if w is one."""
        if w.data is not None:
            return zero_point_correction(w, 1, x_zero, w_zero)
        return zero_point_correction(
            w, 1, x_zero, w_zero, lambda shape, element: self.map(shape, INT32, element)
        )

    def window(self, core: Window) -> View:
        """Emit a depthwise convolution or a pooling. See `Window` for the shapes."""
        x, sliding = core.x, core.sliding
        if x.ndim != 4 or (core.w and core.w.shape != (*sliding.size, x.shape[3])):
            raise OperandError(f"the filter does not fit an input of shape {list(x.shape)}")
        border = self.borders.get(x)
        if border and (border.fill == core.fill or not sliding.may_overhang(x.shape[1:3])):
            sliding = _widened(sliding, border)
            core = replace(core, x=border.inner, sliding=sliding, fill=border.fill)
        return self._accumulate((x.shape[0], *sliding.output, x.shape[3]), core)

    def counted(self, rows: View, count: View) -> View:
        """Mark a result of which only the first `count` rows exist, and return it.

        The run cuts off the others, and so the operators that read it go in a later segment.
        """
        self.counts[rows] = count
        return rows

    def require(self, holds: View, message: str) -> None:
        """Make the run fail with an `InputError` unless every element is true."""
        if holds.size:
            every = reduce("min", holds.size, lambda r: holds[unravel(r, holds.shape)])
            passed = self.map((), holds.dtype, lambda _: every)
            if passed.data is None:
                self.checks.append(Check(passed, message, self.node))
            elif not passed.data:
                raise InputError(message)

    def _accumulate(self, shape: Shape, core: Contract | Window | PackedProduct) -> View:
        result = View.new(shape, core.dtype)
        if result.size:
            if not core.x.size or not core.depth:
                raise Refused("an operand is empty")
            address = Layout.dense(shape).address(coordinates(result.shape))
            self._emit(result.shape, Store(result.buffer, address, accumulator(core.dtype)), core)
        return result

    def _emit(self, shape: Shape, store: Store, core: Core | None = None) -> None:
        self.kernels.append(Kernel(shape, (store,), core, (self.node,)))


@lru_cache(maxsize=4096)
def _broadcast_address(layout: Layout, shape: Shape) -> Index:
    return layout.broadcast(shape).address(coordinates(shape))


def _check_evaluation(value: Expr, positions: int) -> None:
    """Check the limits before folding: NumPy makes a pass over all terms for each operation."""
    terms = positions * max((part.extent for part in reductions([value])), default=1)
    check_bytes(terms * value.dtype.itemsize)
    spend(terms * len(list(walk([value]))) * NUMPY_ELEMENT)


def _is_finite(data: Array | None) -> bool:
    """A sum takes half as long as `np.isfinite`, and is finite only if all its terms are."""
    return data is not None and math.isfinite(np.einsum("i->", data))


def _widened(sliding: Sliding, border: Border) -> Sliding:
    """Return the sliding that reads the border as padding."""
    top, left = sliding.padding
    return replace(sliding, padding=(top + border.before[0], left + border.before[1]))
