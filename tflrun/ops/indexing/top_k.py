"""TOPK_V2."""

import functools
import math

import numpy as np

from tflrun.ir.builder import Builder, Position
from tflrun.ir.evaluate import apply
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, minimum, not_equal, where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, clamped
from tflrun.ir.reduction import reduce
from tflrun.ir.sizes import hint, integer, is_free
from tflrun.ir.types import INT32, INT64, Array, ceil_div
from tflrun.ir.view import View
from tflrun.ops.indexing.indices import is_quadratic, refuse_if_quadratic, take
from tflrun.ops.operands import mismatch_error
from tflrun.ops.quant.fixed_point import INT32_MAX
from tflrun.ops.registry import lowering, operation

_GROUP = 4
_SHORT_ROW = 64
_SHORT_ROW_ON_CPU = 16  # for a longer one, a tournament is faster than comparing all pairs


def sort_key(x: Expr) -> Expr:
    """Return an integer that sorts x in descending order, with NaN before every number."""
    if x.dtype.kind != "f":
        return ~x
    bits = abs(x).bitcast(f"i{x.dtype.itemsize}")
    return where(not_equal(x, x), np.iinfo(bits.dtype).min, where(x < 0, bits, -bits))


def _count(node: Node, x: Array | View, k: Array) -> int:
    count = integer(k.item())
    if not 0 <= count <= x.shape[-1]:
        raise mismatch_error(node, f"cannot take the top {count} of {x.shape[-1]}", 1)
    return count


@operation("TOPK_V2")
def top_k(node: Node, x: Array, k: Array) -> list[Array]:
    count, keys = _count(node, x, k), apply(sort_key, x)
    if count and keys.itemsize <= 4:  # appending its position makes each key unique
        keys = np.partition(keys.astype(INT64) << 31 | np.arange(x.shape[-1]), count - 1)
        order = np.sort(keys[..., :count]) & INT32_MAX
    else:
        order = np.argsort(keys, kind="stable")[..., :count]
    return [np.take_along_axis(x, order, -1), order.astype(node.outputs[1].dtype)]


@lowering("TOPK_V2")
def lower_top_k(build: Builder, node: Node, x: View, k: View) -> list[View]:
    count = _count(node, x, build.value(k))
    keys, length = build.apply(sort_key, x), x.shape[-1]
    pairs = math.prod(x.shape[:-1]) * min(hint(length), _longest_ranked(hint(count))) ** 2
    parallel = not is_free(length, count) and (
        not is_quadratic(pairs, x.size) if build.for_gpu else length <= _SHORT_ROW_ON_CPU
    )
    if parallel or keys.dtype.itemsize > 4:  # a tournament has no room for a 64-bit key
        refuse_if_quadratic(pairs, x.size)
        order = _least(build, keys, count)
    else:
        from tflrun.ops.indexing.tournament import least_positions

        order = least_positions(build, keys, count)
    values = take(build, x, order, x.ndim - 1, x.ndim - 1)
    return [values, build.apply(lambda index: index.cast(node.outputs[1].dtype), order)]


def _longest_ranked(count: int) -> int:
    return max(_GROUP * count, _SHORT_ROW)


def _least(build: Builder, keys: View, count: int) -> View:
    """Return the positions of the `count` least keys of each row, in stable order.

    A long row is cut into groups. The answers all lie in the `count` groups with the least minima,
    which a recursive call finds.
    """
    *rows, length = keys.shape
    if length <= _longest_ranked(count):
        return _ranked(build, keys, View.of(np.arange(length, dtype=INT32)), count)
    groups, last = ceil_div(length, _GROUP), np.iinfo(keys.dtype).max

    def group_minimum(at: Position) -> Expr:
        neighbours = [keys.get((*at[:-1], at[-1] * _GROUP + i), last) for i in range(_GROUP)]
        return functools.reduce(minimum, neighbours)

    chosen = _least(build, build.map((*rows, groups), keys.dtype, group_minimum), count)

    def member(at: Position) -> Index:
        group = clamped(chosen[(*at[:-1], at[-1] // _GROUP)], 0, groups - 1)
        return group * _GROUP + at[-1] % _GROUP

    shape = (*rows, count * _GROUP)
    candidates = build.map(shape, keys.dtype, lambda at: keys.get((*at[:-1], member(at)), last))
    return _ranked(build, candidates, build.map(shape, INT32, member), count)


def _ranked(build: Builder, keys: View, positions: View, count: int) -> View:
    """Do as `_least` by rank sort: a key's rank is the number of keys that go before it."""
    length, positions = keys.shape[-1], positions.broadcast(keys.shape)

    def place(at: Position) -> Expr:
        def goes_before(step: Index) -> Expr:
            other = (*at[:-1], step)
            earlier = positions[other] < positions[at]
            return where(earlier, keys[other] <= keys[at], keys[other] < keys[at]).cast(INT32)

        return reduce("add", length, goes_before)

    places = build.map(keys.shape, INT32, place)

    def position_with_rank(at: Position) -> Expr:
        def if_placed_here(step: Index) -> Expr:
            other = (*at[:-1], step)
            return where(equal(places[other], at[-1]), positions[other], 0)

        return reduce("max", length, if_placed_here)

    return build.map((*keys.shape[:-1], count), INT32, position_with_rank)
