"""Matrix products."""

import math

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.quantization import Quantization
from tflrun.ir.types import FLOAT32, INT8, INT16, INT32, DType, Shape
from tflrun.ir.view import View
from tflrun.ops.fused_activation import Activation, activate, fused_activation
from tflrun.ops.layers.layer import Layer
from tflrun.ops.layers.packed import packed_product
from tflrun.ops.layers.products import matrix_product
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.hybrid import centred, quantize_rows, without_zero_point
from tflrun.ops.reduce_axes import reduce_axes


@in_primitives("FULLY_CONNECTED")
def fully_connected(
    build: Builder, node: Node, x: View, w: View, bias: View | None = None
) -> list[View]:
    weights = node.input(1)
    shape = weights.shape if weights.packed_bits else w.shape
    leading = _leading_shape(node, x, shape)
    rows = build.reshape(x, (math.prod(leading), shape[1]))
    activation, shuffled = fused_activation(node), bool(node.options["weights_format"])
    layer = Layer(
        build,
        node.input(0),
        weights,
        activation,
        fixed_point=shuffled or weights.sparse or w.dtype == INT16,
        asymmetric=bool(node.options["asymmetric_quantize_inputs"]),
    )
    total = None if shuffled else packed_product(build, rows, w, weights, layer.asymmetric)
    if total is None and weights.packed_bits:
        w = View.of(np.asarray(weights.values))
    if total is not None:
        result = layer.finish(total, bias)
    elif weights.quantization and weights.quantization.block_size:
        result = layer.finish(_blockwise_product(build, rows, w, weights.quantization), bias)
    else:
        w = _unshuffled(build, w) if shuffled else w
        result = layer.compute(matrix_product(build, build.matmul), rows, w, bias)
    if activation >= Activation.TANH and x.dtype.kind == "f" and w.dtype.kind != "f":
        result = build.apply(lambda x: activate(activation, x), result)  # as only hybrid layers do
    result = build.reshape(result, (*leading, w.shape[0]))
    # A shuffled layer has a second output, which is LiteRT's workspace.
    return [result, x] if shuffled else [result]


def _leading_shape(node: Node, x: View, w: Shape) -> Shape:
    keep = node.options["keep_num_dims"]
    if len(w) == 2 and x.shape[-1:] == w[1:]:
        return x.shape[:-1] if keep else (math.prod(x.shape[:-1]),)
    if len(w) != 2 or keep or not w[1] or x.size % w[1]:
        raise ModelError(f"weights {list(w)} do not fit an input {list(x.shape)}")
    return (x.size // w[1],)


def _unshuffled(build: Builder, w: View) -> View:
    """Restore weights stored in tiles of 4 outputs by 16 inputs, with sign bits flipped."""
    tiles = build.reshape(w, (w.shape[0] // 4, w.shape[1] // 16, 4, 16)).transpose((0, 2, 1, 3))
    return build.reshape(build.apply(lambda w: w ^ 0x80, tiles), w.shape)


def _blockwise_product(build: Builder, x: View, w: View, quantization: Quantization) -> View:
    """Lower a hybrid product whose weights have a scale for each block of their depth."""
    (rows, depth), outputs, size = x.shape, w.shape[0], quantization.block_size
    if x.dtype != FLOAT32 or depth % size:
        raise ModelError(f"blockwise weights need a float32 input, in whole blocks of {size}")
    w = build.reshape(w, (outputs, depth // size, size))
    scales = quantization.scales.astype(FLOAT32).reshape(outputs, -1)
    if quantization.zero_points.any():
        zero_points = quantization.zero_points.astype(INT16).reshape(outputs, -1, 1)
        w = build.apply(lambda w, zero: w.cast(INT16) - zero, w, zero_points)
    values, scale, zero_point = quantize_rows(build, x, 1, asymmetric=True)
    assert isinstance(zero_point, View)
    # With few rows, the sums of every block take less memory than the weights would as floats.
    if rows < size:
        blocks = build.reshape(values, (rows, depth // size, size)).transpose((1, 0, 2))
        w = w.transpose((1, 0, 2))
        sums = without_zero_point(build, build.matmul(blocks, w, INT32), zero_point, w)
        by_block = View.of(scales.T[:, None])
        total = reduce_axes(build, "add", [0], lambda t, s: t.cast(FLOAT32) * s, sums, by_block)
        total = build.reshape(total, (rows, outputs))
    else:
        w = build.apply(lambda w, scale: w.cast(FLOAT32) * scale, w, scales[..., None])
        floats = build.apply(lambda x: x.cast(FLOAT32), centred(build, values, zero_point))
        total = build.matmul(floats, build.reshape(w, (outputs, depth)))
    return build.apply(lambda t, scale: t * scale, total, scale)


@in_primitives("BATCH_MATMUL")
def batch_matmul(build: Builder, node: Node, x: View, y: View) -> View:
    if min(x.ndim, y.ndim) < 2:
        raise ModelError("its operands must have at least two axes")

    def product(x: View, w: View, dtype: DType, x_zero: int, w_zero: int) -> View:
        flat = x.layout.reshaped((math.prod(x.shape[:-1]), x.shape[-1]))
        if math.prod(w.shape[:-2]) != 1 or flat is None:
            return build.matmul(x, w, dtype, x_zero, w_zero)
        # All batches share one matrix, so they form a single, taller product.
        total = build.matmul(View(x.buffer, flat), w, dtype, x_zero, w_zero)
        return build.reshape(total, (1,) * (w.ndim - x.ndim) + (*x.shape[:-1], w.shape[-2]))

    x = _transposed(x) if node.options["adj_x"] else x
    w = y if node.options["adj_y"] else _transposed(y)
    if (x.dtype, w.dtype, node.output.dtype) == (INT8, INT8, INT32):
        return product(x, w, INT32, 0, 0)
    layer = Layer(
        build,
        node.input(0),
        node.input(1),
        Activation.NONE,
        output_axis=-2,
        asymmetric=bool(node.options["asymmetric_quantize_inputs"]),
        scaled_axes=x.ndim - 1,
    )
    return layer.compute(matrix_product(build, product), x, w, None)


def _transposed(matrices: View) -> View:
    return matrices.transpose((*range(matrices.ndim - 2), -1, -2))
