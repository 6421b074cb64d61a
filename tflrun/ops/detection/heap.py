"""A priority queue inside a sequential kernel."""

from tflrun.ir.expr import Expr
from tflrun.ir.functions import where
from tflrun.ir.index import Index
from tflrun.ir.sequential_builder import SequentialBuilder, index
from tflrun.ir.sizes import largest
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View


class Heap:
    """A binary max-heap of float32 scores, each with an int32 item.

    Equal scores leave in the order that `std::priority_queue` and Python's `heapq` give. For that,
    a pop moves the hole all the way down, to the right in a tie, and then sifts the last entry up.
    """

    def __init__(self, code: SequentialBuilder, capacity: int) -> None:
        self._code, self._capacity = code, capacity
        self._scores, self._items = View.new([capacity], FLOAT32), View.new([capacity], INT32)
        self._depth = largest(capacity).bit_length()
        self.size = code.let(0)

    def push(self, score: Expr, item: Expr) -> None:
        """Add an entry. Both arguments must be variables."""
        self._sift_up(self._code.let(self.size), score, item)
        self._code.set(self.size, self.size + 1)

    def pop(self) -> tuple[Expr, Expr]:
        """Remove the entry with the highest score, and return its score and its item."""
        code, size = self._code, self.size
        top = code.let(self._scores[0]), code.let(self._items[0])
        code.set(size, size - 1)
        hole, left = code.let(0), code.let(1)
        with code.loop(self._depth, lambda _: left < size):
            right_loses = self._scores[self._at(left + 1)] < self._scores[self._at(left)]
            self._move(hole, where(right_loses | (left + 1 >= size), left, left + 1))
            code.set(left, 2 * hole + 1)
        last = self._at(size)
        self._sift_up(hole, code.let(self._scores[last]), code.let(self._items[last]))
        return top

    def _sift_up(self, hole: Expr, score: Expr, item: Expr) -> None:
        parent = (hole - 1) >> 1
        rises = (hole > 0) & (self._scores[self._at(parent)] < score)
        with self._code.loop(self._depth, lambda _: rises):
            self._move(hole, parent)
        self._code.set(self._scores[self._at(hole)], score)
        self._code.set(self._items[self._at(hole)], item)

    def _move(self, hole: Expr, source: Expr) -> None:
        """Fill the hole with the entry at `source`, which becomes the hole."""
        source = self._code.let(source)
        for column in (self._scores, self._items):
            self._code.set(column[self._at(hole)], column[self._at(source)])
        self._code.set(hole, source)

    def _at(self, place: Expr) -> Index:
        return index(place, self._capacity)
