"""Transposed convolution, and the parts of it that its 3-D and MediaPipe forms share."""

from collections.abc import Sequence

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import DType, ceil_div
from tflrun.ir.view import View
from tflrun.ops.fused_activation import fused_activation
from tflrun.ops.layers.geometry import slide
from tflrun.ops.layers.layer import Layer
from tflrun.ops.layers.products import Product, convolution
from tflrun.ops.operands import mismatch_error
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.hybrid import ZeroPoint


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


def output_shape(build: Builder, shape: View, x: View, channels: int) -> list[int]:
    """Read the operand that gives the output's shape.

    A constant holds the batch that the model was converted with, so the input's replaces it.
    """
    extents = build.integers(shape)
    if len(extents) == x.ndim and build.node.input(0).data is not None:
        extents = [x.shape[0], *extents[1:]]
    if len(extents) != x.ndim or (extents[0], extents[-1]) != (x.shape[0], channels):
        message = f"the output shape {extents} does not fit its input and weights"
        raise mismatch_error(build.node, message, 0)
    return extents


def check_input_size(node: Node, x: View, extents: Sequence[int], size: Sequence[int]) -> None:
    """Refuse an input whose spatial size is not `size`, which the output shape `extents` needs."""
    if x.shape[1:-1] != tuple(size):
        needed = [x.shape[0], *size, x.shape[-1]]
        message = f"the output shape {extents} needs an input of {needed}, not {list(x.shape)}"
        raise mismatch_error(node, message, 0)


def transposed_product(build: Builder, forward: Sliding, image: Sequence[int]) -> Product:
    """Return the transpose of the convolution `forward`, whose input has the size `image`.

    Each offset within the stride (a phase) is an ordinary convolution, and all are computed as
    extra output channels. That avoids multiplying by inserted zeros.
    """
    top, left = forward.padding
    # All strides that span the image are equivalent, since only the first input lands on it.
    rows, columns = map(min, forward.stride, (image[0] + top or 1, image[1] + left or 1))
    size = (ceil_div(forward.size[0], rows), ceil_div(forward.size[1], columns))
    cells = (ceil_div(image[0] + top, rows), ceil_div(image[1] + left, columns))
    sliding = Sliding(cells, size, padding=(size[0] - 1, size[1] - 1))

    def product(x: View, w: View, dtype: DType, x_zero: ZeroPoint, w_zero: int) -> View:
        outputs = w.shape[0]

        def phase(channel: Index) -> Position:
            return channel // (outputs * columns), channel // outputs % columns, channel % outputs

        def weight(at: Position) -> Expr:
            row, column, output = phase(at[0])
            tap = (row + (size[0] - 1 - at[1]) * rows, column + (size[1] - 1 - at[2]) * columns)
            return w.get((output, *tap, at[3]), w_zero)

        def destination(at: Position) -> Position:
            row, column, output = phase(at[3])
            return at[0], at[1] * rows + row - top, at[2] * columns + column - left, output

        phases = build.map((rows * columns * outputs, *size, w.shape[3]), w.dtype, weight)
        total = convolution(build, sliding)(x, phases, dtype, x_zero, w_zero)
        return build.assemble((x.shape[0], *image, outputs), dtype, [(total, destination)])

    return product
