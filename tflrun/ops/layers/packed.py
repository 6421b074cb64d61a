"""Lowers the uses of weights that stay packed, as a hybrid layer's or as an embedding's."""

from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.graph import Tensor
from tflrun.ir.packed import PackedProduct, row_sums
from tflrun.ir.types import FLOAT32, INT8, INT32
from tflrun.ir.view import View
from tflrun.ops.quant.hybrid import quantize_rows


def packed_product(
    build: Builder, x: View, w: View, weights: Tensor, asymmetric: bool
) -> View | None:
    """Lower a hybrid product of the rows of x, or return None if a `PackedProduct` cannot do it.

    Whole bytes with a scale for each row are left to `Contract`.
    """
    encoding, packed = weights.quantization, w.data
    if encoding is None or packed is None or not x.size:
        return None
    if (x.dtype, w.dtype) != (FLOAT32, INT8) or not (weights.packed_bits or encoding.block_size):
        return None
    scales = encoding.scales if encoding.block_size else None
    if scales is not None and encoding.zero_points.any():
        return None
    if not PackedProduct.takes(w.shape[0], w.shape[1], 0 if scales is None else scales.shape[1]):
        return None
    bits = weights.packed_bits or 8
    rows = build.once(quantize_rows, x, 1, asymmetric or scales is not None)
    core = PackedProduct(rows.values, w, bits, None if scales is None else View.of(scales))
    total = build.packed_product(core)
    if isinstance(rows.zero_point, View):
        sums = row_sums(packed, bits, scales)
        total = build.apply(lambda t, z, s: t - z.cast(t.dtype) * s, total, rows.zero_point, sums)
    if scales is not None:
        return build.apply(lambda t, scale: t * scale, total, rows.scale)
    by_row = encoding.scales.astype(FLOAT32).ravel()
    return build.apply(lambda t, a, b: t.cast(FLOAT32) * (a * b), total, rows.scale, by_row)


def unpacked_rows(build: Builder, rows: View, bits: int) -> View:
    """Emit the signed values that the bytes along the last axis hold."""
    shape = (*rows.shape, 8 // bits)

    def element(at: Position) -> Expr:
        on_top = rows[at[:-1]].cast(INT32) << (32 - bits - at[-1] * bits)
        return (on_top >> (32 - bits)).cast(INT8)

    return build.reshape(build.map(shape, INT8, element), (*shape[:-2], shape[-2] * shape[-1]))
