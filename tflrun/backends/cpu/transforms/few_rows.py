"""Turns a product of few rows, with weights that change in every run, into a plain reduction.

Packing such weights, like a language model's cache of keys, would take longer than using them.
"""

import math
from dataclasses import replace

from tflrun.backends.cpu.transforms.operands import with_accumulator
from tflrun.backends.cpu.transforms.rewriter import Rewriter, is_plain_contraction, kernel_pass
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Contract, Kernel
from tflrun.ir.reduction import reduce
from tflrun.ir.sizes import hint
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32

_MOST_ROWS = 4


@kernel_pass
def reduce_few_rows(kernel: Kernel, out: Rewriter) -> Kernel:
    suits = is_plain_contraction(kernel) and _is_better_unpacked(kernel)
    return replace(_as_reduction(kernel), label="dot") if suits else kernel


def _is_better_unpacked(kernel: Kernel) -> bool:
    core = kernel.core
    assert isinstance(core, Contract)
    pointwise = core.sliding == Sliding((core.x.shape[-3], core.x.shape[-2]))
    floats = core.x.dtype == core.w.dtype == core.dtype == FLOAT32
    few = hint(math.prod(kernel.shape[-4:-1])) <= _MOST_ROWS
    return core.w.data is None and pointwise and floats and few


def _as_reduction(kernel: Kernel) -> Kernel:
    core = kernel.core
    assert isinstance(core, Contract)
    *pixel, output = coordinates(kernel.shape)

    def term(step: Index) -> Expr:
        return core.x[(*pixel, step)] * core.w[(*pixel[:-3], output, 0, 0, step)]

    return replace(with_accumulator(kernel, reduce("add", core.depth, term)), core=None)
