"""Quicker references for operators on strings, which have no kernels and so run in NumPy each time.

An operator's own reference builds its lowering anew in each call, and that takes far longer than
moving or comparing the words of a sentence.
"""

import math
from functools import lru_cache

import numpy as np

from tflrun.ir.graph import Node
from tflrun.ir.types import STRING, Array, Shape
from tflrun.ops.registry import Reference

_REARRANGING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
_COMPARING = {"EQUAL": np.equal, "NOT_EQUAL": np.not_equal}
_MOST_POSITIONS = 1 << 12  # that are kept for one shape


def for_strings(node: Node, reference: Reference) -> Reference:
    """Return a reference for this node alone: a quicker one if there is any, or else its own."""
    x, *others = node.inputs or [None]
    constants = [tensor.data for tensor in others if tensor and tensor.data is not None]
    if not x or x.dtype != STRING or len(constants) < len(others):
        return reference
    if node.op in _REARRANGING:
        return _by_positions(node, reference, constants)
    if node.op in _COMPARING and [(y.dtype, y.size) for y in constants] == [(STRING, 1)]:
        return lambda _, x, y: _COMPARING[node.op](x, y)
    return reference


def _by_positions(node: Node, reference: Reference, constants: list[Array]) -> Reference:
    """Rearrange the elements' positions once for each shape, and then gather by those."""

    @lru_cache(maxsize=128)
    def positions(shape: Shape) -> tuple[Array, Shape]:
        moved = reference(node, np.arange(math.prod(shape)).reshape(shape), *constants)
        (moved,) = moved if isinstance(moved, list) else [moved]
        return moved.ravel(), moved.shape

    def rearranged(_: Node, x: Array, *others: Array) -> object:
        if x.size > _MOST_POSITIONS:
            return reference(node, x, *others)
        flat, shape = positions(x.shape)
        return x.take(flat).reshape(shape)

    return rearranged
