"""Finds the convolutions that may gain by skipping the zeros in their input.

A ReLU sets about half of its results to zero. This is only a guess about speed: a backend that acts
on it gives the same results for any input.
"""

import numpy as np

from tflrun.backends.pages import release
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ir.types import FLOAT32
from tflrun.ops.fused_activation import Activation

_RELUS = {"RELU", "RELU6", "RELU_0_TO_1"}
_KEEP_ZEROS = {"CONCATENATION", "PAD", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE"}


def mark_sparse_inputs(graph: Graph) -> None:
    """Set `sparse_input` on each float convolution that reads a ReLU's results."""
    rectified: set[Tensor | None] = set()
    for node in graph.nodes:
        if node.op == "CONV_2D" and node.input(0) in rectified:
            node.sparse_input = _is_finite(node.input(1))  # 0 times infinity must still give NaN
        if _rectifies(node) or (node.op in _KEEP_ZEROS and not rectified.isdisjoint(node.inputs)):
            rectified.update(node.outputs)


def _rectifies(node: Node) -> bool:
    # A residual sum has a shortcut that is positive already, so its ReLU clears few results.
    residual = node.op == "ADD" and all(each and each.data is None for each in node.inputs)
    fused = node.options.get("fused_activation_function") in (Activation.RELU, Activation.RELU6)
    return node.op in _RELUS or (fused and not residual)


def _is_finite(weights: Tensor) -> bool:
    data = weights.data
    if data is None or data.dtype != FLOAT32:
        return False
    finite = bool(np.isfinite(data).all())
    release(data)  # or the whole file would be resident while the model compiles
    return finite
