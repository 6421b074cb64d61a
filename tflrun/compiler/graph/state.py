"""Rewrites variable tensors in single-assignment form, so that later passes see no mutation."""

from dataclasses import replace

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, StateSlot, Tensor
from tflrun.ir.types import STRING, Array
from tflrun.ops import operation_of


def expose_state(graph: Graph) -> None:
    """Give each update of a variable a new tensor, and make a state slot of the first and last."""
    latest: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        updated = [node.inputs[i] for i in operation_of(node).updated(node) if i < len(node.inputs)]
        node.inputs = tuple(tensor and latest.get(tensor, tensor) for tensor in node.inputs)
        for tensor in filter(None, updated):
            latest[tensor] = replace(tensor, data=None)
            node.outputs += (latest[tensor],)
    graph.outputs = tuple(latest.get(tensor, tensor) for tensor in graph.outputs)
    for tensor in graph.tensors:
        if tensor.variable and tensor not in graph.inputs:
            graph.state.append(StateSlot(tensor, tensor, latest.get(tensor, tensor), _zero(tensor)))
            tensor.data = None


def _zero(tensor: Tensor) -> Array:
    zero_point = tensor.quantization.zero_point if tensor.quantization else 0
    if tensor.dtype == STRING:
        raise ModelError(f"tensor {tensor.index} is a variable, but not of numbers")
    value = np.full(tensor.shape, np.int64(zero_point), tensor.dtype)
    value.flags.writeable = False
    return value
