"""Operators that change a tensor's type or its encoding."""

import functools
import math
import operator

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import clamp, equal, minimum, round_away, where
from tflrun.ir.graph import Node
from tflrun.ir.quantization import Quantization
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, Array, Shape
from tflrun.ir.view import View, lookup
from tflrun.ops.elementwise.formula import formula
from tflrun.ops.operands import centred, narrowed, widened
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import rescale, to_output
from tflrun.ops.quant.shortcuts import tabulated
from tflrun.ops.registry import lowering, operation

_PACKED_RANGES = {"INT2": (-2, 1), "INT4": (-8, 7), "UINT4": (0, 15)}


@in_primitives("DENSIFY")
def densify(build: Builder, node: Node, x: View) -> View:
    """Return x, since the loader has already expanded every sparse constant."""
    return x


@formula("CAST", kinds="biufcO")
def cast(node: Node, x: Expr) -> Expr:
    dtype = node.output.dtype
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return where(equal(x, x), x.cast(dtype), np.iinfo(dtype).max)
    return narrowed(node, x.cast(dtype))


@operation("BITCAST")
def bitcast(node: Node, x: Array) -> Array:
    return np.ravel(x).view(node.output.dtype).reshape(_bitcast_shape(node, x))


@lowering("BITCAST")
def lower_bitcast(build: Builder, node: Node, x: View) -> View:
    """Split or merge elements along the last axis, least significant part first."""
    dtype = node.output.dtype
    source, target = np.dtype(f"u{x.dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    width = 8 * min(source.itemsize, target.itemsize)

    def bits(at: Position) -> Expr:
        if source.itemsize > target.itemsize:
            return (x[at[:-1]].bitcast(source) >> (at[-1] * width).cast(source)).cast(target)
        if source == target:
            return x[at]
        parts = (x[(*at, i)].bitcast(source).cast(target) << i * width for i in range(x.shape[-1]))
        return functools.reduce(operator.or_, parts)

    return build.map(_bitcast_shape(node, x), dtype, lambda at: bits(at).bitcast(dtype))


def _bitcast_shape(node: Node, x: Array | View) -> Shape:
    source, target = x.dtype.itemsize, node.output.dtype.itemsize
    for tensor in (node.input(0), node.output):
        if tensor.dtype.kind not in "iufc" or tensor.stored_as.lower() != tensor.dtype.name:
            raise ModelError(f"it does not take {tensor.stored_as.lower()} tensors")
    if source >= target:
        return (*x.shape, source // target) if source > target else x.shape
    if x.shape[-1:] != (target // source,):
        raise ModelError(f"the last axis of {list(x.shape)} is not one {node.output.dtype}")
    return x.shape[:-1]


@in_primitives("QUANTIZE")
def quantize(build: Builder, node: Node, x: View) -> View:
    output = node.output
    limits = np.iinfo(output.dtype)
    least, most = _PACKED_RANGES.get(output.stored_as, (limits.min, limits.max))

    def encoded(real: Expr, scale: Expr, zero: Expr) -> Expr:
        count = clamp(round_away(widened(real) / scale), -(2**30), 2**30).cast(INT32)
        return clamp(count + zero, least, most).cast(output.dtype)

    def recoded(stored: Expr) -> Expr:
        ratio = node.input(0).quantized.scale / output.quantized.scale
        count = centred(stored, node.input(0))
        return to_output(count if ratio == 1 else rescale(count, ratio), output)

    if x.dtype.kind == "f":
        return build.apply(encoded, x, *_parameters(output.quantized, x.shape))
    return build.apply(functools.partial(tabulated, recoded), x)


@in_primitives("DEQUANTIZE")
def dequantize(build: Builder, node: Node, x: View) -> View:
    def decoded(stored: Expr, scale: Expr, zero: Expr) -> Expr:
        return narrowed(node, (stored.cast(INT32) - zero).cast(FLOAT32) * scale)

    if x.dtype.kind == "f":
        return build.apply(functools.partial(cast.plain, node), x)
    return build.apply(decoded, x, *_parameters(node.input(0).quantized, x.shape))


def _parameters(encoding: Quantization, shape: Shape) -> list[Array]:
    """Return float32 scales and int32 zero points, shaped to broadcast with their tensor."""

    def spread(values: Array) -> Array:
        if values.size == 1 or (values == values.flat[0]).all():
            return np.asarray(values.flat[0])
        if encoding.block_size:
            return np.repeat(values, encoding.block_size, axis=-1)[..., : shape[-1]]
        return values.reshape(-1, *[1] * (len(shape) - 1 - encoding.axis))

    return [spread(encoding.scales.astype(FLOAT32)), spread(encoding.zero_points.astype(INT32))]


@formula("FAKE_QUANT")
def fake_quant(node: Node, x: Expr) -> Expr:
    """Round x to a grid over [min, max], which is first shifted so that it includes zero."""
    low, high, bits = (node.options[name] for name in ("min", "max", "num_bits"))
    if not (low < high and 2 <= bits <= 16):
        raise ModelError(f"[{low}, {high}] cannot be divided into steps of {bits} bits")
    first, last = np.float32(bool(node.options["narrow_range"])), np.float32(2**bits - 1)
    scale = (np.float32(high) - np.float32(low)) / (last - first)
    zero = np.float32(math.floor(float(np.clip(first - low / scale, first, last)) + 0.5))
    low, high = (first - zero) * scale, (last - zero) * scale
    inside = minimum(where(x > low, x, low), high)
    return round_away((inside - low) * (1 / scale)) * scale + low


@formula("BUCKETIZE", kinds="fi")
def bucketize(node: Node, x: Expr) -> Expr:
    """Count the boundaries that are not above x, by binary search."""
    boundaries = np.array(node.options["boundaries"] or (), FLOAT32)
    if (boundaries[1:] < boundaries[:-1]).any():
        raise ModelError("its boundaries are not sorted")
    x = x if x.dtype == FLOAT64 else x.cast(FLOAT32)
    count = constant(0, INT32)
    for bit in reversed(range(boundaries.size.bit_length())):
        more = minimum(count + (1 << bit), boundaries.size)
        count = where(x < lookup(boundaries, more, 1).cast(x.dtype), count, more)
    return count
