"""The core for attention: two matrix products and the softmax between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Literal

import numpy as np

from tflrun.classes import dataclass
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, Array, DType, Shape, ceil_div
from tflrun.ir.view import View

LEAST_EXTENT = 4  # of the keys, the depth and the width


@dataclass(frozen=True, slots=True)
class Attention:
    """softmax(score(q @ k.T) + bias) @ v, in float32.

    q is [*groups, rows, depth], k is [*groups, keys, depth], v is [*groups, keys, width], and the
    kernel's shape is [*groups, rows, width]. They may have any strides. Heads that share their keys
    are rows of one group. score(s) is `scale` * s or, with a `cap`, `cap` * tanh(`scale` * s).

    `bias` is [*groups, rows, keys], contiguous along the keys and often broadcast along the rest.
    A key whose bias is -inf is *masked* for that row: its score is -inf, even if k holds NaN there.
    If all of a group's rows mask a key, its v has no effect either. If only some do, a NaN or an
    infinity in its v may reach those too. A row that masks every key gives NaN.

    `first` and `last` come with a bias, and are int32 [*groups, rows]. A row masks every key before
    `first` and after `last`, so a backend need not visit them. Both are valid positions, but `last`
    may be the smaller if the row masks every key.
    """

    q: View
    k: View
    v: View
    scale: float = 1
    cap: float = 0
    bias: View | None = None
    first: View | None = None
    last: View | None = None

    kind: ClassVar[Literal["attention"]] = "attention"
    operand_names: ClassVar[tuple[str, ...]] = ("q", "k", "v", "bias", "first", "last")
    dtype: ClassVar[DType] = FLOAT32

    @property
    def depth(self) -> int:
        """The multiply-adds for each result, if nothing is masked."""
        (keys, depth), width = self.k.shape[-2:], self.v.shape[-1]
        return ceil_div(keys * (depth + width), width)

    def fits(self, shape: Shape) -> bool:
        """Whether its operands agree with each other, and with a kernel of this shape."""
        (*groups, rows, width), (keys, depth) = shape, self.k.shape[-2:]
        matrices = (rows, depth), (keys, depth), (keys, width)
        wanted: list[tuple[Shape, DType]] = [(matrix, FLOAT32) for matrix in matrices]
        if self.bias:
            wanted += [((rows, keys), FLOAT32), ((rows,), INT32), ((rows,), INT32)]
        views = filter(None, (getattr(self, name) for name in self.operand_names))
        return (
            [(v.shape, v.dtype) for v in views] == [((*groups, *n), t) for n, t in wanted]
            and min(keys, depth, width) >= LEAST_EXTENT
            and (not self.bias or self.bias.layout.strides[-1] == 1)
        )

    def evaluate(self, read: Callable[[View], Array]) -> Array:
        q, k, v = (read(view).astype(FLOAT64) for view in (self.q, self.k, self.v))
        scores = q @ k.mT * self.scale
        if self.cap:
            scores = np.tanh(scores) * self.cap
        if self.bias:
            masked = read(self.bias) == -np.inf
            scores = np.where(masked, -np.inf, scores.astype(FLOAT32) + read(self.bias))
            v = np.where(masked.all(axis=-2)[..., None], 0, v)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=FLOAT64)
        return np.asarray(shares @ v / shares.sum(axis=-1, keepdims=True), FLOAT32)
