"""Pads the channels of a convolution's narrow input to four, as a network's first layer needs.

With three channels no two taps are aligned alike, so the matrix units' operands
would be loaded one element at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tflrun.backends.acl_cl.backend import OpenCL
from tflrun.backends.acl_cl.codegen import matrices
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Contract, Kernel, Segment, Store
from tflrun.ir.view import View

_CHANNELS = 4
_MANY_TAPS = 25  # from which even float32, loaded a word at a time, repays the padding


def pad_channels(segment: Segment, backend: OpenCL) -> Segment:
    if not backend.device.traits.has_warps:
        return segment
    halves = backend.precision == "float16"
    return replace(segment, kernels=[part for k in segment.kernels for part in _padded(k, halves)])


def _padded(kernel: Kernel, halves: bool) -> Iterator[Kernel]:
    core = kernel.core
    if not (
        isinstance(core, Contract)
        and core.x.shape[-1] == _CHANNELS - 1
        and core.sliding.taps > 1
        and (halves or core.x.dtype.itemsize < 4 or core.sliding.taps >= _MANY_TAPS)
        and (weights := core.w.data) is not None
        and matrices.takes(core)
    ):
        yield kernel
        return
    x = View.new((*core.x.shape[:-1], _CHANNELS), core.x.dtype)
    at = coordinates(x.shape)
    store = Store(x.buffer, x.layout.address(at), core.x.get(at, 0))
    yield Kernel(x.shape, (store,), None, kernel.nodes, "pad", kernel.origin)
    w = np.pad(weights, [*[(0, 0)] * (weights.ndim - 1), (0, 1)], constant_values=core.w_zero)
    yield replace(kernel, core=replace(core, x=x, w=View.of(w)))
