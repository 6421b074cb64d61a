"""What the operators that move and index data share."""

from collections.abc import Sequence

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import TRUE, Expr, Term
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.limits import check_tensor


def misfit(node: Node, message: str, *deciding: int) -> Error:
    """The error for operands that do not go together.

    It is the model's fault unless an input had a say, through a free axis or through the numbers
    in one of the `deciding` operands.
    """
    free = any(t.free_axes or not t.has_rank for t in filter(None, node.inputs))
    given = any(node.input(position).data is None for position in deciding)
    return (InputError if free or given else ModelError)(message)


def axis_of(axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def scalar(build: Builder, operand: View) -> Expr:
    """The one element of an operand of any rank."""
    return build.reshape(operand, ())[()]


def zero_of(node: Node) -> int:
    """How the output stores a real zero."""
    quantization, dtype = node.output.quantization, node.output.dtype
    if quantization is None or dtype.kind not in "iu":
        return 0
    if not np.iinfo(dtype).min <= quantization.zero_point <= np.iinfo(dtype).max:
        raise ModelError(f"its zero point {quantization.zero_point} does not fit {dtype}")
    return quantization.zero_point


def surround(
    build: Builder,
    x: View,
    margins: Sequence[Sequence[int]],
    fill: Term,
    dilations: Sequence[int] | None = None,
) -> View:
    """x with its elements `dilations` apart, in margins of `fill`. A negative margin crops."""
    steps = [1] * x.ndim if dilations is None else dilations
    if len(margins) != x.ndim or len(steps) != x.ndim or min(steps, default=1) < 1:
        raise ModelError(f"its padding or dilation does not fit a tensor of rank {x.ndim}")
    shape = [
        before + max((extent - 1) * step + 1, 0) + after
        for extent, step, (before, after) in zip(x.shape, steps, margins, strict=True)
    ]
    check_tensor(shape, x.dtype.itemsize)

    def element(at: Position) -> Expr:
        source, on_grid = [], TRUE
        for index, step, (before, _) in zip(at, steps, margins, strict=True):
            source.append((index - before) // step)
            on_grid &= (index - before) % step < 1
        return where(on_grid, x.get(source, fill), fill)

    unchanged = tuple(shape) == x.shape and not any(map(any, margins))
    return x if unchanged else build.map(shape, x.dtype, element)
