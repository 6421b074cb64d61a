"""A graph under construction, and the random sizes that keep it within budget."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..builder import SAME, VALID, Builder, fused
from ..ir import Shape, Tensor
from ..traced import TracedNet

MAX_SIDE, MAX_CHANNELS = 150, 129
# Budgets for one operator. LiteRT's reference kernels do some 300 million multiply-adds a second.
MAX_ELEMENTS, MAX_MULTIPLY_ADDS = 300_000, 25_000_000

# Fewer channels than a vector has lanes, or one beside a multiple of the lanes, leave remainders.
_FEW = (1, 2, 3, 3, 4, 5, 5, 6, 7, 7)
_NEAR_VECTORS = (8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129)


class Net(TracedNet):
    """A graph of large layers, with sizes drawn within the budgets."""

    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self.dtype = np.dtype(b.dtype if b.kind.scheme == "plain" else b.kind.activations).name
        self.maps: list[Tensor] = []  # the input, and the NHWC result of each block so far

    def chance(self, probability: float) -> bool:
        return bool(self.b.rng.random() < probability)

    def channels(self, most: int = MAX_CHANNELS) -> int:
        """A channel count of at most `most`, but at least 1."""
        most = max(1, min(most, MAX_CHANNELS))
        favoured = [
            n for n in self.b.pick(_FEW, _FEW, _NEAR_VECTORS, _NEAR_VECTORS, ()) if n <= most
        ]
        return self.b.pick(*favoured) if favoured else self.b.between(1, most)

    def outputs(self, positions: int, depth: int) -> int:
        """A channel count for a layer that sums `depth` products at each of `positions`."""
        return self.channels(min(MAX_ELEMENTS, MAX_MULTIPLY_ADDS // depth) // positions)

    def image(self) -> Shape:
        b = self.b
        batch, channels = b.pick(1, 1, 1, 1, 2, 3), self.channels()
        pixels = MAX_ELEMENTS // (batch * channels)
        first = b.between(1, b.pick(20, 60, MAX_SIDE, MAX_SIDE))
        second = b.between(1, min(b.pick(60, MAX_SIDE), pixels // first))
        return (batch, *b.sample([first, second]), channels)

    def clamp(self) -> dict[str, Any]:
        return fused(self.b.pick("none", "none", "none", "relu", "relu6", "relu_n1_to_1"))

    def window(self, x: Tensor, kernel: Shape, dilates: bool = False) -> dict[str, Any]:
        """The options of a sliding window. Padding is VALID only where the window fits."""
        b = self.b
        strides = b.pick(*[(1, 1)] * 5, (2, 2), (2, 2), (1, 2), (2, 1), (3, 3))
        dilation = b.pick(*[(1, 1)] * 6, (2, 2), (1, 3)) if dilates else (1, 1)
        fits = all((k - 1) * d < n for k, d, n in zip(kernel, dilation, x.shape[1:3], strict=True))
        options = {"stride_h": strides[0], "stride_w": strides[1], **self.clamp()}
        if dilates:
            options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
        return options | {"padding": VALID if fits and self.chance(0.35) else SAME}

    def weights(self, x: Tensor, shape: Shape, axis: int = 0) -> tuple[Tensor, Tensor]:
        """Weights and a bias that bring the result back to about unit size."""
        weights = self.b.weights(shape, axis)
        weights.value = weights.data / np.float32(magnitude(x))
        return weights, self.b.bias(x, weights)


def magnitude(x: Tensor) -> float:
    """The root mean square, but never so small that dividing by it would magnify rounding much."""
    return max(math.sqrt(np.mean(x.data**2)), 0.1)


def pixels(x: Tensor) -> int:
    return math.prod(x.shape[:3])
