"""The geometry of a window that slides over the height and width of a feature map."""

from collections.abc import Sequence

from tflrun.classes import dataclass
from tflrun.ir.index import Index
from tflrun.ir.sizes import below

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
        return max(self.padding[axis], 0), max(self.reach(axis) - self.padding[axis] - extent, 0)

    def reach(self, axis: int) -> int:
        """Return how many positions the taps span, with the padding."""
        last_tap = (self.size[axis] - 1) * self.dilation[axis]
        return (self.output[axis] - 1) * self.stride[axis] + last_tap + 1

    def may_overhang(self, image: Sequence[int]) -> bool:
        """Return whether a tap can fall outside an input of this height and width."""
        return not all(
            below(before, 1) and below(self.reach(axis) - before, extent + 1)
            for axis, (before, extent) in enumerate(zip(self.padding, image, strict=True))
        )
