"""Finds where a layer's operands have many zeros, and where they have few.

A ReLU sets about half of its results to zero. That is only a guess about speed: a backend that
skips them gives the same results for any input. Dense weights allow a backend to round each result
relative to its whole row of inputs, since that is about what a direct sum of them does.
"""

import numpy as np

from tflrun.backends.pages import release
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ir.types import FLOAT32, Array
from tflrun.ops.fused_activation import Activation

_RELUS = {"RELU", "RELU6", "RELU_0_TO_1"}
_KEEP_ZEROS = {"CONCATENATION", "PAD", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE"}
_LEAST_DENSE_WEIGHTS, _SAMPLED_ROWS, _SAMPLED_CHANNELS = 1 << 14, 16, 64
_NEGLIGIBLE, _LEAST_DENSITY = 1 / 16, 0.6
_ROUND_STEP = 2**-8  # products of its multiples can be exact


def mark_sparse_inputs(graph: Graph) -> None:
    """Set `sparse_input` on each float convolution that reads a ReLU's results."""
    rectified: set[Tensor | None] = set()
    for node in graph.nodes:
        if node.op == "CONV_2D" and node.input(0) in rectified:
            node.sparse_input = node.input(1).dtype == FLOAT32
        if _rectifies(node) or (node.op in _KEEP_ZEROS and not rectified.isdisjoint(node.inputs)):
            rectified.update(node.outputs)


def mark_dense_weights(graph: Graph) -> None:
    """Set `dense_weights` on each float pointwise layer whose weights look trained."""
    for node in graph.nodes:
        data = node.input(1).data if node.op in ("CONV_2D", "FULLY_CONNECTED") else None
        if data is not None and data.dtype == FLOAT32 and data.size >= _LEAST_DENSE_WEIGHTS:
            pointwise = data.size == len(data) * data.shape[-1]
            node.dense_weights = pointwise and _is_dense(data.reshape(len(data), -1))
            release(data)


def _is_dense(rows: Array) -> bool:
    """Judge by a sample. The weights of a filter bank or a selection are mostly negligible."""
    # The steps are odd, so that they do not skip every other row or channel.
    down, across = len(rows) // _SAMPLED_ROWS | 1, rows.shape[1] // _SAMPLED_CHANNELS | 1
    sample = np.abs(rows[::down, ::across])
    with np.errstate(all="ignore"):
        if np.array_equal(steps := sample / _ROUND_STEP, np.rint(steps)):
            return False
        for axis in (0, 1):  # a backend can scale whole channels and rows
            sample = sample / (sample.mean(axis, keepdims=True) + np.finfo(FLOAT32).tiny)
    return bool(np.mean(sample > _NEGLIGIBLE) > _LEAST_DENSITY)


def _rectifies(node: Node) -> bool:
    fused = node.options.get("fused_activation_function")
    return node.op in _RELUS or fused in (Activation.RELU, Activation.RELU6)
