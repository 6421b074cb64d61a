"""Transposed convolution."""

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.common.activation import fused_activation
from tflrun.ops.common.eager import in_primitives
from tflrun.ops.common.layer import Layer
from tflrun.ops.common.sliding import slide
from tflrun.ops.common.transposed import check_input_size, output_shape, transposed_product


@in_primitives("TRANSPOSE_CONV")
def transpose_conv(
    build: Builder, node: Node, shape: View, w: View, x: View, bias: View | None = None
) -> View:
    if (x.ndim, w.ndim) != (4, 4):
        raise ModelError(f"weights {list(w.shape)} do not fit an input {list(x.shape)}")
    extents = output_shape(build, shape, x, w.shape[0])
    forward = slide(node.options, extents[1:3], w.shape[1:3])
    check_input_size(node, x, extents, forward.output)
    layer = Layer(build, node.input(2), node.input(1), fused_activation(node))
    return layer.compute(transposed_product(build, forward, extents[1:3]), x, w, bias)
