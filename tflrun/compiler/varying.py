"""Decides which extents become free sizes: those that have been seen to vary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tflrun.ir.graph import Tensor
from tflrun.ir.sizes import FreeSizes
from tflrun.ir.types import Array, Shape

_MOST_VALUES = 16  # in a tensor that decides a shape


class Varying:
    """Remembers, for one subgraph, which axes and which shape-deciding integers have varied."""

    def __init__(self) -> None:
        self.axes: dict[int, set[int]] = defaultdict(set)  # by tensor id
        self.elements: dict[int, set[int]] = defaultdict(set)

    def note_shape(self, tensor: int, shape: Shape, earlier: Sequence[object]) -> None:
        if len(shape) == len(earlier):
            self.axes[tensor].update(_differing(shape, earlier))

    def note_value(self, tensor: int, value: Array, earlier: Sequence[object]) -> None:
        if value.dtype.kind == "i" and value.size == len(earlier) <= _MOST_VALUES:
            self.elements[tensor].update(_differing(value.ravel().tolist(), earlier))

    def shape(self, tensor: Tensor, shape: Shape, sizes: FreeSizes) -> Shape:
        """Return the shape, with a free size for each axis that varies."""
        free = self.axes[tensor.id]
        return tuple(sizes.parameter(n) if a in free and n > 1 else n for a, n in enumerate(shape))

    def value(self, tensor: Tensor, value: Array, sizes: FreeSizes) -> Array:
        """Return the value as it is, or as objects with a free size for each that varies."""
        free = [at for at in self.elements[tensor.id] if at < value.size and value.flat[at] > 1]
        if not free:
            return value
        numbers = np.ravel(value).astype(object)
        for at in free:
            numbers[at] = sizes.parameter(numbers[at])
        return numbers.reshape(value.shape)


def _differing(now: Iterable[int], earlier: Iterable[object]) -> list[int]:
    return [at for at, (a, b) in enumerate(zip(now, earlier, strict=True)) if a != b]
