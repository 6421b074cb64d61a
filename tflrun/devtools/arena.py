"""Plans the arena of a model's activations as TFLite Micro does, to tell whether it would fit.

TFLite Micro runs the file's operators one by one, with no folding, fusion or in-place update. So
this reads the graph as the file has it, and not as tflrun's passes leave it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tflrun.compiler.graph.calls import callees
from tflrun.ir.graph import Module, Node, Tensor

_ALIGNMENT = 16


class Arena(NamedTuple):
    """`peak` is the operator during which most bytes are live. Gaps can make `size` larger."""

    size: int
    peak: Node | None


@dataclass
class _Lifetime:
    """A buffer, and the first and last times at which it is live. An unused one has only -1."""

    size: int
    first: int = -1
    last: int = -1


def plan_arena(module: Module) -> Arena:
    """Plan the arena of a module that no graph pass has changed."""
    timeline = _Timeline(module)
    timeline.walk(0)
    buffers = [buffer for buffer in (*timeline.tensors.values(), *timeline.scratch) if buffer.size]
    live = np.zeros(timeline.now + 1, np.int64)
    for buffer in buffers:
        live[max(buffer.first, 0) : buffer.last + 1] += buffer.size
    peak = max(timeline.nodes, key=live.__getitem__, default=-1)
    return Arena(_packed_size(buffers), timeline.nodes.get(peak))


class _Timeline:
    """Finds each buffer's lifetime. Time advances with each operator, and each subgraph entered."""

    def __init__(self, module: Module) -> None:
        self._graphs = module.graphs
        self._walked: set[int] = set()
        self.now = 0
        self.nodes: dict[int, Node] = {}  # by time
        self.scratch: list[_Lifetime] = []
        self.tensors = {
            tensor: _Lifetime(_aligned(math.prod(tensor.shape) * tensor.dtype.itemsize))
            for graph in module.graphs
            for tensor in graph.tensors
            if tensor.data is None and not tensor.variable and tensor.stored_as != "RESOURCE"
        }

    def walk(self, subgraph: int) -> None:
        graph = self._graphs[subgraph]
        if subgraph in self._walked:  # walking it for every call could take exponential time
            self._use(graph.tensors)
            return
        self._walked.add(subgraph)
        self._use(graph.inputs)
        for node in graph.nodes:
            self.now += 1
            self.nodes[self.now] = node
            self._use(node.outputs)
            self.scratch += [_Lifetime(_aligned(n), self.now, self.now) for n in _scratch(node)]
            for callee in callees(node):
                self.now += 1
                self.walk(callee)
            self._use([*filter(None, node.inputs), *node.outputs])
        self._use(graph.outputs)

    def _use(self, tensors: Sequence[Tensor]) -> None:
        for lifetime in filter(None, map(self.tensors.get, tensors)):
            if lifetime.first < 0:
                lifetime.first = self.now
            lifetime.last = self.now


def _packed_size(buffers: Sequence[_Lifetime]) -> int:
    """Put each buffer at the lowest offset that is free while it lives, and return the top.

    The largest goes first and, among equals, the last in the file. Another order packs differently.
    """
    ordered = sorted(buffers, key=lambda buffer: buffer.size)[::-1]
    table = np.array([(b.size, b.first, b.last) for b in ordered], np.int64).reshape(-1, 3)
    (sizes, firsts, lasts), offsets = table.T, np.zeros(len(table), np.int64)
    for placed, buffer in enumerate(ordered):
        live = np.flatnonzero((firsts[:placed] <= buffer.last) & (lasts[:placed] >= buffer.first))
        offset = 0
        for start, size in sorted(zip(offsets[live].tolist(), sizes[live].tolist(), strict=True)):
            if start - offset >= buffer.size:
                break
            offset = max(offset, start + size)
        offsets[placed] = offset
    return int((offsets + sizes).max(initial=0))


def _scratch(node: Node) -> Iterator[int]:
    """Yield the sizes of the scratch buffers that TFLite Micro's reference kernel asks for."""
    operands = list(filter(None, node.inputs))
    if node.custom or not operands or not node.outputs:
        return
    result, elements = node.output, math.prod(node.output.shape)
    quantized = result.stored_as in ("INT8", "INT16")
    match node.op:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED":  # int4 weights are unpacked
            yield from (math.prod(t.shape) for t in operands if t.stored_as == "INT4")
        case "TRANSPOSE_CONV" if quantized:  # accumulators: int32 for int8, and int64 for int16
            yield elements * 4 * result.dtype.itemsize
        case "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ALL":
            if quantized and node.op in ("MEAN", "SUM"):
                yield elements * 4
            yield from (4 * len(operands[0].shape), 4 * math.prod(operands[-1].shape))
        case "SVDF":  # a sum for each filter of each sample and, if quantized, for each result
            yield 4 * math.prod((*operands[0].shape[:1], *node.input(1).shape[:1]))
            yield 4 * elements * quantized
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":  # four gates, each like the cell state
            cell = node.input(19)
            yield from [math.prod(cell.shape) * cell.dtype.itemsize] * 4


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
