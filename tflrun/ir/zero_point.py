"""Moves the input's zero point out of a quantized layer's inner loop."""

import math
from collections.abc import Callable, Sequence

from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, unravel
from tflrun.ir.reduction import reduce
from tflrun.ir.types import INT32, INT64, Shape
from tflrun.ir.view import View

EmitMap = Callable[[Shape, Callable[[Sequence[Index]], Expr]], View]


def zero_point_correction(
    w: View, summed_axes: int, x_zero: int, w_zero: int = 0, emit: EmitMap | None = None
) -> View:
    """Return the int32 that turns sum(x * (w - w_zero)) into sum((x - x_zero) * (w - w_zero)).

    Subtracting the zero point from each input would need 9 bits, and dot-product instructions take
    8. The difference is -x_zero * sum(w - w_zero), which depends only on the weights, and so can be
    added like a bias. Padding must then be filled with x_zero, not 0.

    The sum runs over the last `summed_axes` axes of w, and the result has the others. With `emit`,
    a kernel computes it. Without, NumPy does at once, and w must be a constant.
    """
    outputs, window = w.shape[:-summed_axes], w.shape[-summed_axes:]
    depth = math.prod(window)
    if emit is None:
        assert w.data is not None
        sums = w.data.sum(tuple(range(-summed_axes, 0)), INT32).astype(INT64)
        return View.of(((sums - w_zero * depth) * -x_zero).astype(INT32))

    def element(at: Sequence[Index]) -> Expr:
        def weight(step: Index) -> Expr:
            return w[(*at, *unravel(step, window))].cast(INT32) - w_zero

        return reduce("add", depth, weight) * -x_zero

    return emit(outputs, element)
