"""What the operators that move and index data share."""

import math

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, where
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import FLOAT16, FLOAT32, INT32
from tflrun.ir.view import View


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


def is_quantized(tensor: Tensor) -> bool:
    """Converters leave scales on floats and on int32 too, which kernels ignore."""
    narrow = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2
    return narrow and tensor.quantization is not None


def check_kind(tensor: Tensor, kinds: str) -> None:
    if tensor.dtype.kind not in kinds:
        raise ModelError(f"it does not take {tensor.stored_as.lower() or tensor.dtype} operands")


def scales(node: Node) -> list[float]:
    """Of each operand, then of the output."""
    tensors = [*map(node.input, range(len(node.inputs))), node.output]
    return [tensor.quantized.scale for tensor in tensors]


def power_of_two(scale: float) -> int | None:
    """The exponent of a scale that is near enough to a power of two for LiteRT."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def centred(x: Expr, tensor: Tensor) -> Expr:
    """A stored value as the int32 count of steps from zero."""
    return x.cast(INT32) - tensor.quantized.zero_point


def widened(x: Expr) -> Expr:
    """float16 is only a way to store numbers: the arithmetic is float32's."""
    return x.cast(FLOAT32) if x.dtype == FLOAT16 else x


def narrowed(node: Node, x: Expr) -> Expr:
    """A float32 result, rounded to what the output holds."""
    if x.dtype != FLOAT32:
        return x
    if node.output.stored_as == "BFLOAT16":
        bits = x.bitcast(INT32)
        nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) & -(2**16)
        return where(equal(x, x), nearest_even.bitcast(FLOAT32), x)
    return x.cast(FLOAT16) if node.output.dtype == FLOAT16 else x
