"""Finds the convolutions whose results must not carry Winograd's noise.

Direct convolution gives exactly 0 for a window of zeros, whole numbers for whole numbers, and equal
results for equal windows. Winograd adds about 1e-6 of a tile's largest input to each result. Most
operators pass that on as a small error. A step (FLOOR) or a pole (RSQRT) turns it into a large one.

A forward pass finds the values that stay clear of zero. A backward pass then propagates each
consumer's need to its producers, across subgraphs and state.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum

import numpy as np

from tflrun.compiler.graph.calls import callees
from tflrun.compiler.graph.signs import Sign, signs
from tflrun.ir.graph import Graph, Module, Node, Tensor
from tflrun.ir.types import Array
from tflrun.ops import operation_of


class Need(IntEnum):
    """What a consumer needs to be exact in a tensor. Each level includes those before it."""

    NOTHING = 0
    ZERO_VECTORS = 1  # a norm scales a vector of noise up to length 1
    VALUES = 2  # a step or a pole lies at a value such as 0 or a whole number
    TIES = 3  # elements are compared with each other


_CONVOLUTIONS = {
    "CONV_2D", "CONV_3D", "CONV_3D_TRANSPOSE", "TRANSPOSE_CONV", "Convolution2DTransposeBias",
}  # fmt: skip
_STEPS = {
    "ATAN2", "CEIL", "FAKE_QUANT", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN",
    "TFLite_Detection_PostProcess",
}  # fmt: skip
_COMPARISONS = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
_RANKINGS = {"ARG_MAX", "ARG_MIN", "TOPK_V2", "UNIQUE"}
_KEEP_CHANNELS = {
    "LOGISTIC", "LOG_SOFTMAX", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX",
    "SQUEEZE",
}  # fmt: skip
_STEEP_GAIN = 1e4  # a constant factor that makes noise visible, as in tanh(1e6 * x)
_MIN_BIAS = 1e-4  # well above the noise
_ROUND_STEP = 2**-8  # sums of its multiples are exact, so they can land exactly on a step

# A tensor, or something that carries tensors between graphs or runs.
_Place = Hashable
_RESOURCE_VARIABLES = "resource variables"


def mark_noise_sensitive(module: Module) -> None:
    """Set `noise_sensitive` on each float convolution that feeds a step or a pole."""
    nodes = [node for graph in module.graphs for node in graph.nodes]
    convolutions = [n for n in nodes if n.op in _CONVOLUTIONS and any(map(_is_float, n.outputs))]
    if not convolutions:
        return
    producers = {tensor: node for node in nodes for tensor in node.outputs}
    known = signs(nodes)
    pending: list[tuple[_Place, Need]] = [
        (tensor, need)
        for n in nodes
        for tensor, need in _operand_needs(n, known, producers)
        if need
    ]
    if not pending:
        return
    sources: dict[_Place, list[_Place]] = defaultdict(list)
    for graph in module.graphs:
        for source, result in _flows(graph, module):
            sources[result].append(source)

    needs: dict[_Place, Need] = defaultdict(lambda: Need.NOTHING)
    while pending:
        place, need = pending.pop()
        if need > needs[place]:
            needs[place] = need
            producer = producers.get(place) if isinstance(place, Tensor) else None
            if need == Need.VALUES and producer and _is_difference(producer):
                need = Need.TIES
            if need == Need.TIES or not (producer and _is_trained(producer)):
                pending += [(source, need) for source in sources[place]]
    for node in convolutions:
        if need := needs[node.output]:
            node.noise_sensitive = need > Need.ZERO_VECTORS or not _is_trained(node)


def _operand_needs(
    node: Node, known: dict[Tensor, Sign], producers: dict[Tensor, Node]
) -> list[tuple[Tensor, Need]]:
    """Return what an operator itself needs of its computed float operands."""
    operands, operation = _computed(node.inputs), operation_of(node)
    if not operands or operation.shapes_only or operation.steers:
        return []

    def pole_at_zero(tensors: Sequence[Tensor | None]) -> list[tuple[Tensor, Need]]:
        by_sign = {
            Sign.CLEAR: Need.NOTHING,
            Sign.SQUARES: Need.ZERO_VECTORS,
            Sign.NORM: Need.ZERO_VECTORS,
        }
        return [(t, by_sign.get(known.get(t, Sign.ANY), Need.VALUES)) for t in _computed(tensors)]

    constants = [t.data for t in node.inputs if t and t.data is not None]
    need = Need.NOTHING
    if node.op in ("SQRT", "RSQRT", "LOG"):
        return pole_at_zero(node.inputs)
    if node.op == "POW":
        if (exponent := _constant(node, 1)) is not None:
            smooth = np.all((exponent >= 0) & (exponent == np.rint(exponent)))
            return [] if smooth else pole_at_zero(node.inputs)
        need = Need.VALUES
    elif node.op == "DIV":
        if (divisor := _constant(node, 1)) is None:
            return pole_at_zero(node.inputs[1:])
        need = Need.VALUES if np.any(np.abs(divisor) <= 1 / _STEEP_GAIN) else Need.NOTHING
    elif node.op in ("MUL", "STABLEHLO_MULTIPLY"):
        steep = any(_is_steep(factor) for factor in constants)
        need = Need.VALUES if steep else Need.NOTHING
    elif node.op in ("L2_NORMALIZATION", "LOCAL_RESPONSE_NORMALIZATION"):
        need = Need.ZERO_VECTORS
    elif node.op in _RANKINGS:
        need = Need.VALUES if _ranks_classes(node, producers) else Need.TIES
    elif node.op in _COMPARISONS:
        need = Need.VALUES if constants else Need.TIES
    elif node.op in _STEPS or not all(tensor.dtype.kind in "fc" for tensor in node.outputs):
        need = Need.VALUES
    elif node.custom and node.op not in _CONVOLUTIONS:
        need = Need.TIES  # a custom operator may do anything
    return [(tensor, need) for tensor in operands]


def _flows(graph: Graph, module: Module) -> Iterator[tuple[_Place, _Place]]:
    """Yield each (source, result) pair along which noise can pass."""
    for slot in graph.state:
        yield from ((slot.after, ("state", slot.key)), (("state", slot.key), slot.before))
    for node in graph.nodes:
        operation = operation_of(node)
        if operation.forwards is not None and (called := callees(node)):
            arguments = node.inputs[operation.forwards :]
            for callee in (module.graphs[index] for index in called):
                yield from zip(arguments, callee.inputs, strict=False)
                yield from zip(callee.outputs, node.outputs, strict=False)
                if node.op == "WHILE":  # its outputs stand for the values of every iteration
                    yield from zip(node.outputs, callee.inputs, strict=False)
                    yield from zip(arguments, node.outputs, strict=False)
        elif node.op == "ASSIGN_VARIABLE":
            yield from ((tensor, _RESOURCE_VARIABLES) for tensor in _computed(node.inputs))
        elif node.op == "READ_VARIABLE":
            yield from ((_RESOURCE_VARIABLES, tensor) for tensor in node.outputs)
        elif not operation.shapes_only:
            # Passing through the node avoids a pair for every combination of operand and output.
            yield from ((tensor, node) for tensor in _computed(node.inputs))
            yield from ((node, tensor) for tensor in node.outputs)


def _is_trained(node: Node) -> bool:
    """Return whether the node is a layer whose biases are varied, not round, and clear of zero.

    Such a layer maps exact zeros and whole numbers to arbitrary values, so no later step or pole
    can depend on their being exact. An epsilon or a threshold folded into a bias does not count.
    """
    if node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        return False
    bias = _constant(node, 2)
    if bias is None or bias.dtype.kind != "f" or bias.size < 2:
        return False
    varied = len(set(bias.ravel().tolist())) > bias.size / 2
    clear = np.all((np.abs(bias) >= _MIN_BIAS) & np.isfinite(bias))
    return bool(varied and clear and np.any(bias % _ROUND_STEP))


def _ranks_classes(node: Node, producers: dict[Tensor, Node]) -> bool:
    """Return whether the node ranks the channels of a trained layer, whose biases break ties."""
    scores = node.inputs[0]
    if scores is None or not scores.shape or node.op == "UNIQUE":
        return False
    if node.op != "TOPK_V2":
        axis = _constant(node, 1)
        if axis is None or axis.ravel().tolist() not in ([-1], [len(scores.shape) - 1]):
            return False
    classes = scores.shape[-1:]
    while scores and scores.shape[-1:] == classes and (producer := producers.get(scores)):
        if producer.op not in _KEEP_CHANNELS or not producer.inputs:
            return _is_trained(producer)
        scores = producer.inputs[0]
    return False


def _is_difference(node: Node) -> bool:
    """Return whether the node's result is zero exactly where two computed tensors are equal."""
    return node.op in ("SUB", "SQUARED_DIFFERENCE") and len(_computed(node.inputs)) == 2


def _is_steep(factor: Array) -> bool:
    return factor.dtype.kind == "f" and bool(np.any(np.abs(factor) >= _STEEP_GAIN))


def _constant(node: Node, position: int) -> Array | None:
    tensor = node.inputs[position] if position < len(node.inputs) else None
    return tensor.data if tensor and tensor.dtype.kind in "iuf" else None


def _computed(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor and tensor.data is None and _is_float(tensor)]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "fc"
