"""Sorts lazily with a tournament tree: O(n) to build it, and O(log n) for each element taken."""

import math
from collections.abc import Callable

import numpy as np

from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import minimum, where
from tflrun.ir.index import Index
from tflrun.ir.reduction import reduce
from tflrun.ir.sequential_builder import SequentialBuilder, index, sequential
from tflrun.ir.types import INT32, INT64, ceil_div, round_up
from tflrun.ir.view import View

_FANOUT_BITS = 4
_FANOUT = 1 << _FANOUT_BITS  # the children of a node, which a few vector instructions compare
_POSITION_BITS = 31
_NO_ENTRY = constant(np.iinfo(INT64).max, INT64)


def leaves(build: Builder, keys: View) -> View:
    """Return integer keys of up to 32 bits as rows for a `Tournament`, padded to whole nodes."""
    *outer, length = keys.shape
    rows, last = build.reshape(keys, (math.prod(outer), length)), np.iinfo(keys.dtype).max
    shape = (rows.shape[0], round_up(length, _FANOUT))
    return build.map(shape, keys.dtype, lambda at: rows.get(at, last))


class Tournament:
    """Visits one row of `leaves` by ascending key, and equal keys by ascending position.

    An entry is a key with its position appended, so no two are equal. Each node holds the least
    entry below it that has not been visited. Visited leaves need no mark: they are exactly those
    that do not exceed the current entry.
    """

    def __init__(self, code: SequentialBuilder, keys: View, row: Index | int = 0) -> None:
        def leaf(at: Index) -> Expr:
            return keys[row, at].cast(INT64) << _POSITION_BITS | at.cast(INT64)

        self._code = code
        # For each level, from the leaves up: a function that loads an entry, and its parent count.
        self._levels: list[tuple[Callable[[Index], Expr], int]] = []
        entry: Callable[[Index], Expr] = leaf
        parents = keys.shape[1] // _FANOUT
        while parents > 1:
            self._levels.append((entry, parents))
            level = code.filled([round_up(parents, _FANOUT)], INT64, _NO_ENTRY.payload)
            with code.loop(parents) as parent:
                code.set(level[parent], _least_child(entry, parent))
            entry, parents = level.__getitem__, ceil_div(parents, _FANOUT)
        self._levels.append((entry, 1))
        self._current: Expr = code.let(_least_child(entry, 0))

    @property
    def key(self) -> Expr:
        """The current key, as an int64. Past the last leaf, it exceeds every key."""
        return self._current >> _POSITION_BITS

    @property
    def position(self) -> Expr:
        return (self._current & ((1 << _POSITION_BITS) - 1)).cast(INT32)

    def advance(self) -> None:
        """Move to the next entry, by replaying the nodes above the current one."""
        code, node, least = self._code, self.position, None
        for entry, parents in self._levels:
            parent = node >> _FANOUT_BITS
            rest = code.let(_least_child(entry, index(parent, parents), self._current))
            if least is not None:
                code.set(entry(index(node, parents * _FANOUT)), least)
            node, least = parent, rest if least is None else minimum(least, rest)
        assert least is not None
        code.set(self._current, least)


def _least_child(
    entry: Callable[[Index], Expr], parent: Index | int, above: Expr | None = None
) -> Expr:
    def child(step: Index) -> Expr:
        value = entry(step + parent * _FANOUT)
        return value if above is None else where(value > above, value, _NO_ENTRY)

    return reduce("min", _FANOUT, child)


def least_positions(build: Builder, keys: View, count: int) -> View:
    """Return the positions of the `count` least keys of each row, in stable order."""
    shape = (*keys.shape[:-1], count)
    result = View.new(shape, INT32)
    if result.size:
        rows = leaves(build, keys)
        found = build.reshape(result, (rows.shape[0], count))
        with sequential(build) as code, code.loop(rows.shape[0]) as row:
            order = Tournament(code, rows, row)
            with code.loop(count) as rank:
                code.set(found[row, rank], order.position)
                order.advance()
    return result
