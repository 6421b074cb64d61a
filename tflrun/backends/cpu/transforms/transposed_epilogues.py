"""Gives an epilogue that transposes a kernel of its own.

A core's vectors hold channels, so a channels-first tensor would be accessed an element at a time.
A map transposes small tiles in registers, and a cascade keeps the totals in the cache until then.
"""

from dataclasses import replace

from tflrun.backends.cpu.transforms.operands import with_accumulator
from tflrun.backends.cpu.transforms.rewriter import Rewriter, kernel_pass
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Contract, Kernel, Store, Window, accumulator
from tflrun.ir.sizes import hint
from tflrun.ir.view import View

_LEAST_EXTENT = 8  # of both axes, for tiles to fill most of a vector
_LEAST_ELEMENTS = 4096  # for the totals to be worth a kernel


@kernel_pass
def split_transposed_epilogues(kernel: Kernel, out: Rewriter) -> Kernel:
    core = kernel.core
    if not isinstance(core, Contract | Window) or hint(kernel.size) < _LEAST_ELEMENTS:
        return kernel
    addresses = [store.address for store in kernel.stores] + [x.address for x in kernel.loads]
    if not any(_is_transposed(address, kernel) for address in addresses):
        return kernel
    totals, at = View.new(kernel.shape, core.dtype), coordinates(kernel.shape)
    store = Store(totals.buffer, totals.layout.address(at), accumulator(core.dtype))
    out.add(kernel.label, replace(kernel, stores=(store,)))
    return replace(with_accumulator(kernel, totals[at]), core=None, label="transpose")


def _is_transposed(address: Index, kernel: Kernel) -> bool:
    """Return whether it is strided along the channels, and contiguous along another long axis."""
    *others, channel = (
        hint(address.stride(index) or 0) if hint(extent) >= _LEAST_EXTENT else 0
        for index, extent in zip(coordinates(kernel.shape), kernel.shape, strict=True)
    )
    return channel > 1 and 1 in others
