"""MediaPipe's custom operators. Their options are C structs of int32, not FlexBuffers."""

import struct

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import equal, where
from tflrun.ir.graph import Node
from tflrun.ir.index import as_index
from tflrun.ir.kernel import Window
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View
from tflrun.ops.fused_activation import Activation, clamp_to
from tflrun.ops.layers.geometry import Padding, slide
from tflrun.ops.layers.layer import Layer
from tflrun.ops.layers.transpose_conv import transposed_product
from tflrun.ops.primitives import in_primitives

_STRIDE_FIELDS = ("padding", "stride_w", "stride_h")
_POOL_FIELDS = (*_STRIDE_FIELDS, "filter_width", "filter_height", "activation")
_PADDINGS = {1: Padding.SAME, 2: Padding.VALID}
_MAX_TAPS = 256  # each tap is unrolled in the kernel


@in_primitives("Convolution2DTransposeBias", custom=True)
def transpose_conv_bias(build: Builder, node: Node, x: View, w: View, bias: View) -> View:
    options = _options(node, _STRIDE_FIELDS, x, w)
    strides, same = (options["stride_h"], options["stride_w"]), options["padding"] == Padding.SAME
    image = [
        extent * stride if same else (extent - 1) * stride + size
        for extent, stride, size in zip(x.shape[1:3], strides, w.shape[1:3], strict=True)
    ]
    # Several output sizes fit one input size. Use the file's, unless the input was resized.
    if x.shape[1:3] == node.input(0).shape[1:3] and len(node.output.shape) == 4:
        declared = node.output.shape[1:3]
        if slide(options, declared, w.shape[1:3]).output == x.shape[1:3]:
            image = list(declared)
    product = transposed_product(build, slide(options, image, w.shape[1:3]), image)
    return Layer(build, node.input(0), node.input(1), Activation.NONE).compute(product, x, w, bias)


@in_primitives("MaxPoolingWithArgmax2D", custom=True)
def max_pool_with_argmax(build: Builder, node: Node, x: View) -> list[View]:
    """Return each maximum and its tap's row-major index. The leftmost tie wins, as in XNNPACK."""
    options = _options(node, _POOL_FIELDS, x)
    sliding = slide(options, x.shape[1:3], (options["filter_height"], options["filter_width"]))
    if sliding.taps > _MAX_TAPS:
        raise ModelError(f"a window of over {_MAX_TAPS} taps is not supported")
    largest = build.window(Window(x, None, sliding, FLOAT32, "max", -float("inf")))

    def winner(at: Position) -> Expr:
        found = constant(0, FLOAT32)
        for right, down in reversed(list(np.ndindex(*sliding.size[::-1]))):
            row = sliding.source(0, at[1], as_index(down))
            column = sliding.source(1, at[2], as_index(right))
            seen = x.get((at[0], row, column, at[3]), float("nan"))
            found = where(equal(seen, largest[at]), down * sliding.size[1] + right, found)
        return found

    activation = Activation(options["activation"])
    return [
        build.apply(lambda x: clamp_to(activation, x), largest),
        build.map(largest.shape, FLOAT32, winner),
    ]


@in_primitives("MaxUnpooling2D", custom=True)
def max_unpool(build: Builder, node: Node, x: View, taps: View) -> View:
    """Put each value at its tap of a window of zeros."""
    options = _options(node, _POOL_FIELDS, x, taps)
    rows, columns = options["filter_height"], options["filter_width"]
    if (rows, columns) != (options["stride_h"], options["stride_w"]) or min(rows, columns) < 1:
        raise ModelError("its stride must equal its filter size, and be positive")
    if taps.shape != x.shape:
        raise ModelError(f"indices {list(taps.shape)} do not fit an input {list(x.shape)}")

    def element(at: Position) -> Expr:
        source = (at[0], at[1] // rows, at[2] // columns, at[3])
        tap = at[1] % rows * columns + at[2] % columns
        return where(equal(taps[source].cast(INT32), tap), x[source], 0)

    batch, height, width, channels = x.shape
    return build.map((batch, height * rows, width * columns, channels), FLOAT32, element)


def _options(node: Node, fields: tuple[str, ...], *operands: View) -> dict[str, int]:
    if any(operand.ndim != 4 or operand.dtype != FLOAT32 for operand in operands):
        raise ModelError("it takes float32 operands with 4 axes")
    if len(node.custom_options) < 4 * len(fields):
        raise ModelError(f"its options must hold {len(fields)} integers")
    options = dict(
        zip(fields, struct.unpack_from(f"<{len(fields)}i", node.custom_options), strict=True)
    )
    if options["padding"] not in _PADDINGS:
        raise ModelError(f"padding {options['padding']} is unknown")
    return options | {"padding": _PADDINGS[options["padding"]]}
