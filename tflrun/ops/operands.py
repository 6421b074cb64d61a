"""Checks and conversions of operands that many families of operators share."""

import math

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, where
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import FLOAT16, FLOAT32, INT32
from tflrun.ir.view import View


def mismatch_error(node: Node, message: str, *deciding: int) -> Error:
    """Return the error for operands whose shapes or values are incompatible.

    It is an `InputError` if an input could be the cause, through a free axis or through the values
    of an operand at one of the `deciding` positions. Otherwise it is a `ModelError`.
    """
    free = any(t.free_axes or not t.has_rank for t in filter(None, node.inputs))
    given = any(node.input(position).data is None for position in deciding)
    return (InputError if free or given else ModelError)(message)


def axis_of(axis: int, rank: int) -> int:
    """Return an axis as a non-negative number, after checking its range."""
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def scalar(build: Builder, operand: View) -> Expr:
    """Load the only element of an operand of any rank."""
    return build.reshape(operand, ())[()]


def zero_of(node: Node) -> int:
    """Return the stored value that stands for a real zero in the node's output."""
    quantization, dtype = node.output.quantization, node.output.dtype
    if quantization is None or dtype.kind not in "iu":
        return 0
    if not np.iinfo(dtype).min <= quantization.zero_point <= np.iinfo(dtype).max:
        raise ModelError(f"its zero point {quantization.zero_point} does not fit {dtype}")
    return quantization.zero_point


def is_quantized(tensor: Tensor) -> bool:
    """Return whether a tensor's scale applies. Kernels ignore those on floats and int32."""
    narrow = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2
    return narrow and tensor.quantization is not None


def check_kind(tensor: Tensor, kinds: str) -> None:
    """Raise unless the tensor's type has one of these NumPy kinds."""
    if tensor.dtype.kind not in kinds:
        raise ModelError(f"it does not take {tensor.stored_as.lower() or tensor.dtype} operands")


def scales(node: Node) -> list[float]:
    """Return the scale of each operand, then that of the output."""
    tensors = [*map(node.input, range(len(node.inputs))), node.output]
    return [tensor.quantized.scale for tensor in tensors]


def power_of_two(scale: float) -> int | None:
    """Return the exponent of a scale that LiteRT accepts as a power of two, else None."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def centred(x: Expr, tensor: Tensor) -> Expr:
    """Subtract a tensor's zero point from a stored value, in int32."""
    return x.cast(INT32) - tensor.quantized.zero_point


def widened(x: Expr) -> Expr:
    """Widen float16 to float32. float16 is only a storage type."""
    return x.cast(FLOAT32) if x.dtype == FLOAT16 else x


def narrowed(node: Node, x: Expr) -> Expr:
    """Round a float32 result to the output's float16 or bfloat16, if it has such a type."""
    if x.dtype != FLOAT32:
        return x
    if node.output.stored_as == "BFLOAT16":
        bits = x.bitcast(INT32)
        nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) & -(2**16)
        return where(equal(x, x), nearest_even.bitcast(FLOAT32), x)
    return x.cast(FLOAT16) if node.output.dtype == FLOAT16 else x
