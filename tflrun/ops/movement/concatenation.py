"""Joining tensors along an axis, and taking them apart."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.evaluate import Formula
from tflrun.ir.expr import Expr
from tflrun.ir.functions import round_away
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32, UINT8
from tflrun.ir.view import View
from tflrun.ops.movement.parts import join, part
from tflrun.ops.operands import axis_of, mismatch_error
from tflrun.ops.primitives import in_primitives


def _rescaling(node: Node, position: int) -> Formula | None:
    """Return the formula that requantizes a uint8 operand to the output's scale, or None."""
    source, target = node.input(position).quantization, node.output.quantization
    if node.output.dtype.kind not in "iu" or not (source and target):
        return None
    if (source.scale, source.zero_point) == (target.scale, target.zero_point):
        return None
    if node.output.dtype != UINT8:
        if node.output.dtype.itemsize == 1:
            raise ModelError(f"operand {position} and the output are quantized differently")
        return None  # LiteRT copies wider integers as they are
    scale = np.float32(source.scale) * (np.float32(1) / np.float32(target.scale))
    bias = np.float32(-source.zero_point) * scale

    def rescale(x: Expr) -> Expr:
        return (round_away(x.cast(FLOAT32) * scale + bias) + target.zero_point).cast(UINT8)

    return rescale


@in_primitives("CONCATENATION")
def concatenation(build: Builder, node: Node, *operands: View) -> View:
    if node.options["fused_activation_function"]:
        raise ModelError("it cannot have a fused activation")
    parts = [
        build.apply(rescale, x) if (rescale := _rescaling(node, position)) else x
        for position, x in enumerate(x if x.ndim else x.expand(0) for x in operands)
    ]
    return _join(build, node, parts, axis_of(node.options["axis"], parts[0].ndim))


@in_primitives("PACK")
def pack(build: Builder, node: Node, *operands: View) -> View:
    axis = axis_of(node.options["axis"], operands[0].ndim + 1)
    return _join(build, node, [x.expand(axis) for x in operands], axis)


def _join(build: Builder, node: Node, parts: Sequence[View], axis: int) -> View:
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        shapes = ", ".join(str(list(x.shape)) for x in parts)
        raise mismatch_error(node, f"cannot join {shapes} along axis {axis}")
    return join(build, parts, axis)


def _split(x: View, axis: int, sizes: Sequence[int]) -> list[View]:
    starts = accumulate(sizes, initial=0)
    return [part(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@in_primitives("UNPACK")
def unpack(build: Builder, node: Node, x: View) -> list[View]:
    axis = axis_of(node.options["axis"], x.ndim)
    if x.shape[axis] != len(node.outputs):
        raise mismatch_error(
            node, f"axis {axis} of {list(x.shape)} is not {len(node.outputs)} long"
        )
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [build.reshape(part(x, axis, index, 1), shape) for index in range(x.shape[axis])]


@in_primitives("SPLIT")
def split(build: Builder, node: Node, along: View, x: View) -> list[View]:
    axis, count = axis_of(build.value(along).item(), x.ndim), len(node.outputs)
    if x.shape[axis] % count:
        raise mismatch_error(node, f"axis {axis} of {list(x.shape)} has no {count} equal parts", 0)
    return _split(x, axis, [x.shape[axis] // count] * count)


@in_primitives("SPLIT_V")
def split_unevenly(build: Builder, node: Node, x: View, lengths: View, along: View) -> list[View]:
    axis, wanted = axis_of(build.value(along).item(), x.ndim), build.integers(lengths)
    rest = x.shape[axis] - sum(size for size in wanted if size != -1)
    sizes = [rest if size == -1 else size for size in wanted]
    if sum(sizes) != x.shape[axis] or min(sizes) < 0 or wanted.count(-1) > 1:
        raise mismatch_error(node, f"cannot split axis {axis} of {list(x.shape)} into {wanted}", 1)
    return _split(x, axis, sizes)
