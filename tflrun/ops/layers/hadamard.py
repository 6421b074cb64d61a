"""The rotation that a quantizer puts before 4-bit layers, to spread outliers over a row."""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32
from tflrun.ir.view import View
from tflrun.ops.primitives import in_primitives

_LARGEST_FACTOR = 32


@in_primitives("aeq.hadamard_rotation", custom=True)
def hadamard_rotation(build: Builder, node: Node, x: View) -> View:
    """Multiply each block of `hadamard_size` values by the orthonormal Hadamard matrix.

    That matrix is the Kronecker product of smaller ones, so a block is viewed as a tensor with an
    axis for each factor. Each step transforms the last axis, which then moves to the front.
    Like LiteRT, this ignores the option `random_binary_vector`.
    """
    size = node.options.get("hadamard_size")
    if not isinstance(size, int) or size < 1 or size & (size - 1):
        raise ModelError(f"its hadamard_size must be a power of 2, not {size!r}")
    if x.dtype != FLOAT32 or not x.ndim or x.shape[-1] % size:
        raise ModelError(f"it takes float32 rows of whole blocks of {size}")
    result, left = x, size
    while left > 1:
        factor = min(left, _LARGEST_FACTOR)
        rows = build.reshape(result, (x.size // factor, factor))
        product = _butterflies(build, rows) if build.for_gpu else _product(build, rows)
        blocks = build.reshape(product, (x.size // size, size // factor, factor))
        result, left = blocks.transpose((0, 2, 1)), left // factor
    return build.apply(lambda total: total * size**-0.5, build.reshape(result, x.shape))


def _product(build: Builder, rows: View) -> View:
    indices = np.arange(rows.shape[1])
    odd = np.bitwise_count(indices[:, None] & indices) % 2
    return build.matmul(rows, View.of(np.where(odd, -1, 1), FLOAT32))


def _butterflies(build: Builder, rows: View) -> View:
    """Add in pairs, which rounds as LiteRT does. Matrix units would lose the last two bits."""

    def element(at: Position) -> Expr:
        row, column = at
        sums = [rows[row, n] for n in range(rows.shape[1])]
        while len(sums) > 1:
            adds, pairs = column % 2 < 1, zip(sums[::2], sums[1::2], strict=True)
            sums, column = [a + where(adds, b, -b) for a, b in pairs], column // 2
        return sums[0]

    return build.map(rows.shape, FLOAT32, element)
