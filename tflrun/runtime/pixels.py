"""Makes a model take a picture's bytes, and normalize them itself.

A GPU is then sent a quarter as much, and the host has no floats to compute.
"""

from dataclasses import replace

import numpy as np

from tflrun.ir.graph import Module, Node, Tensor
from tflrun.ir.types import FLOAT32, UINT8
from tflrun.runtime.options import Normalization

_NO_ACTIVATION = {"fused_activation_function": 0}
_ADDED = -1  # the index of an operator that the file does not have


def take_pixels(module: Module, signature: str | None, normalization: Normalization) -> None:
    """Give the signature's only input the type uint8, and compute its floats from that."""
    subgraph = 0 if signature is None else module.signatures[signature].subgraph
    graph = module.graphs[subgraph]
    (pixels,) = graph.inputs
    cast, centred, real = (replace(pixels, index=_ADDED, default=None) for _ in range(3))
    # The tensor itself stays the input, since signatures refer to it.
    pixels.dtype, pixels.quantization, pixels.default = UINT8, None, None
    for node in graph.nodes:
        node.inputs = tuple(real if tensor is pixels else tensor for tensor in node.inputs)
    graph.outputs = tuple(real if tensor is pixels else tensor for tensor in graph.outputs)
    mean, std = _constant("mean", normalization.mean), _constant("std", normalization.std)
    graph.nodes[:0] = [
        Node("CAST", (pixels,), (cast,), index=_ADDED, subgraph=subgraph),
        Node("SUB", (cast, mean), (centred,), _NO_ACTIVATION, index=_ADDED, subgraph=subgraph),
        Node("DIV", (centred, std), (real,), _NO_ACTIVATION, index=_ADDED, subgraph=subgraph),
    ]


def _constant(name: str, values: object) -> Tensor:
    data = np.array(values, FLOAT32)
    data.flags.writeable = False
    return Tensor(name, data.shape, FLOAT32, data=data)
