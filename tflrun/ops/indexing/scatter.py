"""Scatters, and reductions over segments."""

import math

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Refused
from tflrun.ir.graph import Node
from tflrun.ir.reduction import Combine
from tflrun.ir.types import BOOL, INT32, Shape
from tflrun.ir.view import View
from tflrun.ops.indexing.indices import flat_positions, scatter_combine, scatter_replace
from tflrun.ops.operands import check_kind, mismatch_error
from tflrun.ops.primitives import in_primitives

_SEGMENT_COMBINERS: dict[str, Combine] = {
    "UNSORTED_SEGMENT_SUM": "add",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


def _extents(build: Builder, node: Node, position: int, operand: View) -> Shape:
    extents = build.integers(operand)
    if min(extents, default=0) < 0:
        raise mismatch_error(node, f"the shape {extents} has a negative extent", position)
    return tuple(extents)


@in_primitives("SCATTER_ND")
def scatter_nd(build: Builder, node: Node, positions: View, updates: View, extents: View) -> View:
    shape = _extents(build, node, 2, extents)
    indexed, row = shape[: positions.shape[-1]], shape[positions.shape[-1] :]
    if updates.shape != (*positions.shape[:-1], *row):
        raise mismatch_error(
            node, f"updates {list(updates.shape)} do not fit the shape {list(shape)}", 2
        )
    targets = flat_positions(build, positions, indexed)
    combine: Combine = "max" if updates.dtype == BOOL else "add"
    return build.reshape(
        scatter_combine(build, combine, targets, updates, math.prod(indexed), 0), shape
    )


@in_primitives("SPARSE_TO_DENSE")
def sparse_to_dense(
    build: Builder, node: Node, positions: View, extents: View, values: View, default: View
) -> View:
    shape = _extents(build, node, 1, extents)
    if positions.ndim < 2:
        positions = build.reshape(positions, (positions.size, 1))
    background = build.reshape(default, ()).broadcast(shape)
    return scatter_replace(build, flat_positions(build, positions, shape), values, background)


@in_primitives("SEGMENT_SUM")
def segment_sum(build: Builder, node: Node, x: View, ids: View) -> View:
    check_kind(node.input(1), "iu")
    known = ids.data
    if known is None:
        raise Refused("its shape depends on segment ids that are not constant")
    if (np.diff(known, prepend=0) < 0).any():
        raise mismatch_error(node, "segment ids must be sorted, and not negative", 1)
    return scatter_combine(build, "add", ids, x, int(known.max(initial=-1)) + 1, 0)


@in_primitives(*_SEGMENT_COMBINERS)
def unsorted_segment(build: Builder, node: Node, x: View, ids: View, segments: View) -> View:
    """Reduce rows by segment. Negative ids are dropped, and empty segments stay finite."""
    (count,), combine = _extents(build, node, 2, segments), _SEGMENT_COMBINERS[node.op]
    if ids.dtype != INT32:
        raise ModelError(f"segment ids must be int32, not {ids.dtype}")
    build.require(build.apply(lambda id_: id_ < count, ids), f"a segment id is not below {count}")
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combine]
    return scatter_combine(build, combine, ids, x, count, x.dtype.type(neutral))
