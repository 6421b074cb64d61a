"""Estimates whether a model runs faster on a GPU or on the CPU, for the backend `auto`.

The estimate matters only for a small model, whose time on a GPU is all transfers and barriers. Its
constants are fitted to published models on an H200 and a Xeon.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from tflrun.errors import BackendError

if TYPE_CHECKING:
    from tflrun.ir.graph import Module, Node

# A layer has one of these in its name.
_LAYERS = ("CONV", "FULLY_CONNECTED", "MATMUL", "LSTM", "RNN", "SVDF", "COMPOSITE", "MOE")
_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SLICE", "STRIDED_SLICE", "SPLIT", "UNPACK")
# In microseconds. A core takes these for a million multiply-adds, or for as many results.
_MULTIPLY_ADDS, _VNNI_BYTES, _AMX_BYTES, _RESULTS, _OTHER_RESULTS = 13, 5, 2, 230, 100
_RESULTS_PER_TRANSFER = 2  # other results that a core gives while an element crosses the bus
_SHARED_LAYER = 1.6  # threads add this for each layer, and gain the square root of their number
_GPU_RUN, _GPU_LAYER, _GPU_OPERATOR = 31, 2, 0.2


class Workload(NamedTuple):
    """Rough counts for the declared shapes. A layer is an operator with weights."""

    multiply_adds: int  # apart from the next
    byte_products: int  # multiply-adds that a dot product of bytes can do
    results: int  # elements that layers give
    layers: int  # one that quantizes its input first counts twice
    operators: int
    depthwise: int = 0  # the layers that a GPU may compute together with the one before
    other_results: int = 0  # elements that other operators give, less what a GPU's transfers cost

    @staticmethod
    def of(module: Module, subgraph: int) -> Workload:
        """Count all subgraphs, and the inputs and outputs of this one."""
        counts = (_count(node) for graph in module.graphs for node in graph.nodes)
        total = Workload(*map(sum, zip((0,) * len(Workload._fields), *counts, strict=True)))
        entry = module.graphs[subgraph]
        moved = sum(math.prod(tensor.shape) for tensor in (*entry.inputs, *entry.outputs))
        others = max(total.other_results - _RESULTS_PER_TRANSFER * moved, 0)
        return total._replace(other_results=others)

    def suits_gpu(self, threads: int) -> bool:
        on_gpu = _GPU_RUN + _GPU_OPERATOR * self.operators
        on_gpu += _GPU_LAYER * (self.layers - self.depthwise)
        # One core's time at which the CPU ties. It uses its threads only where they gain.
        spare = 1e6 * max(on_gpu, (on_gpu - _SHARED_LAYER * self.layers) * math.sqrt(threads))
        spare -= _MULTIPLY_ADDS * self.multiply_adds + _RESULTS * self.results
        spare -= _OTHER_RESULTS * self.other_results
        if not _AMX_BYTES * self.byte_products <= spare <= _MULTIPLY_ADDS * self.byte_products:
            return spare < _AMX_BYTES * self.byte_products  # without asking, which may load LLVM
        return spare < _byte_cost() * self.byte_products


def _count(node: Node) -> Workload:
    """Count each element of the output once for each weight that goes into it."""
    shape = node.output.shape if node.outputs else ()
    size = math.prod(shape)
    constants = [t for t in node.inputs if t and t.data is not None and len(t.shape) > 1]
    weights = max(constants, key=lambda tensor: math.prod(tensor.shape), default=None)
    products = 0
    if node.op == "BATCH_MATMUL" and node.inputs and (left := node.inputs[0]):
        products = size * math.prod(left.shape[-2:]) // max(math.prod(shape[-2:-1]), 1)
    if not (shape and weights and any(word in node.op.upper() for word in _LAYERS)):
        return Workload(products, 0, 0, 0, 1, other_results=size * (node.op not in _VIEWS))
    products = products or size * max(math.prod(weights.shape) // max(shape[-1], 1), 1)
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
