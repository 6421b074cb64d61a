"""The core for a matrix product whose integer weights stay as the file packs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Literal

import numpy as np

from tflrun.classes import dataclass
from tflrun.ir.expr import Expr
from tflrun.ir.quantization import unpack
from tflrun.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, Array, DType, Shape
from tflrun.ir.view import View

_CHUNK_BYTES = 1 << 20  # of weights that NumPy expands at once


@dataclass(frozen=True, slots=True)
class PackedProduct:
    """The sum of x * w over the depth, for signed weights of `bits` bits: 2, 4 or 8.

    x is int8 [rows, depth], and the kernel's shape ends in [rows, outputs]. w is a dense constant,
    int8 [outputs, depth * bits / 8], and each of its bytes holds consecutive weights, low bits
    first. Without `scales`, the result is an exact int32. `scales` is a dense, finite float16 or
    float32 constant, [outputs, blocks]. The result is then the float32 sum, in any order, of each
    block's exact sum times its scale. The sizes must be ones that `takes` accepts.
    """

    x: View
    w: View
    bits: int
    scales: View | None = None

    kind: ClassVar[Literal["packed"]] = "packed"
    operand_names: ClassVar[tuple[str, ...]] = ("x", "w", "scales")

    @staticmethod
    def takes(outputs: int, row_bytes: int, blocks: int = 0) -> bool:
        """Whether weights fill whole vectors, and any blocks are whole words that tile a vector."""
        block_bytes, rest = divmod(row_bytes, blocks) if blocks else (4, 0)
        whole_blocks = not rest and block_bytes >= 4 and block_bytes.bit_count() == 1
        return outputs >= 16 and row_bytes > 0 and row_bytes % 16 == 0 and whole_blocks

    @property
    def depth(self) -> int:
        return self.x.shape[-1]

    @property
    def blocks(self) -> int:
        return self.scales.shape[1] if self.scales else 0

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.scales else INT32

    def fits(self, shape: Shape) -> bool:
        """Whether its operands agree with each other, and with a kernel of this shape."""
        rows, (outputs, row_bytes) = self.x.shape[0], self.w.shape
        return (
            shape[-2:] == (rows, outputs)
            and math.prod(shape[:-2]) == 1
            and self.w.dtype == INT8
            and self.x.size * self.bits == rows * row_bytes * 8
            and all(view.layout.is_dense for view in (self.w, self.scales) if view)
            and self.takes(outputs, row_bytes, self.blocks)
        )

    def evaluate(self, read: Callable[[View], Array]) -> Array:
        x, packed = read(self.x), read(self.w)
        exact = not self.scales and self.depth << (self.bits + 6) <= 2**24  # in float32
        x = x.astype(FLOAT32 if exact else FLOAT64)
        parts = []
        for some in _chunks(packed):
            w = unpack(packed[some], self.bits).astype(x.dtype)
            if self.scales:
                w.reshape(len(w), self.blocks, -1)[...] *= read(self.scales)[some, :, None]
            parts.append(x @ w.T)
        total = np.concatenate(parts, axis=1)
        return (total if self.scales else total.astype(INT64)).astype(self.dtype)


def row_sums(packed: Array, bits: int, scales: Array | None = None) -> Array:
    """Return what a `PackedProduct` gives for a row of ones, without unpacking the weights.

    A weight is a weighted sum of its bits, so it is enough to count the ones in each bit plane.
    """
    blocks = 1 if scales is None else scales.shape[1]
    word = np.dtype(np.uint32 if packed.shape[1] // blocks % 8 else np.uint64)
    lowest = sum(1 << place for place in range(0, 8 * word.itemsize, bits))
    parts = []
    for some in _chunks(packed):
        words = packed[some].view(word)
        counts = [np.bitwise_count(words & (lowest << bit)).astype(INT16) for bit in range(bits)]
        sums = sum(count << bit for bit, count in enumerate(counts)) - (counts[-1] << bits)
        sums = np.einsum("rbw->rb", sums.reshape(len(words), blocks, -1), dtype=INT32)
        if scales is None:
            parts.append(sums[:, 0])
        else:
            parts.append(np.einsum("rb,rb->r", sums, scales[some], dtype=FLOAT64).astype(FLOAT32))
    return np.concatenate(parts)


def from_half_bits(bits: Expr) -> Expr:
    """Return the float32 value of a finite float16, given as an int16, without float16 support."""
    sign_and_fields = (bits.cast(INT32) << 13) & ~0x70000000
    return sign_and_fields.bitcast(FLOAT32) * 2.0**112  # the difference of the exponents' biases


def _chunks(packed: Array) -> Iterator[slice]:
    rows = max(_CHUNK_BYTES // packed.shape[1], 1)
    return (slice(first, first + rows) for first in range(0, len(packed), rows))
