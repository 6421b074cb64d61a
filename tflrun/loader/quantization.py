"""Reads a tensor's quantization parameters."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Tensor
from tflrun.ir.quantization import Quantization
from tflrun.ir.types import FLOAT16, Array
from tflrun.loader.flatbuffer import Table, pick


class _Field(IntEnum):
    SCALE = 2
    ZERO_POINT = 3
    DETAILS_TYPE = 4
    DETAILS = 5
    AXIS = 6


class _Details(IntEnum):
    CUSTOM = 1
    BLOCKWISE = 2
    MULTI_AXIS = 3


class _DetailsField(IntEnum):
    SCALES = 0
    ZERO_POINTS = 1
    BLOCK_SIZE = 2
    BLOCK_SHAPE_OR_AXES = 3


def read_quantization(
    table: Table, tensor: Tensor, tensors: Sequence[Tensor]
) -> Quantization | None:
    """Read a tensor's scales and zero points. Newer kinds store them in other `tensors`."""
    kind, details = table.integer(_Field.DETAILS_TYPE, "B"), table.table(_Field.DETAILS)
    if not kind:
        scales = table.array(_Field.SCALE, np.float32)
        if not scales.size:
            return None
        zero_points = table.array(_Field.ZERO_POINT, np.int64)
        return _checked(_per_axis(tensor, scales, zero_points, table.integer(_Field.AXIS)), tensor)
    if details is None or kind not in (_Details.BLOCKWISE, _Details.MULTI_AXIS):
        name = "custom" if kind == _Details.CUSTOM else f"kind {kind} of"
        raise ModelError(f"{name} quantization is not supported")
    return _checked(_detailed(kind, details, tensor, tensors), tensor)


def _detailed(kind: int, details: Table, tensor: Tensor, tensors: Sequence[Tensor]) -> Quantization:
    holder = pick(tensors, details.integer(_DetailsField.SCALES), "tensor")
    stays_in_file = kind == _Details.BLOCKWISE and holder.dtype == FLOAT16
    scales = _numbers(holder, np.float16 if stays_in_file else np.float32)
    zero_points = np.zeros(1, np.int64)
    if (index := details.integer(_DetailsField.ZERO_POINTS)) != -1:
        zero_points = _numbers(pick(tensors, index, "tensor"), np.int64)
    block_size = details.integer(_DetailsField.BLOCK_SIZE)
    listed = details.integers(_DetailsField.BLOCK_SHAPE_OR_AXES)
    if kind == _Details.MULTI_AXIS:
        if block_size or len(listed) != 1:
            raise ModelError("multi-axis quantization is not supported")
        return _per_axis(tensor, scales, zero_points, listed[0])
    if listed and listed != (*[1] * (len(tensor.shape) - 1), block_size or listed[-1]):
        raise ModelError(f"the block_shape {list(listed)} is not supported")
    return _blockwise(tensor, scales, zero_points, listed[-1] if listed else block_size)


def _numbers(holder: Tensor, dtype: type[np.generic]) -> Array:
    if (values := holder.values) is None or holder.dtype.kind not in "iuf":
        raise ModelError(f"it is quantized by tensor {holder.index}, which has no numbers")
    with np.errstate(all="ignore"):
        numbers = values.astype(dtype, copy=False).ravel()
    if dtype is np.int64 and not np.array_equal(numbers, values.ravel()):
        raise ModelError("zero points that are not integers are not supported")
    return numbers


def _per_axis(tensor: Tensor, scales: Array, zero_points: Array, axis: int) -> Quantization:
    if zero_points.size <= 1:
        zero_points = np.full(scales.shape, zero_points.sum())
    # Some converters give a bias the axis of its weights.
    if len(tensor.shape) <= 1 or (scales.size == 1 and not 0 <= axis < len(tensor.shape)):
        axis = 0
    fits = scales.size == 1 or (axis >= 0 and tensor.shape[axis : axis + 1] == scales.shape)
    if not fits or zero_points.shape != scales.shape:
        raise ModelError(f"{scales.size} scales do not fit axis {axis} of {list(tensor.shape)}")
    return Quantization(scales, zero_points, axis)


def _blockwise(tensor: Tensor, scales: Array, zero_points: Array, block_size: int) -> Quantization:
    if not tensor.shape or block_size < 1 or tensor.shape[-1] % block_size:
        raise ModelError(f"blocks of {block_size} do not fit {list(tensor.shape)}")
    shape = (*tensor.shape[:-1], tensor.shape[-1] // block_size)
    if scales.size != np.prod(shape) or zero_points.size not in (1, scales.size):
        raise ModelError(f"{scales.size} scales do not fit its {list(shape)} blocks")
    zero_points = np.broadcast_to(zero_points, scales.shape)
    return Quantization(scales.reshape(shape), zero_points.reshape(shape), 0, block_size)


def _checked(quantization: Quantization, tensor: Tensor) -> Quantization | None:
    if tensor.stored_as.startswith("FLOAT8"):  # LiteRT takes their values as they are
        return None
    if tensor.dtype.kind in "iu":
        if not np.isfinite(quantization.scales).all():
            raise ModelError("a scale is not finite")
        # Kernels subtract a narrow type's zero point in 32 bits, and need room for that.
        bound, zero_points = 2**31 if tensor.dtype.itemsize > 2 else 2**16, quantization.zero_points
        if ((zero_points < -bound) | (zero_points >= bound)).any():
            raise ModelError(f"a zero point is far outside the range of {tensor.dtype}")
    return quantization
