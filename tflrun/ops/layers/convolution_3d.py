"""Convolutions over depth, height and width.

The input slices that one output slice reads are stacked as channels. That leaves an ordinary
convolution over height and width.
"""

from collections.abc import Callable, Sequence

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.sliding import Pair, Sliding
from tflrun.ir.view import View
from tflrun.ops.fused_activation import fused_activation
from tflrun.ops.layers.geometry import Padding, output_and_padding, slide
from tflrun.ops.layers.layer import Layer
from tflrun.ops.layers.transpose_conv import check_input_size, output_shape, transposed_product
from tflrun.ops.primitives import in_primitives


@in_primitives("CONV_3D")
def conv_3d(build: Builder, node: Node, x: View, w: View, bias: View | None = None) -> View:
    _check(x, w, input_axis=3)
    stride, dilation = node.options["stride_d"], node.options["dilation_d_factor"]
    slices, front = _along_depth(node, x.shape[1], w)
    sliding = slide(node.options, x.shape[2:4], w.shape[1:3])

    def tap_input(at: Position, tap: Index) -> Expr:
        return x.get((at[0], at[1] * stride + tap * dilation - front, *at[2:]), 0)

    filters = _merged_channels(build, w.transpose((4, 1, 2, 0, 3)))
    total = build.contract(
        _stacked(build, x, slices, w.shape[0], tap_input), filters, sliding, x.dtype
    )
    total = build.reshape(total, (x.shape[0], slices, *total.shape[1:]))
    return Layer(build, node.input(0), node.input(1), fused_activation(node)).finish(total, bias)


@in_primitives("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    build: Builder, node: Node, shape: View, w: View, x: View, bias: View | None = None
) -> View:
    _check(x, w, input_axis=4)
    extents = output_shape(build, shape, x, w.shape[3])
    stride, dilation = node.options["stride_d"], node.options["dilation_d_factor"]
    slices, front = _along_depth(node, extents[1], w)
    forward = slide(node.options, extents[2:4], w.shape[1:3])
    check_input_size(node, x, extents, (slices, *forward.output))

    def tap_input(at: Position, tap: Index) -> Expr:
        return _dilated(x, (at[0], at[1] + front - tap * dilation, *at[2:]), (1, stride, 1, 1, 1))

    filters = _merged_channels(build, w.transpose((3, 1, 2, 0, 4)))
    rows, columns = (
        (n - 1) * gap + 1 for n, gap in zip(forward.size, forward.dilation, strict=True)
    )
    dilated = build.map(
        (filters.shape[0], rows, columns, filters.shape[3]),
        w.dtype,
        lambda at: _dilated(filters, at, (1, *forward.dilation, 1)),
    )
    forward = Sliding(forward.output, (rows, columns), forward.stride, padding=forward.padding)
    product = transposed_product(build, forward, extents[2:4])
    total = product(_stacked(build, x, extents[1], w.shape[0], tap_input), dilated, x.dtype, 0, 0)
    layer = Layer(build, node.input(2), node.input(1), fused_activation(node))
    return layer.finish(build.reshape(total, extents), bias)


def _check(x: View, w: View, input_axis: int) -> None:
    if x.dtype.kind != "f" or w.dtype != x.dtype:
        raise ModelError(f"it takes floats, not {x.dtype} and {w.dtype}")
    if (x.ndim, w.ndim) != (5, 5) or x.shape[4] != w.shape[input_axis]:
        raise ModelError(f"weights {list(w.shape)} do not fit an input {list(x.shape)}")


def _along_depth(node: Node, extent: int, w: View) -> Pair:
    options = node.options
    steps = options["stride_d"], options["dilation_d_factor"]
    return output_and_padding(Padding(options["padding"]), extent, w.shape[0], *steps)


def _stacked(
    build: Builder, x: View, slices: int, taps: int, tap_input: Callable[[Position, Index], Expr]
) -> View:
    """Stack the depth taps as channels, giving [batch * slices, height, width, taps * channels]."""
    batch, _, height, width, channels = x.shape
    shape = (batch, slices, height, width, taps, channels)
    stack = build.map(shape, x.dtype, lambda at: tap_input((*at[:4], at[5]), at[4]))
    return build.reshape(stack, (batch * slices, height, width, taps * channels))


def _merged_channels(build: Builder, w: View) -> View:
    return build.reshape(w, (*w.shape[:3], w.shape[3] * w.shape[4]))


def _dilated(x: View, at: Position, gaps: Sequence[int]) -> Expr:
    """Load an element of x dilated with zeros, so that its own elements are `gaps` apart."""
    value = x.get([index // gap for index, gap in zip(at, gaps, strict=True)], 0)
    for index, gap in zip(at, gaps, strict=True):
        value = where(equal(index % gap, 0), value, 0)
    return value
