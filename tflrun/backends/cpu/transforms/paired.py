"""Winograd's inner product, which trades a third of a float product's multiplications for sums.

    x0 w0 + x1 w1  =  (x0 + w1) (x1 + w0)  -  x0 x1  -  w0 w1

The last two terms depend on one operand each, so a row of x or of w needs them only once. That
gains where the processor has adders beside its multipliers. Of each *triple* of channels, two are
paired and the third is multiplied as usual, which keeps both kinds of unit busy.

A sum loses the digits of its smaller term, so the operands are *balanced* first. Each channel of w
is divided by its size, and that of x is multiplied by it. Each row of both is then divided by its
norm. With dense weights, results are then as accurate as direct ones. A run in which a norm is out
of range, as with an infinity or a NaN, is repeated with direct products.
"""

import math
from dataclasses import replace

from tflrun.backends.cpu.cost_model import BALANCING_CYCLES, TRIPLE, choose_paired_tile
from tflrun.backends.cpu.schedule import MEMORY_BYTES_PER_CYCLE, overlapped, spill_cycles
from tflrun.backends.cpu.transforms.operands import has_dense_channels, odd_pitch, read_pixels
from tflrun.backends.cpu.transforms.packing import MANY_PIXELS, Paired, direct_cycles, is_shared
from tflrun.backends.cpu.transforms.retry_flags import retry_unless_finite
from tflrun.backends.cpu.transforms.rewriter import Context, Rewriter, kernel_pass
from tflrun.classes import dataclass
from tflrun.ir.index import coordinates, dense_strides
from tflrun.ir.kernel import Contract, Kernel, Store, Window, accumulator
from tflrun.ir.layout import Layout
from tflrun.ir.sizes import hint, is_free
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, Shape, ceil_div, round_up
from tflrun.ir.view import View

_LEAST_CYCLES = 200_000  # a cheaper layer is not worth compiling a longer loop
_LEAST_GAIN = 1.17


@dataclass(frozen=True, slots=True)
class Measure(Window):
    """The size of each channel of x, [1, 1, row, channel], as the mean of its magnitudes.

    The kernel's first store takes the channel's factor for activations, and its second that for
    weights. Their signs alternate, or the corrections of a positive x would dwarf the totals.
    """


@dataclass(frozen=True, slots=True)
class Balance(Window):
    """Each row of x, [1, line, row, channel], times the factors w, and divided by its norm.

    Zeros complete the last triple. One more then holds the norm, the row's correction, and zero.
    """


@kernel_pass
def pair_channels(kernel: Kernel, out: Rewriter) -> Kernel:
    core = kernel.core
    if not (isinstance(core, Contract) and _may_pair(core, out.context)):
        return kernel
    if not _gains(kernel, core, out.context):
        return kernel
    x, w = _as_lines(read_pixels(core.x, core.sliding)), _as_lines(core.w)
    if x is None or w is None:
        return kernel
    x_factors, w_factors = _channel_factors(w, out)
    w = _balanced(w, w_factors, core.w.shape[:-1], out, checked=False)
    x = _balanced(x, x_factors, kernel.shape[:-1], out, checked=True)
    return replace(kernel, core=Paired(x, w, Sliding(core.sliding.output), FLOAT32))


def _may_pair(core: Contract, context: Context) -> bool:
    return (
        context.target.has_adders
        and context.variant.allows_winograd
        and core.dense_weights
        and core.x.dtype == core.w.dtype == core.dtype == FLOAT32
        and core.x.ndim == 4
        and not core.w.layout.has_free_sizes
        and core.sliding.taps == 1
        and core.sliding.padding == (0, 0)
        and not core.sliding.may_overhang(core.x.shape[-3:-1])
        and has_dense_channels(core.x)
        and has_dense_channels(core.w)
    )


def _gains(kernel: Kernel, core: Contract, context: Context) -> bool:
    """Estimate whether pairing is clearly faster. It changes bits, so threads must not count."""
    target, outputs, depth = context.target, kernel.shape[-1], core.depth
    # Shapes share the packed weights only if all of them choose alike.
    varies = (context.several_signatures or context.free_axes) and is_shared(core.w, context)
    pixels = MANY_PIXELS if varies else hint(math.prod(kernel.shape[:-1]))
    direct = direct_cycles(core, pixels, target)
    if direct < _LEAST_CYCLES:
        return False
    fetching = depth * outputs * FLOAT32.itemsize / MEMORY_BYTES_PER_CYCLE
    paired = choose_paired_tile(pixels, outputs, ceil_div(depth, TRIPLE), target).cycles
    x_bytes = pixels * depth * FLOAT32.itemsize
    balancing = x_bytes / target.vector_bytes * BALANCING_CYCLES + spill_cycles(x_bytes, target)
    return overlapped(direct, fetching) >= _LEAST_GAIN * (overlapped(paired, fetching) + balancing)


def _as_lines(operand: View) -> View | None:
    """Return it as [1, line, row, channel], with as few lines as its strides allow."""
    batch, height, width, channels = operand.shape
    layout = operand.layout.reshaped((1, 1, batch * height * width, channels))
    if layout is None and not operand.layout.has_free_sizes:
        layout = operand.layout.reshaped((1, batch * height, width, channels))
    usable = layout and not is_free(layout.offset, layout.strides[2])
    return View(operand.buffer, layout) if layout and usable else None


def _channel_factors(w: View, out: Rewriter) -> list[View]:
    """Add the kernel that measures w, and return the factors for x and for w."""
    _, _, outputs, channels = w.shape
    factors = [View.new((1, 1, 1, channels), FLOAT32) for _ in range(2)]
    core = Measure(w, None, Sliding((1, 1), (1, outputs)), FLOAT32)
    out.add("measure", Kernel(factors[0].shape, tuple(map(_store_in, factors)), core))
    return factors


def _balanced(rows: View, factors: View, leading: Shape, out: Rewriter, checked: bool) -> View:
    """Add the kernel that balances each row, and return its result with these `leading` axes."""
    _, lines, count, channels = rows.shape
    length = round_up(channels, TRIPLE) + TRIPLE
    result = View.new((1, lines, count, pitch := odd_pitch(length, FLOAT32)), FLOAT32)
    stores = (_store_in(result), *[retry_unless_finite(accumulator(FLOAT32))] * checked)
    core = Balance(rows, factors, Sliding((lines, count)), FLOAT32)
    out.add("balance", Kernel(result.shape, stores, core))
    return View(result.buffer, Layout((*leading, length), dense_strides((*leading, pitch))))


def _store_in(result: View) -> Store:
    address = result.layout.address(coordinates(result.shape))
    return Store(result.buffer, address, accumulator(FLOAT32))
