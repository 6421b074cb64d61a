"""The overlap of boxes. A box is (top, left, bottom, right)."""

from collections.abc import Callable, Sequence

import numpy as np

from tflrun.ir.expr import FALSE, Expr
from tflrun.ir.functions import maximum, minimum, where
from tflrun.ir.index import Index
from tflrun.ir.reduction import reduce
from tflrun.ir.sequential_builder import SequentialBuilder, index
from tflrun.ir.types import FLOAT32, Array, ceil_div
from tflrun.limits import NUMPY_ELEMENT, PYTHON_STEP, spend

Box = Sequence[Expr]

_BLOCK = 16  # boxes that are compared with a candidate at once


def overlap_matrix(first: Array, second: Array) -> Array:
    """Return the intersection over union of each of the first boxes with each of the second."""

    def area(low: Array, high: Array) -> Array:
        height, width = np.maximum(high - low, 0)
        return np.asarray(height * width)

    spend(PYTHON_STEP + len(first) * len(second) * NUMPY_ELEMENT)
    a, b = first.T.copy()[:, :, None], second.T.copy()[:, None, :]  # far quicker than strided
    shared = area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
    return np.where(shared > 0, shared / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared), 0)


def overlap(first: Box, second: Box) -> Expr:
    """Return the intersection over union of two boxes."""

    def area(top: Expr, left: Expr, bottom: Expr, right: Expr) -> Expr:
        return maximum(bottom - top, 0) * maximum(right - left, 0)

    shared = area(*map(maximum, first[:2], second[:2]), *map(minimum, first[2:], second[2:]))
    return where(shared > 0, shared / (area(*first) + area(*second) - shared), 0)


class ChosenBoxes:
    """The boxes that a sequential kernel has chosen, at most `capacity`, and their `count`."""

    def __init__(self, code: SequentialBuilder, capacity: int) -> None:
        self._code, self._capacity = code, capacity
        self._blocks = ceil_div(capacity, _BLOCK)
        self.padded_capacity = self._blocks * _BLOCK
        self.edges = code.filled((4, self.padded_capacity), FLOAT32)
        self.count = code.let(0)

    def __getitem__(self, rank: Index) -> Box:
        return [self.edges[edge, rank] for edge in range(4)]

    @property
    def next_rank(self) -> Index:
        return index(self.count, self._capacity)

    def append(self, box: Box) -> None:
        for element, edge in zip(self[self.next_rank], box, strict=True):
            self._code.set(element, edge)
        self._code.set(self.count, self.count + 1)

    def any(self, holds: Callable[[Index], Expr], start: Expr | None = None) -> Expr:
        """Return whether `holds(rank)` for any chosen box. Ranks go up to `padded_capacity`.

        Boxes before `start` have passed the test already. A caller that gives it must test no pair
        twice, since the budget is then charged for one block.
        """
        code = self._code
        found, first = code.let(FALSE), code.let(0 if start is None else start & -_BLOCK)

        def member(step: Index) -> Expr:
            rank = index(first, self.padded_capacity - _BLOCK + 1) + step
            return (rank < self.count) & holds(rank)

        amortized = None if start is None else 1
        with code.loop(self._blocks, lambda _: (first < self.count) & ~found, amortized):
            code.set(found, reduce("max", _BLOCK, member))
            code.set(first, first + _BLOCK)
        return found
