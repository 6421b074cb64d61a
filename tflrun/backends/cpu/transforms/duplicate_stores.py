"""Removes a tensor's original store where `pack_operands` added a recoded duplicate of it."""

from dataclasses import replace
from functools import partial

from tflrun.backends.cpu.transforms.recode import Recode
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.backends.cpu.transforms.rewriter import Context
from tflrun.ir.expr import Expr
from tflrun.ir.functions import where
from tflrun.ir.kernel import Segment, without_dead_stores
from tflrun.ir.view import Load, load, replace_loads


def drop_duplicate_stores(segment: Segment, context: Context) -> Segment:
    """Make other readers, such as a residual sum, decode the recoded copy; drop the original.

    An output, or an operand that a core reads as it is, must stay.
    """
    outputs = {view.buffer for view in segment.outputs}
    needed = outputs | {view.buffer for kernel in segment.kernels for view in kernel.operands}
    copies = {buffer: copy for buffer, copy in context.duplicates.items() if buffer not in needed}

    def decoded(read: Load) -> Expr:
        copy, recode = copies[read.payload]
        value = Recode(read.dtype, -recode.shift)(load(copy, read.address, read.mask))
        return where(read.mask, value, 0)

    kernels = []
    for kernel in segment.kernels:
        if swapped := copies.keys() & kernel.reads:
            kernel = kernel.with_expressions(partial(replace_loads, buffers=swapped, value=decoded))
        kernels.append(kernel)
    return replace(segment, kernels=without_dead_stores(kernels, {*outputs, FLAG_WORDS}))
