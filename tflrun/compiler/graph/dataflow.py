"""Checks that every tensor is written once, before it is read, and in a supported type."""

import math

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Tensor

# The loader widens constants of these types exactly, but no operator rounds its result to them.
_ONLY_CONSTANTS = ("FLOAT8_E4M3FN", "FLOAT8_E5M2", "VARIANT")


def check_dataflow(graph: Graph) -> None:
    """Check a graph's reads and writes, and clear the stored data of every computed tensor."""
    written = {*graph.inputs, *(slot.before for slot in graph.state)}
    constants: set[Tensor] = set()
    for tensor in set(graph.inputs):
        tensor.default, tensor.data = tensor.data, None

    def read(tensor: Tensor, reader: object) -> None:
        if tensor in written:
            return
        constants.add(tensor)
        if tensor.data is not None:
            return
        if math.prod(tensor.shape):
            raise ModelError(f"{reader} reads tensor {tensor.index}, which nothing has written")
        # An empty constant stores no bytes, so in the file it looks like a computed tensor.
        tensor.data = np.empty(tensor.shape, tensor.dtype)

    for node in graph.nodes:
        for tensor in filter(None, node.inputs):
            read(tensor, node)
        for tensor in node.outputs:
            if tensor in written or tensor in constants:
                raise ModelError(f"{node} writes tensor {tensor.index}, which has a value already")
            written.add(tensor)
            tensor.data = None
    for tensor in graph.outputs:
        read(tensor, "an output")
    if odd := sorted((t.index, t.stored_as) for t in written if t.stored_as in _ONLY_CONSTANTS):
        raise ModelError("tensor {} is computed as {}, which is not supported".format(*odd[0]))
