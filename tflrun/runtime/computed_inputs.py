"""Makes a model compute one of its inputs from a smaller one.

A GPU is then sent less, and the host has less to prepare.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tflrun.ir.graph import Graph, Module, Node, Tensor
from tflrun.ir.types import BOOL, FLOAT32, INT32, UINT8, Array, DType, Shape
from tflrun.runtime.options import Normalization
from tflrun.runtime.ports import mask_values, ports

_NO_ACTIVATION = {"fused_activation_function": 0}
_ADDED = -1  # the index of an operator or a tensor that the file does not have


def take_pixels(module: Module, signature: str | None, normalization: Normalization) -> None:
    """Give the signature's only input the type uint8, and compute its floats from that."""
    subgraph = 0 if signature is None else module.signatures[signature].subgraph
    graph = module.graphs[subgraph]
    (pixels,) = graph.inputs
    real = _retype(graph, pixels, pixels.shape, UINT8)
    cast, centred = replace(real), replace(real)
    mean, std = (_constant(n, np.array(x, FLOAT32)) for n, x in normalization._asdict().items())
    graph.nodes[:0] = [
        Node("CAST", (pixels,), (cast,), index=_ADDED, subgraph=subgraph),
        Node("SUB", (cast, mean), (centred,), _NO_ACTIVATION, index=_ADDED, subgraph=subgraph),
        Node("DIV", (centred, std), (real,), _NO_ACTIVATION, index=_ADDED, subgraph=subgraph),
    ]


def take_last_keys(module: Module, masks: Iterable[tuple[str, str]]) -> None:
    """Make each causal mask, given by its signature and name, take the last key of each row."""
    found: dict[Tensor, int] = {}  # signatures may share a subgraph
    for signature, name in masks:
        chosen = module.signatures[signature]
        inputs = module.graphs[chosen.subgraph].inputs
        names = [port.name for port in ports(inputs, chosen.inputs, "input")]
        found[inputs[names.index(name)]] = chosen.subgraph
    for last, subgraph in found.items():
        graph = module.graphs[subgraph]
        mask = _retype(graph, last, (*last.shape[:-1], 1), INT32)
        keys = _constant("keys", np.arange(mask.shape[-1], dtype=INT32))
        visible = mask if mask.dtype == BOOL else replace(mask, dtype=BOOL)
        nodes = [Node("LESS_EQUAL", (keys, last), (visible,), index=_ADDED, subgraph=subgraph)]
        if visible is not mask:
            on, off = (_constant("mask", value) for value in mask_values(mask.dtype))
            operands = (visible, on, off)
            nodes.append(Node("SELECT_V2", operands, (mask,), index=_ADDED, subgraph=subgraph))
        graph.nodes[:0] = nodes


def _retype(graph: Graph, given: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Change an input, and return the tensor of its old type that its readers get in its place.

    The tensor itself stays the input, since signatures refer to it.
    """
    computed = replace(given, index=_ADDED, default=None)
    given.shape, given.dtype, given.quantization, given.default = shape, dtype, None, None
    for node in graph.nodes:
        node.inputs = tuple(computed if tensor is given else tensor for tensor in node.inputs)
    graph.outputs = tuple(computed if tensor is given else tensor for tensor in graph.outputs)
    return computed


def _constant(name: str, data: Array) -> Tensor:
    data.flags.writeable = False
    return Tensor(name, data.shape, data.dtype, data=data)
