"""Splits a deep contraction along its channels, so that each part's operands fit the cache."""

from dataclasses import replace

from tflrun.backends.cpu.microkernels.dots import choose_dot
from tflrun.backends.cpu.schedule import split
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import with_accumulator
from tflrun.backends.cpu.transforms.rewriter import Rewriter, is_plain_contraction, kernel_pass
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Contract, Kernel, Store, accumulator
from tflrun.ir.sizes import is_free
from tflrun.ir.types import FLOAT16, ceil_div
from tflrun.ir.view import View

_PANEL_VECTORS = 2
_GRAIN = 64  # channels


@kernel_pass
def split_depth(kernel: Kernel, out: Rewriter) -> Kernel:
    *earlier, last = _parts(kernel, out.target) if is_plain_contraction(kernel) else [kernel]
    for part in earlier:
        out.add("", part)
    return last


def _parts(kernel: Kernel, target: Target) -> list[Kernel]:
    """Split a contraction. Each part adds to the previous totals, and the last has the stores."""
    core = kernel.core
    assert isinstance(core, Contract)
    if is_free(core.depth, kernel.shape[-1]):
        return [kernel]
    dot, channels = choose_dot(core, target), core.x.shape[-1]
    panel = ceil_div(core.depth, dot.group) * _PANEL_VECTORS * target.vector_bytes
    # The cache must hold a band of x and two panels of weights. The number of pixels is ignored,
    # so that every batch size splits alike and can share the packed weights.
    crowded = panel > target.cache_bytes / 6
    crowded &= core.depth * kernel.shape[-1] * dot.x.itemsize > target.cache_bytes / 2
    if not crowded or core.sliding.taps > 1 or core.dtype == FLOAT16:
        return [kernel]
    at, total, parts = coordinates(kernel.shape), accumulator(core.dtype), []
    running = total
    for first, end in split(
        (0, ceil_div(channels, _GRAIN)), ceil_div(10 * panel, target.cache_bytes)
    ):
        x, w = (
            view.slice(*[slice(None)] * (view.ndim - 1), slice(first * _GRAIN, end * _GRAIN))
            for view in (core.x, core.w)
        )
        part = replace(core, x=x, w=w)
        if end * _GRAIN >= channels:
            parts.append(replace(with_accumulator(kernel, running), core=part))
        else:
            totals = View.new(kernel.shape, core.dtype)
            store = Store(totals.buffer, totals.layout.address(at), running)
            parts.append(Kernel(kernel.shape, (store,), part))
            running = total + totals[at]
    return parts
