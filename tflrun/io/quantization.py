"""Converts between a quantized tensor's stored integers and the real values they stand for."""

from __future__ import annotations

import numpy as np

from tflrun.ir.quantization import Quantization
from tflrun.ir.types import Array
from tflrun.runtime.ports import Port


def quantization_of(port: Port) -> Quantization | None:
    """Return an integer port's quantization. Files often leave a meaningless one on floats."""
    return port.quantization if port.dtype.kind in "iu" else None


def dequantized(stored: Array, port: Port) -> Array:
    """Return the real values. A tensor that is not quantized is returned as it is."""
    if (quantization := quantization_of(port)) is None:
        return stored
    scales, zero_points = _along_axis(quantization, len(port.shape))
    return np.asarray(scales * (stored.astype(np.float64) - zero_points), np.float32)


def quantized(real: Array, port: Port, quantization: Quantization) -> tuple[Array, float]:
    """Quantize as QUANTIZE does, with ties away from zero. Also return the fraction clipped."""
    scales, zero_points = _along_axis(quantization, len(port.shape))
    limits = np.iinfo(port.dtype)
    with np.errstate(all="ignore"):
        steps = (real.astype(np.float32) / scales).astype(np.float64)
    exact = np.trunc(steps + np.copysign(0.5, steps)) + zero_points
    stored = np.clip(exact, limits.min, limits.max)
    # A range such as [-1, 1] is one step wider than its type, so one step does not count.
    clipped = np.count_nonzero(np.abs(exact - stored) > 1)
    return np.asarray(stored.astype(port.dtype)), float(clipped / max(real.size, 1))


def real_range(port: Port) -> tuple[float, float]:
    limits = np.iinfo(port.dtype)
    ends = [np.full([1] * len(port.shape), end) for end in (limits.min, limits.max)]
    return float(dequantized(ends[0], port).min()), float(dequantized(ends[1], port).max())


def _along_axis(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    """Shape the scales and zero points to broadcast against the tensor or a chunk of them."""
    shape = () if quantization.per_tensor else (-1, *[1] * (rank - 1 - quantization.axis))
    scales, zero_points = quantization.scales.astype(np.float32), quantization.zero_points
    return scales.reshape(shape), zero_points.reshape(shape)
