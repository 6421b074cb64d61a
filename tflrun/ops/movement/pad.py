"""Padding, around a tensor and between its elements."""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Border, Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, clamped
from tflrun.ir.sizes import is_free
from tflrun.ir.types import Array
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.movement.parts import pad_and_dilate
from tflrun.ops.operands import mismatch_error, scalar, zero_of
from tflrun.ops.primitives import in_primitives
from tflrun.ops.registry import lowering, operation


def _margins(node: Node, x: Array | View, amounts: Array) -> list[list[int]]:
    margins: list[list[int]] = amounts.tolist()
    whole = node.input(1).dtype.kind in "iu"
    if amounts.shape != (x.ndim, 2) or not whole or any(amount < 0 for amount in amounts.flat):
        raise mismatch_error(
            node, f"the padding {margins} does not fit a tensor of rank {x.ndim}", 1
        )
    return margins


@operation("PAD", "PADV2")
def pad(node: Node, x: Array, amounts: Array, value: Array | None = None) -> Array:
    margins = _margins(node, x, amounts)
    check_tensor(amounts.sum(axis=1) + x.shape, x.itemsize)
    if value is not None and value.dtype != x.dtype:
        raise ModelError(f"it cannot pad {x.dtype} with {value.dtype}")
    fill = zero_of(node) if value is None else value.item()
    return np.pad(x, margins, constant_values=fill) if margins else x


@lowering("PAD", "PADV2")
def lower_pad(
    build: Builder, node: Node, x: View, amounts: View, value: View | None = None
) -> View:
    margins = _margins(node, x, build.value(amounts))
    value = value or View.of(zero_of(node), x.dtype)
    padded = pad_and_dilate(build, x, margins, scalar(build, value))
    is_image = x.ndim == 4 and not any(is_free(*margin) for margin in margins)
    if is_image and not any(margins[0] + margins[3]) and padded != x and value.data is not None:
        build.borders[padded] = Border(x, (margins[1][0], margins[2][0]), value.data.item())
    return padded


@in_primitives("MIRROR_PAD")
def mirror_pad(build: Builder, node: Node, x: View, amounts: View) -> View:
    margins = _margins(node, x, build.value(amounts))
    repeats_edge = int(node.options["mode"])
    axes = list(zip(x.shape, margins, strict=True))
    if any(max(margin) > max(extent - 1 + repeats_edge, 0) for extent, margin in axes):
        raise mismatch_error(
            node, f"the padding {margins} is wider than {list(x.shape)} can mirror", 1
        )

    def reflected(index: Index, extent: int) -> Index:
        after = where(index < extent, index, 2 * extent - 2 + repeats_edge - index)
        return clamped(where(index < 0, -index - repeats_edge, after), 0, extent - 1)

    def element(at: Position) -> Expr:
        return x[[reflected(i - margin[0], n) for i, (n, margin) in zip(at, axes, strict=True)]]

    return build.map_like(x, tuple(extent + sum(margin) for extent, margin in axes), element)


@in_primitives("DILATE")
def dilate(build: Builder, node: Node, x: View, dilations: View, value: View) -> View:
    return pad_and_dilate(
        build, x, [(0, 0)] * x.ndim, scalar(build, value), build.integers(dilations)
    )


@in_primitives("STABLEHLO_PAD")
def stablehlo_pad(build: Builder, node: Node, x: View, value: View) -> View:
    low, high = node.options["edge_padding_low"], node.options["edge_padding_high"]
    dilations = [gap + 1 for gap in node.options["interior_padding"]]
    return pad_and_dilate(
        build, x, list(zip(low, high, strict=True)), scalar(build, value), dilations
    )
