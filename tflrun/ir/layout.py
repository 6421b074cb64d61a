"""Strided layouts, which map a tensor's positions to addresses in its buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from tflrun.classes import dataclass
from tflrun.errors import OperandError
from tflrun.ir.index import Index, as_index, coordinates, dense_strides, weighted_sum
from tflrun.ir.sizes import Size, equals, hint, integer, slice_of
from tflrun.ir.types import Shape


@dataclass(frozen=True, slots=True)
class Layout:
    """Element (i, j, ...) is at offset + i * strides[0] + j * strides[1] + ..., in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int]) -> Layout:
        return _dense(tuple(shape))

    @staticmethod
    def of(address: Index, shape: Shape) -> Layout | None:
        """Return the layout behind an address in a kernel's coordinates, or None if not strided."""
        terms = address.terms
        strides = tuple([terms.pop(index, 0) for index in coordinates(shape)])
        return None if terms else Layout(shape, strides, address.offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_free_sizes(self) -> bool:
        return Size in map(type, (self.offset, *self.shape, *self.strides))

    @property
    def is_dense(self) -> bool:
        """Whether the elements are contiguous and in row-major order, at any offset."""
        wanted = dense_strides(self.shape)
        return all(
            equals(n, 1) or equals(a, b)
            for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    @property
    def storage_order(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    @property
    def is_broadcast(self) -> bool:
        axes = zip(self.shape, self.strides, strict=True)
        return any(equals(stride, 0) and not equals(extent, 1) for extent, stride in axes)

    @property
    def transposition(self) -> tuple[int, ...] | None:
        """The order in which the axes are stored, if the contiguous one is not the last.

        It only guides a choice, so it takes a free size for its hint and adds no guard.
        """
        long = [axis for axis, extent in enumerate(self.shape) if hint(extent) > 1]
        strides = [hint(self.strides[axis]) for axis in long]
        if 1 not in strides[:-1] or min(strides) < 1 or strides[-1] == 1:
            return None
        stored = [axis for _, axis in sorted(zip(strides, long, strict=True), reverse=True)]
        return (*(axis for axis in range(len(self.shape)) if axis not in long), *stored)

    @property
    def is_permutation(self) -> bool:
        """Whether it uses each of the first `size` addresses exactly once."""
        return self.offset == 0 and self.transposed(self.storage_order).is_dense

    def address(self, at: Sequence[Index]) -> Index:
        return weighted_sum(zip(at, self.strides, strict=True), self.offset)

    def position(self, address: Index) -> tuple[Index, ...]:
        """Return the position stored at an address. The layout must be a permutation."""
        axes = zip(self.shape, self.strides, strict=True)
        return tuple([address // stride % n if n > 1 else as_index(0) for n, stride in axes])

    def transposed(self, order: Sequence[int]) -> Layout:
        rank = len(self.shape)
        if sorted(axis + rank if axis < 0 else axis for axis in order) != list(range(rank)):
            raise OperandError(f"{list(order)} is not an order of {rank} axes")
        shape, strides = [self.shape[a] for a in order], [self.strides[a] for a in order]
        return Layout(tuple(shape), tuple(strides), self.offset)

    def sliced(self, cuts: Sequence[slice]) -> Layout:
        """Slice the leading axes as Python does."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, cut in enumerate(cuts):
            start, shape[axis], step = slice_of(cut, shape[axis])
            offset += start * strides[axis] if shape[axis] else 0
            strides[axis] *= step
        return Layout(tuple(shape), tuple(strides), offset)

    def broadcast(self, shape: Sequence[int]) -> Layout:
        target = Layout.dense(shape).shape
        added = len(target) - len(self.shape)
        if added < 0 or any(
            n not in (m, 1) for n, m in zip(self.shape, target[added:], strict=True)
        ):
            raise OperandError(f"cannot broadcast {list(self.shape)} to {list(target)}")
        axes = zip(self.shape, target[added:], self.strides, strict=True)
        kept = [0 if equals(n, 1) or (n is not m and n == 1) else stride for n, m, stride in axes]
        return Layout(target, (0,) * added + tuple(kept), self.offset)

    def reshaped(self, shape: Sequence[int]) -> Layout | None:
        """Return the layout for another shape in row-major order, or None if that needs a copy."""
        target = Layout.dense(shape)
        if target.size != self.size:
            raise OperandError(f"cannot reshape {list(self.shape)} to {list(target.shape)}")
        if self.is_dense or not self.size:
            return Layout(target.shape, target.strides, self.offset)
        flat = target.address(coordinates(target.shape))
        return Layout.of(self.address(Layout.dense(self.shape).position(flat)), target.shape)


@lru_cache(maxsize=4096)
def _dense(shape: Shape) -> Layout:
    extents = tuple([integer(extent) for extent in shape])
    if any(extent < 0 for extent in extents):
        raise OperandError(f"the shape {list(extents)} has a negative extent")
    return Layout(extents, dense_strides(extents))


@lru_cache(maxsize=4096)
def common_shape(*shapes: Shape) -> Shape:
    """Return the shape to which all of these broadcast."""
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(common) - len(shape)):
            if equals(extent, 1) or equals(extent, common[axis]):
                continue
            if common[axis] == 1:
                common[axis] = extent
            elif extent not in (1, common[axis]):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise OperandError(f"the shapes {listed} do not broadcast together")
    return tuple(common)
