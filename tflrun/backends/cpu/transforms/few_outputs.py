"""Fills the vectors of a convolution that has few outputs, such as a network's last.

Neighbouring pixels become further outputs of one wider filter, which holds a shifted copy of the
weights for each. The zeros between them would spread an infinity or a NaN, so a run that
meets one is repeated with direct convolution.
"""

from collections.abc import Sequence
from dataclasses import replace

from tflrun.backends.cpu.executable import Variant
from tflrun.backends.cpu.microkernels.dots import choose_dot
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import element_or, stores_at
from tflrun.backends.cpu.transforms.retry_flags import retry_unless_finite
from tflrun.backends.cpu.transforms.rewriter import Rewriter, is_plain_contraction, kernel_pass
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Contract, Kernel, accumulator
from tflrun.ir.sizes import hint, is_free
from tflrun.ir.types import ceil_div

_MOST_WORK_LEFT = 0.6
_LEAST_FREE_VECTORS = 64  # in a line, or a shorter one would soon not hold a register tile


@kernel_pass
def widen_few_outputs(kernel: Kernel, out: Rewriter) -> Kernel:
    if not is_plain_contraction(kernel) or out.context.variant is Variant.DIRECT:
        return kernel
    pixels = _pixels_per_vector(kernel, out.target)
    return _with_pixels_as_outputs(kernel, pixels, out) if pixels > 1 else kernel


def _pixels_per_vector(kernel: Kernel, target: Target) -> int:
    """Return how many pixels should share a vector: 1, unless more would clearly save work."""
    core = kernel.core
    assert isinstance(core, Contract)
    sliding, width = core.sliding, core.sliding.output[1]
    if core.w.data is None or sliding.dilation[1] != 1:
        return 1
    pixels = min(choose_dot(core, target).lanes(target) // kernel.shape[-1], hint(width))
    if pixels < 2 or (is_free(width) and hint(width) < _LEAST_FREE_VECTORS * pixels):
        return 1
    taps = sliding.size[1]
    return pixels if _widened(core, pixels) <= _MOST_WORK_LEFT * taps * pixels else 1


def _with_pixels_as_outputs(kernel: Kernel, pixels: int, out: Rewriter) -> Kernel:
    core = kernel.core
    assert isinstance(core, Contract)
    (*leading, width, outputs), sliding = kernel.shape, core.sliding

    def weight(at: Sequence[Index]) -> Expr:
        *group, lane, row, column, channel = at
        column -= lane // outputs * sliding.stride[1]
        return element_or(core.w, (*group, lane % outputs, row, column, channel), core.w_zero)

    shape = (*leading, ceil_div(width, pixels), pixels * outputs)
    size, stride = (sliding.size[0], _widened(core, pixels)), sliding.stride
    w = out.map("widen", (*shape[:-4], shape[-1], *size, core.x.shape[-1]), weight)
    output = (shape[-3], shape[-2])
    wide = replace(sliding, output=output, size=size, stride=(stride[0], stride[1] * pixels))
    (*at, x, lane), total = coordinates(shape), accumulator(core.dtype)
    stores = stores_at(kernel, (*at, x * pixels + lane // outputs, lane % outputs), total)
    if core.dtype.kind == "f":
        stores.append(retry_unless_finite(total))
    widened = replace(core, w=w, sliding=wide)
    return Kernel(shape, tuple(stores), widened, kernel.nodes, f"{pixels} pixels")


def _widened(core: Contract, pixels: int) -> int:
    return core.sliding.size[1] + (pixels - 1) * core.sliding.stride[1]
