"""Products whose input may have a zero point that only a run knows, as in a hybrid layer.

Taking the zero point off the input would widen it to 16 bits, and lose the byte dot products. So it
is taken off the sums.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.sizes import hint
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import DType
from tflrun.ir.view import View
from tflrun.ops.quant.hybrid import ZeroPoint, centred, without_zero_point

# Takes (x, w, dtype, x_zero, w_zero), as `Builder.matmul` does. Its last axis is the channels.
Product = Callable[[View, View, DType, ZeroPoint, int], View]

_MOST_PADDED = 16  # times the input's size; a wide dilation can ask for far more


def matrix_product(
    build: Builder, matmul: Callable[[View, View, DType, int, int], View]
) -> Product:
    """Extend a product with w as [..., outputs, depth] to run-time zero points."""

    def product(x: View, w: View, dtype: DType, x_zero: ZeroPoint, w_zero: int) -> View:
        if isinstance(x_zero, View):
            return without_zero_point(build, matmul(x, w, dtype, 0, 0), x_zero, w)
        return matmul(x, w, dtype, x_zero, w_zero)

    return product


def convolution(build: Builder, sliding: Sliding) -> Product:
    """Extend `Builder.contract` to a run-time zero point for each image."""

    def product(x: View, w: View, dtype: DType, x_zero: ZeroPoint, w_zero: int) -> View:
        if not isinstance(x_zero, View):
            return build.contract(x, w, sliding, dtype, x_zero, w_zero)
        inside, image = sliding, x.shape[-3:-1]
        if sliding.may_overhang(image):
            reach = sliding.reach(0), sliding.reach(1)
            if hint(math.prod(reach)) > _MOST_PADDED * hint(math.prod(image)):
                return build.contract(centred(build, x, x_zero), w, sliding, dtype)
            x, inside = _padded(build, x, x_zero, sliding), replace(sliding, padding=(0, 0))
        matrix = build.reshape(w, (*w.shape[:-3], math.prod(w.shape[-3:]))).expand(-4, -3)
        return without_zero_point(build, build.contract(x, w, inside, dtype), x_zero, matrix)

    return product


def _padded(build: Builder, x: View, zero_points: View, sliding: Sliding) -> View:
    """Return all that the taps reach, with each image's zero point as its padding."""
    top, left = sliding.padding

    def element(at: Position) -> Expr:
        *leading, row, column, channel = at
        fill = zero_points[leading[-1], 0, 0, 0].cast(x.dtype)
        return x.get((*leading, row - top, column - left, channel), fill)

    shape = (*x.shape[:-3], sliding.reach(0), sliding.reach(1), x.shape[-1])
    return build.map(shape, x.dtype, element)
