"""Splits a long reduction over narrow columns in two, so that it reads whole vectors.

A group norm reduces a few neighbouring channels of every pixel, and an image may have only a few
channels in all. Neither the results nor the steps then fill a vector with contiguous elements. So a
first kernel keeps `width` consecutive steps apart, as an axis beside those of the results:

    partial[group, j] = sum over q of x[q * width + j, group]      total[group] = sum over j
"""

import math
from collections.abc import Sequence

from tflrun.backends.cpu.transforms.rewriter import Rewriter, kernel_pass
from tflrun.ir.expr import Expr, rewrite, substitute, walk
from tflrun.ir.index import Index, coordinate, coordinates, positioned
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import STEP, Reduction, reduce
from tflrun.ir.view import Load

_LEAST_TERMS = 1 << 14  # in all, for the partial results to be worth a kernel
_LEAST_STEPS = 16  # that are left in the first kernel
_WIDEST = 48
_LANES = 16


@kernel_pass
def split_narrow_columns(kernel: Kernel, out: Rewriter) -> Kernel:
    if kernel.kind != "reduce" or kernel.has_free_sizes:
        return kernel

    def split(part: Expr) -> Expr:
        if not isinstance(part, Reduction):
            return part
        rows = [n if f"i{axis}" in part.variables else 1 for axis, n in enumerate(kernel.shape)]
        stepping = walk([part.body], lambda expr: STEP in expr.variables)
        address = next((expr.address for expr in stepping if isinstance(expr, Load)), None)
        if address is None or math.prod(rows) * part.extent < _LEAST_TERMS:
            return part
        width = _width(address, part)
        worthwhile = 1 < width <= part.extent // _LEAST_STEPS
        return _in_two_stages(part, address, (*rows, width), out) if worthwhile else part

    return kernel.with_expressions(lambda roots: rewrite(roots, split, lambda e: e.reduces))


def _width(address: Index, part: Reduction) -> int:
    """Return how many consecutive steps to keep apart: a divisor of their number, or 1."""
    for term, weight in address.terms.items():
        if term.op == "modulo" and term.args[0] is part.step and weight == 1:
            narrow = term.payload <= _WIDEST and part.extent % term.payload == 0
            return int(term.payload) if narrow else 1
    channels = address.stride(part.step) or 0
    if not 1 < channels < _LANES:
        return 1
    divisors = (width for width in range(1, _WIDEST) if part.extent % width == 0)
    return max(divisors, key=lambda width: (width * channels % _LANES == 0, width))


def _in_two_stages(part: Reduction, address: Index, shape: tuple[int, ...], out: Rewriter) -> Expr:
    """Add the kernel for the partial results, whose axes are `shape` in the operand's order."""
    width, at = shape[-1], coordinates(shape)
    steps, place = part.extent // width, coordinate("place", width)
    step = coordinate(STEP, steps) * width + place
    body, source = substitute([part.body, address], {STEP: step})
    assert isinstance(source, Index)
    strides = [abs(source.stride(index) or 0) for index in (*at[:-1], place)]
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])

    def element(position: Sequence[Index]) -> Expr:
        *row, within = (position[order.index(axis)] for axis in range(len(shape)))
        (moved,) = substitute([body], positioned(row) | {"place": within})
        return reduce(part.combine, steps, lambda _: moved)

    partials = out.map("columns", tuple(shape[axis] for axis in order), element).untranspose(order)
    return reduce(part.combine, width, lambda step: partials[(*at[:-1], step)])
