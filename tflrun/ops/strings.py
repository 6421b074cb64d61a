"""Quicker references for operators on strings, which have no kernels and so run in NumPy each time.

An operator's own reference checks its operands, or builds its lowering, anew in each call. That
takes far longer than moving or comparing the words of a sentence.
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
_MOST_PICKED = 64


def for_strings(node: Node, reference: Reference) -> Reference:
    """Return a reference for this node alone: a quicker one if there is any, or else its own."""
    x, *others = node.inputs or [None]
    constants = [tensor.data for tensor in others if tensor and tensor.data is not None]
    if not x or x.dtype != STRING:
        return reference
    if node.op == "GATHER" and len(others) == 1 and not node.options["batch_dims"]:
        return _picking(node.options["axis"], reference)
    if len(constants) < len(others):
        return reference
    if node.op in _REARRANGING:
        return _by_positions(node, reference, constants)
    if node.op in _COMPARING and [(y.dtype, y.size) for y in constants] == [(STRING, 1)]:
        return lambda _, x, y: _COMPARING[node.op](x, y)
    return reference


def _picking(axis: int, reference: Reference) -> Reference:
    """Pick a few strings. NumPy checks all but the signs, and the reference words any error."""

    def picked(node: Node, x: Array, indices: Array) -> object:
        few = indices.ndim == 1 and 0 < len(indices) <= _MOST_PICKED and indices.dtype.kind == "i"
        if few and x.size and min(indices.tolist()) >= 0:
            try:
                return x.take(indices, axis)
            except IndexError:
                pass
        return reference(node, x, indices)

    return picked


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
