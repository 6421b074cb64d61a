"""WHERE and UNIQUE, whose data decides how many rows they give.

Their kernels fill the first rows of a result that has room for every element, and count them.
"""

import numpy as np

from tflrun.ir.builder import Builder, Refused
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, not_equal, where
from tflrun.ir.graph import Node
from tflrun.ir.index import unravel
from tflrun.ir.sequential_builder import SequentialBuilder, index, sequential
from tflrun.ir.sizes import hint
from tflrun.ir.types import INT32, INT64, Array, DType
from tflrun.ir.view import View
from tflrun.ops.operands import widened
from tflrun.ops.registry import lowering, operation

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # of 2^64, for Fibonacci hashing
_NO_ENTRY = -1


@operation("WHERE", cpu_only=True)
def where_nonzero(node: Node, x: Array) -> Array:
    return np.argwhere(x).astype(INT64, copy=False)


@lowering("WHERE")
def lower_where(build: Builder, node: Node, x: View) -> View:
    if x.data is not None:
        return View.of(where_nonzero(node, x.data))
    if not x.ndim:  # each row is empty, so only the shape can tell whether there is one
        return View.of(where_nonzero(node, build.value(x)))
    flat, size = build.reshape(x, [x.size]), x.size
    listed, rows = View.new([size], INT32), View.new([size, x.ndim], INT64)
    with sequential(build) as code:
        count = code.let(0)
        with code.loop(size) as position:  # it has no branch to mispredict
            code.set(listed[index(count, size)], position)
            code.set(count, count + not_equal(flat[position], 0).cast(INT32))
        with code.loop(size, lambda row: row < count) as row:
            for axis, place in enumerate(unravel(index(listed[row], size), x.shape)):
                code.set(rows[row, axis], place.cast(INT64))
        return build.counted(rows, code.stored(count))


@operation("UNIQUE", cpu_only=True)
def unique(node: Node, x: Array) -> list[Array]:
    """Return the distinct values in order of first appearance, and each element's index in them."""
    _, firsts, groups = np.unique(x, return_index=True, return_inverse=True)
    places = np.argsort(np.argsort(firsts))
    return [x[np.sort(firsts)], places[groups].astype(node.outputs[1].dtype)]


@lowering("UNIQUE")
def lower_unique(build: Builder, node: Node, x: View) -> list[View]:
    if x.data is not None:
        return list(map(View.of, unique(node, x.data)))
    if x.ndim != 1:
        raise Refused("only a vector has a kernel")
    keys, size = build.apply(_key, x), x.size
    values, places = View.new([size], x.dtype), View.new([size], node.outputs[1].dtype)
    with sequential(build) as code:
        distinct = _KeySet(code, size, keys.dtype)
        with code.loop(size) as position:
            place, is_new = distinct.add(code.let(keys[position]))
            with code.when(is_new):
                code.set(values[index(place, size)], x[position])
            code.set(places[position], place.cast(places.dtype))
        return [build.counted(values, code.stored(distinct.count)), places]


def _key(x: Expr) -> Expr:
    """Return an unsigned integer that is equal for equal values. All NaNs are one value."""
    if x.dtype.kind == "f":
        x = widened(x)
        x = where(equal(x, x), where(equal(x, 0), 0, x), np.nan)
        return x.bitcast(f"u{x.dtype.itemsize}")
    return x.cast(np.uint64 if x.dtype.itemsize > 4 else np.uint32)


class _KeySet:
    """A hash set that numbers its keys in the order of their arrival.

    Each bucket is a digital search tree: a key that meets another follows one of its two links, by
    the next of its own bits. So even keys that all collide take at most one step for each bit.
    """

    def __init__(self, code: SequentialBuilder, capacity: int, dtype: DType) -> None:
        self._code, self._capacity = code, capacity
        self._hash_bits = (2 * hint(capacity)).bit_length()
        self._keys = View.new([capacity], dtype)
        # The buckets' roots, and then the two links of each entry.
        self._links = code.filled([(1 << self._hash_bits) + 2 * capacity], INT32, _NO_ENTRY)
        self.count = code.let(0)

    def add(self, key: Expr) -> tuple[Expr, Expr]:
        """Return the key's number, and whether it is new."""
        code, links, buckets = self._code, self._links, 1 << self._hash_bits
        link = code.let((key.cast(np.uint64) * _GOLDEN_RATIO >> 64 - self._hash_bits).cast(INT32))
        entry, unused = code.let(links[index(link, links.size)]), code.let(key)

        def is_another(_: Expr) -> Expr:
            return (entry > _NO_ENTRY) & not_equal(self._keys[index(entry, self._capacity)], key)

        with code.loop(8 * key.dtype.itemsize + 1, is_another, amortized=1):
            code.set(link, buckets + 2 * entry + (unused & 1).cast(INT32))
            code.set(unused, unused >> 1)
            code.set(entry, links[index(link, links.size)])
        is_new = code.let(equal(entry, _NO_ENTRY))
        with code.when(is_new):
            code.set(entry, self.count)
            code.set(links[index(link, links.size)], entry)
            code.set(self._keys[index(entry, self._capacity)], key)
            code.set(self.count, self.count + 1)
        return entry, is_new
