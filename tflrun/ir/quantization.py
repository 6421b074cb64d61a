"""The affine mapping from a tensor's stored integers to real numbers."""

from dataclasses import dataclass

import numpy as np

from tflrun.ir.types import Array, DType


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point).

    Several scales run along `axis`. With a `block_size`, they have the tensor's own rank, and
    each covers that many elements of the last axis. Those stay float16 if the file has them so.
    """

    scales: Array
    zero_points: Array
    axis: int = 0
    block_size: int = 0

    @property
    def scale(self) -> float:
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0])

    @property
    def per_tensor(self) -> bool:
        return self.scales.size == 1


def max_magnitude(dtype: DType, zero_point: int) -> int:
    """Return the largest |stored - zero_point| that an integer of this type can have."""
    limits = np.iinfo(dtype)
    return max(limits.max - zero_point, zero_point - limits.min)


def unpack(packed: Array, bits: int) -> Array:
    """Unpack the integers along the last axis, low bits first. Shifting back extends any sign."""
    fields = [(packed << (8 - bits - low)) >> (8 - bits) for low in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))
