"""Gathers and lookups."""

import math

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import equal, minimum, sqrt, where
from tflrun.ir.graph import Node
from tflrun.ir.index import clamped
from tflrun.ir.packed import from_half_bits
from tflrun.ir.types import FLOAT16, FLOAT32, INT8, INT16, INT32, STRING, UINT8, Array
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.indexing.indices import (
    check_within,
    flat_positions,
    require_within,
    scatter_combine,
    take,
    take_values,
)
from tflrun.ops.layers.packed import unpacked_rows
from tflrun.ops.operands import axis_of
from tflrun.ops.primitives import in_primitives
from tflrun.ops.registry import lowering, operation

_SUM, _MEAN, _ROOT_OF_SQUARES = range(3)  # the schema's CombinerType


def _gather_axes(node: Node, x: Array | View, indices: Array | View) -> tuple[int, int]:
    """Return the axis that is indexed, and the number of batch axes."""
    axis, shared = axis_of(node.options["axis"], x.ndim), node.options["batch_dims"]
    shared += indices.ndim if shared < 0 else 0
    if not 0 <= shared <= axis or x.shape[:shared] != indices.shape[:shared]:
        raise ModelError(f"{list(x.shape)} and {list(indices.shape)} share no {shared} batch axes")
    return axis, shared


@operation("GATHER")
def gather(node: Node, x: Array, indices: Array) -> Array:
    """Gather without building expressions, which would take far longer than a few strings do."""
    axis, shared = _gather_axes(node, x, indices)
    check_within(indices, x.shape[axis])
    check_tensor((*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :]), x.itemsize)
    return take_values(x, indices, axis, shared)


@lowering("GATHER")
def lower_gather(build: Builder, node: Node, x: View, indices: View) -> View:
    axis, shared = _gather_axes(node, x, indices)
    require_within(build, indices, x.shape[axis])
    return take(build, x, indices, axis, shared)


@in_primitives("GATHER_ND")
def gather_nd(build: Builder, node: Node, x: View, positions: View) -> View:
    indexed, row = x.shape[: positions.shape[-1]], x.shape[positions.shape[-1] :]
    rows = build.reshape(x, (math.prod(indexed), *row))
    return take(build, rows, flat_positions(build, positions, indexed))


def _per_row(build: Builder, values: View, like: View) -> View:
    """Append axes of extent 1 to `values`, so that it broadcasts along the rows of `like`."""
    return build.reshape(values, values.shape + (1,) * (like.ndim - values.ndim))


@in_primitives("EMBEDDING_LOOKUP")
def embedding_lookup(build: Builder, node: Node, ids: View, table: View) -> View:
    require_within(build, ids, table.shape[0])
    rows = take(build, table, ids)
    if bits := node.input(1).packed_bits:
        rows = unpacked_rows(build, rows, bits)
    if table.dtype.kind == "f" or node.output.dtype.kind != "f":
        return rows
    quantization = node.input(1).quantized
    if quantization.zero_points.any() or (quantization.scales.ndim == 1 and quantization.axis):
        raise ModelError("its table must be quantized symmetrically, and by row")
    halves = quantization.scales.dtype == FLOAT16  # as bits, they need no float16 support
    scales, blocks = View.of(quantization.scales.view(INT16 if halves else FLOAT32)), rows
    if not quantization.per_tensor:
        scales = take(build, scales, ids)
    if quantization.block_size:
        *leading, width = rows.shape
        size = quantization.block_size
        blocks = build.reshape(rows, (*leading, width // size, size))

    def dequantize(stored: Expr, scale: Expr) -> Expr:
        scale = from_half_bits(scale) if halves else scale
        # Old converters labelled signed tables as uint8.
        return (stored.cast(INT8).cast(FLOAT32) * scale).cast(node.output.dtype)

    real = build.apply(dequantize, blocks, _per_row(build, scales, blocks))
    return build.reshape(real, rows.shape)


@in_primitives("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    build: Builder, node: Node, ids: View, places: View, extents: View, weights: View, table: View
) -> View:
    """Look up rows, and combine them along the last axis of the sparse tensor of ids."""
    shape, combiner = tuple(build.integers(extents)[:-1]), node.options["combiner"]
    buckets = flat_positions(build, places.slice(slice(None), slice(-1)), shape)
    require_within(build, ids, table.shape[0])
    rows = take(build, table, ids)
    weights = _per_row(build, weights, rows)

    def totals(values: View) -> View:
        return scatter_combine(build, "add", buckets, values, math.prod(shape), 0)

    def normalize(total: Expr, norm: Expr, members: Expr) -> Expr:
        return where(members > 0, total / (norm if combiner == _MEAN else sqrt(norm)), 0)

    result = totals(build.apply(lambda row, weight: row * weight, rows, weights))
    if combiner != _SUM:
        norms = weights if combiner == _MEAN else build.apply(lambda w: w * w, weights)
        ones = View.of(1, INT32).broadcast(weights.shape)
        result = build.apply(normalize, result, totals(norms), totals(ones))
    return build.reshape(result, (*shape, *table.shape[1:]))


@in_primitives("HASHTABLE_LOOKUP")
def hashtable_lookup(
    build: Builder, node: Node, wanted: View, keys: View, values: View
) -> list[View]:
    if not keys.size or keys.shape != values.shape[:1]:
        raise ModelError(f"{keys.size} keys do not fit the values {list(values.shape)}")

    def bisect(key: Expr) -> Expr:
        """Return the position of the last of the sorted keys that is not above this one."""
        found = constant(0, INT32)
        for bit in reversed(range((keys.size - 1).bit_length())):
            probe = minimum(found + (1 << bit), keys.size - 1)
            found = where(keys[clamped(probe, 0, keys.size - 1)] <= key, probe, found)
        return found

    places = build.map(wanted.shape, INT32, lambda at: bisect(wanted[at]))
    hits = build.apply(equal, take(build, keys, places), wanted)
    rows = take(build, values, places)
    nothing = View.of(b"" if values.dtype == STRING else 0, values.dtype)
    return [
        build.apply(where, _per_row(build, hits, rows), rows, nothing),
        build.apply(lambda hit: hit.cast(UINT8), hits),
    ]
