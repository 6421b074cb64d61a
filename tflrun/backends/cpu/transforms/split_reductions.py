"""Splits a long reduction in two stages, so that it fills vectors and threads.

A group norm reduces a few neighbouring channels of every pixel, and an image may have only a few
channels in all. Neither its results nor its steps fill a vector with contiguous elements, so the
first stage keeps *columns* of consecutive steps apart. A tensor's range or an image's mean has too
few rows for the threads, so the first stage cuts them into *parts*. Neither depends on the number
of threads, and so no sum does.
"""

import math
from dataclasses import replace

from tflrun.backends.cpu.transforms.rewriter import Rewriter, kernel_pass
from tflrun.ir.kernel import Kernel
from tflrun.ir.long_reductions import (
    in_memory,
    in_two_stages,
    stepping_address,
    steps_are_adjacent,
    with_reductions,
)
from tflrun.ir.reduction import Reduction, reductions
from tflrun.ir.types import Shape

_LEAST_TERMS = 1 << 14  # in all rows, for the partial results to be worth a kernel
_LEAST_STEPS = 16  # that are left in the first stage
_PARTS, _LEAST_PARTS, _MOST_PARTS = 16, 7, 32
_LEAST_EXTENT_FOR_PARTS = 1024
_WIDEST, _WIDEST_OF_ONE_ROW = 48, 512  # columns
_LANES = 16


@kernel_pass
def split_long_reductions(kernel: Kernel, out: Rewriter) -> Kernel:
    if kernel.kind != "reduce" or kernel.has_free_sizes:
        return kernel
    while True:
        found = reductions(kernel.expressions)
        plans = {each: plan for each in found if (plan := _plan(each, kernel.shape))}
        if not plans:
            return kernel
        first, (rows, parts, columns) = next(iter(plans.items()))
        alike = [first]  # these share a pass over the operand, as a minimum and a maximum do
        for each in list(plans)[1:]:
            if (plans[each], each.extent) == (plans[first], first.extent) and not each.body.reduces:
                alike.append(each)
        partials, totals = in_two_stages(alike, rows, parts, columns)
        out.add("parts" if columns == 1 else "columns", replace(partials, nodes=kernel.nodes))
        if kernel.size == math.prod(rows) and len(alike) == len(found):
            return with_reductions(kernel, dict(zip(alike, totals, strict=True)))
        stored, loads = in_memory(totals, rows)
        out.add("totals", replace(stored, nodes=kernel.nodes))
        kernel = with_reductions(kernel, dict(zip(alike, loads, strict=True)))


def _plan(reduction: Reduction, shape: Shape) -> tuple[Shape, int, int] | None:
    """Return the shape of a reduction's results, its parts and its columns, if it needs any."""
    rows = tuple(n if f"i{axis}" in reduction.variables else 1 for axis, n in enumerate(shape))
    count, extent = math.prod(rows), reduction.extent
    if count * extent < _LEAST_TERMS:
        return None
    columns = _columns(reduction, _WIDEST if count > 1 else _WIDEST_OF_ONE_ROW)
    columns = columns if columns <= extent // _LEAST_STEPS else 1
    tasks = count if steps_are_adjacent(reduction) and columns == 1 else count // _LANES
    is_long = extent >= max(_LEAST_EXTENT_FOR_PARTS, columns * _PARTS * _LEAST_STEPS)
    parts = _parts(extent // columns) if is_long and tasks < _PARTS else 1
    return (rows, parts, columns) if parts * columns > 1 else None


def _columns(reduction: Reduction, widest: int) -> int:
    """Return how many consecutive steps to keep apart: a divisor of their number, or 1."""
    address = stepping_address(reduction)
    for term, weight in address.terms.items():
        if term.op == "modulo" and term.args[0] is reduction.step and weight == 1:
            fits = term.payload <= widest and reduction.extent % term.payload == 0
            return int(term.payload) if fits else 1
    channels = address.stride(reduction.step) or 0
    if not 1 < channels < _LANES:
        return 1
    divisors = (width for width in range(1, _WIDEST) if reduction.extent % width == 0)
    return max(divisors, key=lambda width: (width * channels % _LANES == 0, width))


def _parts(steps: int) -> int:
    """Prefer equal parts, which need no mask, and an even number, which two threads can share."""
    divisors = [n for n in range(_LEAST_PARTS, _MOST_PARTS + 1) if steps % n == 0]
    return min(divisors, key=lambda n: (n % 2, n < _PARTS, abs(n - _PARTS)), default=_PARTS)
