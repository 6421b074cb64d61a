"""How a tensor's stored integers stand for real numbers."""

from dataclasses import dataclass

from tflrun.ir.types import Array


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point).

    Several scales run along `axis`. With a `block_size`, they have the tensor's own rank, and
    each covers that many elements of the last axis.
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
