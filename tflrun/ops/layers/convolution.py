"""Convolutions over height and width."""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.kernel import Window
from tflrun.ir.types import INT16, DType
from tflrun.ir.view import View
from tflrun.ops.fused_activation import fused_activation
from tflrun.ops.layers.geometry import slide
from tflrun.ops.layers.layer import Layer, weight_zero_point
from tflrun.ops.layers.products import convolution
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.hybrid import ZeroPoint, centred


@in_primitives("CONV_2D")
def conv_2d(build: Builder, node: Node, x: View, w: View, bias: View | None = None) -> View:
    if (x.ndim, w.ndim) != (4, 4) or not w.shape[3] or x.shape[3] % w.shape[3]:
        raise ModelError(f"weights {list(w.shape)} do not fit an input {list(x.shape)}")
    sliding = slide(node.options, x.shape[1:3], w.shape[1:3])
    outputs, groups = w.shape[0], x.shape[3] // w.shape[3]
    convolve = convolution(build, sliding)

    def product(x: View, w: View, dtype: DType, x_zero: ZeroPoint, w_zero: int) -> View:
        if groups == 1:
            return convolve(x, w, dtype, x_zero, w_zero)
        x = build.reshape(x, (*x.shape[:3], groups, w.shape[3])).transpose((3, 0, 1, 2, 4))
        w = build.reshape(w, (groups, outputs // groups, *w.shape[1:]))
        total = convolve(x, w, dtype, x_zero, w_zero).transpose((1, 2, 3, 0, 4))
        return build.reshape(total, (*total.shape[:3], outputs))

    # LiteRT quantizes a hybrid layer's input symmetrically if it has one scale and one group.
    quantization = node.input(1).quantization
    asymmetric = groups > 1 or (quantization is not None and np.ptp(quantization.scales) > 0)
    layer = Layer(
        build, node.input(0), node.input(1), fused_activation(node), asymmetric=bool(asymmetric)
    )
    return layer.compute(product, x, w, bias)


@in_primitives("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    build: Builder, node: Node, x: View, w: View, bias: View | None = None
) -> View:
    if (x.ndim, w.ndim) != (4, 4) or w.shape[0] != 1 or not x.shape[3] or w.shape[3] % x.shape[3]:
        raise ModelError(f"weights {list(w.shape)} do not fit an input {list(x.shape)}")
    sliding, outputs = slide(node.options, x.shape[1:3], w.shape[1:3]), w.shape[3]

    layer = Layer(build, node.input(0), node.input(1), fused_activation(node), output_axis=3)
    if x.shape[3] == 1 and outputs > 1:  # converters write a convolution of one channel this way

        def filtered(x: View, w: View, dtype: DType, x_zero: ZeroPoint, w_zero: int) -> View:
            return convolution(build, sliding)(x, w.transpose((3, 1, 2, 0)), dtype, x_zero, w_zero)

        return layer.compute(filtered, x, w, bias)

    def product(x: View, w: View, dtype: DType, x_zero: ZeroPoint, w_zero: int) -> View:
        """Sum over a window, which has no zero points: x_zero pads x, and is in the bias."""
        if isinstance(x_zero, View):
            x, x_zero = centred(build, x, x_zero), 0
        if outputs != x.shape[3]:
            copies = x.expand(4).broadcast((*x.shape, outputs // x.shape[3]))
            x = build.reshape(copies, (*x.shape[:3], outputs))
        if w_zero:
            w = build.apply(lambda w: w.cast(INT16) - w_zero, w)
        return build.window(Window(x, build.reshape(w, w.shape[1:]), sliding, dtype, fill=x_zero))

    if x.dtype.kind != "f" and w.dtype.kind in "iu" and node.input(0).quantized.zero_point:
        bias = _corrected_bias(build, node, w, bias)
    return layer.compute(product, x, w, bias)


def _corrected_bias(build: Builder, node: Node, w: View, bias: View | None) -> View:
    """Return the bias with the input's zero point folded in."""
    x_zero, w_zero = node.input(0).quantized.zero_point, weight_zero_point(node.input(1))
    by_channel = build.reshape(w, (w.shape[1] * w.shape[2], w.shape[3])).transpose((1, 0))
    correction = build.zero_point_correction(by_channel, x_zero, w_zero)
    if bias is None:
        return correction
    return build.apply(lambda b, c: b + c.cast(b.dtype), bias, correction)
