"""Attention and packed products as sketches, for each backend's tests."""

import numpy as np

from tflrun.ir.functions import exp
from tflrun.ir.packed import PackedProduct
from tflrun.ops.reduce_axes import reduce_axes

SWAP = (0, 2, 1)


def attend(sketch, q, k, v, bias=None, score=lambda s: s * 0.5):
    scores = sketch.apply(score, sketch.matmul(q, k))
    if bias is not None:
        scores = sketch.apply(lambda s, b: s + b, scores, sketch.given(bias))
    top = reduce_axes(sketch, "max", [-1], lambda s: s, scores)
    total = reduce_axes(sketch, "add", [-1], lambda s, top: exp(s - top), scores, top)
    shares = sketch.apply(lambda s, top, total: exp(s - top) * (1 / total), scores, top, total)
    return sketch.matmul(shares, v.transpose(SWAP))


def operands(sketch, rows, keys, depth, width, transposed=""):
    def made(name, count, extent):
        if name in transposed:
            return sketch.input((2, extent, count)).transpose(SWAP)
        return sketch.input((2, count, extent))

    return made("q", rows, depth), made("k", keys, depth), made("v", keys, width)


def window(rows, keys, first, last):
    """Each row sees one key further than the row before, but none sees the key `first + 2`."""
    key, row = np.arange(keys), np.arange(rows)[:, None]
    seen = (first + row <= key) & (key <= last + row) & (key != first + 2)
    return np.where(seen, key / keys, -1e38).astype("f4")


def product(sketch, rows, bits, blocks, depth, outputs=37):
    x, w = sketch.input((rows, depth), "int8"), sketch.weights((outputs, depth * bits // 8), "int8")
    scales = sketch.weights((outputs, blocks), "f4" if bits == 8 else "f2") if blocks else None
    total = sketch.packed_product(PackedProduct(x, w, bits, scales))
    return sketch.apply(lambda a, b: a + b, total, sketch.input(total.shape, total.dtype))
