"""Estimates whether a model runs faster on a GPU or on the CPU, for the backend `auto`.

The estimate matters only for a small model, whose time on a GPU is all transfers and barriers. Its
constants are fitted to published models on an H200 and a Xeon.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from tflrun.errors import BackendError

if TYPE_CHECKING:
    from tflrun.ir.graph import Node

_LOOKUPS = ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "EMBEDDING_LOOKUP_SPARSE")
# In microseconds. A core takes these for a million multiply-adds, or for as many results of layers.
_MULTIPLY_ADDS, _VNNI_BYTES, _AMX_BYTES, _RESULTS = 13, 5, 2, 230
_SHARED_LAYER = 2  # threads add this for each layer, and gain the square root of their number
_GPU_RUN, _GPU_LAYER, _GPU_OPERATOR = 31, 2, 0.2


class Workload(NamedTuple):
    """Rough counts for the declared shapes. A layer is an operator with weights."""

    multiply_adds: int  # apart from the next
    byte_products: int  # multiply-adds that a dot product of bytes can do
    results: int  # elements that layers give
    layers: int  # one that quantizes its input first counts twice
    operators: int
    depthwise: int = 0  # the layers that a GPU may compute together with the one before

    @staticmethod
    def of(nodes: Iterable[Node]) -> Workload:
        return Workload(*map(sum, zip((0,) * 6, *map(_count, nodes), strict=True)))

    def suits_gpu(self, threads: int) -> bool:
        on_gpu = _GPU_RUN + _GPU_OPERATOR * self.operators
        on_gpu += _GPU_LAYER * (self.layers - self.depthwise)
        # One core's time at which the CPU ties. It uses its threads only where they gain.
        spare = 1e6 * max(on_gpu, (on_gpu - _SHARED_LAYER * self.layers) * math.sqrt(threads))
        spare -= _MULTIPLY_ADDS * self.multiply_adds + _RESULTS * self.results
        if not _AMX_BYTES * self.byte_products <= spare <= _MULTIPLY_ADDS * self.byte_products:
            return spare < _AMX_BYTES * self.byte_products  # without asking, which may load LLVM
        return spare < _byte_cost() * self.byte_products


def _count(node: Node) -> Workload:
    """Count each element of the output once for each weight that goes into it."""
    shape = node.output.shape if node.outputs else ()
    size = math.prod(shape)
    constants = [t for t in node.inputs if t and t.data is not None and len(t.shape) > 1]
    weights = max(constants, key=lambda tensor: math.prod(tensor.shape), default=None)
    is_index = weights and weights.dtype.kind == "i" and weights.dtype.itemsize > 2
    if not (shape and weights) or is_index or node.op in _LOOKUPS:
        return Workload(size, 0, 0, 0, 1)
    products = size * max(math.prod(weights.shape) // max(shape[-1], 1), 1)
    has_bytes, output = weights.dtype.itemsize == 1, node.output.dtype
    is_depthwise = node.op == "DEPTHWISE_CONV_2D"
    is_dot = has_bytes and output.itemsize != 2 and not is_depthwise
    layers = 1 + (has_bytes and output.kind == "f")
    fused = int(is_depthwise and layers == 1)
    return Workload(products * (not is_dot), products * is_dot, size, layers, 1, fused)


def _byte_cost() -> int:
    from tflrun.backends.cpu.host import host_target

    try:
        target = host_target()
    except BackendError:
        return _MULTIPLY_ADDS
    return _AMX_BYTES if target.amx else _VNNI_BYTES if target.byte_dot else _MULTIPLY_ADDS
