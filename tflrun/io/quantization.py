"""Between the integers that a quantized tensor stores and the real values that they stand for."""

from __future__ import annotations

import numpy as np

from tflrun.ir.quantization import Quantization
from tflrun.ir.types import Array
from tflrun.runtime.ports import Port


def quantization_of(port: Port) -> Quantization | None:
    """Files often leave a scale on a float tensor, where it means nothing."""
    return port.quantization if port.dtype.kind in "iu" else None


def dequantized(stored: Array, port: Port) -> Array:
    """Any other tensor's values are real already."""
    if (quantization := quantization_of(port)) is None:
        return stored
    scales, zero_points = _along_axis(quantization, len(port.shape))
    return np.asarray(scales * (stored.astype(np.float64) - zero_points), np.float32)


def quantized(real: Array, port: Port, quantization: Quantization) -> tuple[Array, float]:
    """As QUANTIZE rounds, with ties away from zero. Also gives the share that was clipped."""
    scales, zero_points = _along_axis(quantization, len(port.shape))
    limits = np.iinfo(port.dtype)
    with np.errstate(all="ignore"):
        steps = (real.astype(np.float32) / scales).astype(np.float64)
    exact = np.trunc(steps + np.copysign(0.5, steps)) + zero_points
    stored = np.clip(exact, limits.min, limits.max)
    # A range such as [-1, 1] is one step wider than its type, and loses nothing to speak of.
    clipped = np.count_nonzero(np.abs(exact - stored) > 1)
    return np.asarray(stored.astype(port.dtype)), float(clipped / max(real.size, 1))


def real_range(port: Port) -> tuple[float, float]:
    limits = np.iinfo(port.dtype)
    ends = [np.full([1] * len(port.shape), end) for end in (limits.min, limits.max)]
    return float(dequantized(ends[0], port).min()), float(dequantized(ends[1], port).max())


def _along_axis(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    """Scales and zero points, to broadcast against the tensor or a stack of them."""
    shape = () if quantization.per_tensor else (-1, *[1] * (rank - 1 - quantization.axis))
    scales, zero_points = quantization.scales.astype(np.float32), quantization.zero_points
    return scales.reshape(shape), zero_points.reshape(shape)
