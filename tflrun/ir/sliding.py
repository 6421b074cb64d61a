"""The geometry of a window that slides over the height and width of a feature map."""

from dataclasses import dataclass

from tflrun.ir.index import Index

Pair = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Sliding:
    """Tap t of output o reads input o * stride + t * dilation - padding, by (height, width)."""

    output: Pair
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def source(self, axis: int, output: Index, tap: Index) -> Index:
        return output * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis]

    def overhang(self, axis: int, extent: int) -> Pair:
        """Return how far the taps reach before and after an input of this extent."""
        reach = (self.output[axis] - 1) * self.stride[axis]
        reach += (self.size[axis] - 1) * self.dilation[axis] + 1
        return max(self.padding[axis], 0), max(reach - self.padding[axis] - extent, 0)
