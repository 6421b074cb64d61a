"""Measures how far one tensor is from another, over many runs."""

from __future__ import annotations

import math

import numpy as np

from tflrun.io.quantization import dequantized, quantization_of, real_range
from tflrun.ir.graph import Tensor
from tflrun.ir.types import FLOAT32, FLOAT64, Array, DType
from tflrun.runtime.ports import Port, ports

_CHUNK = 1 << 16  # elements; the several passes over a chunk then stay in the cache


class Noise:
    """Sums the first tensor's energy and that of the difference, and counts clipped values."""

    def __init__(self, first: Port, second: Port) -> None:
        self._ports = first, second
        self._signal = self._noise = 0.0
        self._clipped = self._count = 0
        # The quantized side, and the real values beyond which it must have clipped. A value at a
        # limit of its type was not always clipped: a ReLU rightly puts half of them there.
        self._side = next((i for i in (1, 0) if quantization_of(self._ports[i])), None)
        if self._side is not None and (quantization := self._ports[self._side].quantization):
            port = self._ports[self._side]
            (low, high), step = real_range(port), quantization.scale
            self._limits, self._beyond = np.iinfo(port.dtype), (low - step, high + step)

    @staticmethod
    def between(first: Tensor, second: Tensor) -> Noise:
        return Noise(*(ports([tensor], {}, "layer")[0] for tensor in (first, second)))

    @property
    def snr(self) -> float:
        """The signal-to-noise ratio, in decibels."""
        if self._noise == 0:
            return math.inf
        ratio = self._signal / self._noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    @property
    def saturation(self) -> float | None:
        """The share of the quantized tensor's values that were clipped."""
        return self._clipped / self._count if self._count else None

    def add(self, x: Array, y: Array) -> None:
        if x.shape != y.shape or x.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
            self._noise += 0 if np.array_equal(x, y) else math.inf
            return
        per_channel = any(p.quantization and not p.quantization.per_tensor for p in self._ports)
        with np.errstate(all="ignore"):
            if per_channel:
                self._add(x, y)
                return
            x, y = x.ravel(), y.ravel()
            for start in range(0, x.size, _CHUNK):
                self._add(x[start : start + _CHUNK], y[start : start + _CHUNK])

    def _add(self, *stored: Array) -> None:
        dtype = np.result_type(*stored, FLOAT32)
        x, y = real = [_real(a, p, dtype) for a, p in zip(stored, self._ports, strict=True)]
        signal, noise = _energy(x), _energy(x - y)
        if not math.isfinite(signal + noise) or signal < 1e-20:  # beyond float32's range, or NaN
            x, y = x.astype(FLOAT64), y.astype(FLOAT64)
            differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
            signal, noise = _energy(x[np.isfinite(x)]), _energy(x[differs] - y[differs])
        self._signal += signal
        self._noise += noise
        if self._side is not None:
            held, wanted = stored[self._side], real[1 - self._side]
            low, high = self._beyond
            below = np.count_nonzero((wanted < low) & (held == self._limits.min))
            above = np.count_nonzero((wanted > high) & (held == self._limits.max))
            self._clipped += int(below + above)
            self._count += held.size


def _real(stored: Array, port: Port, dtype: DType) -> Array:
    """Dequantize in `dtype`, which is several times as fast as through float64."""
    quantization = quantization_of(port)
    if quantization is None or not quantization.per_tensor:
        return dequantized(stored, port).astype(dtype, copy=False)
    real: Array = stored.astype(dtype)
    real -= quantization.zero_point
    real *= quantization.scale
    return real


def _energy(values: Array) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat))  # unlike `dot`, it wakes none of BLAS's threads
