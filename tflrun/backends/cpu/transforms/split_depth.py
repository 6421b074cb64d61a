"""Cuts a deep contraction into passes over parts of its channels, so that each fits the cache."""

import math
from dataclasses import replace

from tflrun.backends.cpu.microkernels.dots import choose_dot
from tflrun.backends.cpu.schedule import split
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import with_accumulator
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Contract, Kernel, Store, accumulator
from tflrun.ir.types import FLOAT16, ceil_div
from tflrun.ir.view import View

_PANEL_VECTORS = 2
_GRAIN = 64  # channels


def in_passes(kernel: Kernel, target: Target) -> list[Kernel]:
    """Each pass adds to the totals of the one before, and the last has the kernel's stores."""
    core = kernel.core
    assert isinstance(core, Contract)
    dot, channels = choose_dot(core, target), core.x.shape[-1]
    panel = ceil_div(core.depth, dot.group) * _PANEL_VECTORS * target.vector_bytes
    x_bytes = math.prod(core.x.shape[-4:]) * dot.x.itemsize
    # The cache must hold x, or a good band of it, beside one panel and the next.
    crowded = x_bytes + 2 * panel > 0.7 * target.cache_bytes and panel > target.cache_bytes / 6
    crowded &= core.depth * kernel.shape[-1] * dot.w.itemsize > target.cache_bytes / 2
    if not crowded or core.sliding.taps > 1 or core.dtype == FLOAT16 or x_bytes < panel / 2:
        return [kernel]
    at, total, passes = coordinates(kernel.shape), accumulator(core.dtype), []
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
            passes.append(replace(with_accumulator(kernel, running), core=part))
        else:
            totals = View.new(kernel.shape, core.dtype)
            store = Store(totals.buffer, totals.layout.address(at), running)
            passes.append(Kernel(kernel.shape, (store,), part))
            running = total + totals[at]
    return passes
