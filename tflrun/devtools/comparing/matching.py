"""Finds which ports and layers of two models correspond."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from tflrun.errors import InputError
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import Array
from tflrun.model import Model, introspect
from tflrun.runtime.ports import Port, position_of

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


class Match(NamedTuple):
    tensor: Tensor
    by: Literal["name", "structure"]


class Layers:
    """Runs a model so that it returns every operator's results, on its usual backend.

    `tensors` are the numeric ones, other than those that only change a tensor's type.
    """

    def __init__(self, model: Model) -> None:
        self.model, self._inspector = model, introspect(model)
        graph = self.graph = self._inspector.graph
        self.producers = {t: node for node in (*graph.folded, *graph.nodes) for t in node.outputs}
        numeric = [t for node in graph.nodes for t in node.outputs if t.dtype.kind in "biuf"]
        self.tensors = [t for t in numeric if self.producers[t].op not in _CONVERSIONS]
        self.values: dict[Tensor, Array] = {}  # of the last run
        self._inner = [tensor for tensor in numeric if tensor not in graph.outputs]
        self._inspector.replan(also_returning=self._inner)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        graph, results = self.graph, self._inspector.execute(inputs)
        tensors = (*graph.inputs, *graph.outputs, *self._inner)
        self.values = dict(zip(tensors, (*inputs, *results), strict=True))
        return results[: len(graph.outputs)]

    def unconverted(self, tensor: Tensor) -> Tensor:
        while (producer := self.producers.get(tensor)) and producer.op in _CONVERSIONS:
            tensor = producer.input(0)
        return tensor

    def sources(self, node: Node) -> list[Tensor]:
        """Return the node's operands that are not constant."""
        return [self.unconverted(t) for t in filter(None, node.inputs) if t.data is None]

    def kind(self, tensor: Tensor) -> Hashable:
        """Return a key that matching layers share, whatever their types."""
        node = self.producers[tensor]
        return node.op, node.outputs.index(tensor), self.values[tensor].shape


def match_ports(first: Sequence[Port], second: Sequence[Port], what: str) -> list[int]:
    """Return the position in `second` of each port in `first`: by name, and the rest in order."""
    if len(first) != len(second):
        raise InputError(f"one model has {len(first)} {what}s and the other {len(second)}")
    found: dict[int, int] = {}
    for names in ([port.name for port in first], [port.tensor_name for port in first]):
        for position, name in enumerate(names):
            counterpart = position_of(name, second) if name else None
            if counterpart is not None and counterpart not in found.values():
                found.setdefault(position, counterpart)
    left = (position for position in range(len(second)) if position not in found.values())
    return [found[position] if position in found else next(left) for position in range(len(first))]


def match_layers(
    first: Layers,
    second: Layers,
    inputs: Mapping[Tensor, Tensor],
    similarity: Callable[[Tensor, Tensor], float],
) -> dict[Tensor, Match]:
    """Match layers by name, then by their matched operands, then by order.

    `similarity` breaks ties between candidates.
    """
    matches = _by_name(first, second)
    counterparts = {**inputs, **{tensor: match.tensor for tensor, match in matches.items()}}
    taken = set(counterparts.values())
    readers: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in second.tensors:
        operands = frozenset(t for t in second.sources(second.producers[tensor]) if not t.variable)
        readers[second.kind(tensor), operands].append(tensor)
    aligned = _by_order(first, second)
    for tensor in (tensor for tensor in first.tensors if tensor not in matches):
        sources = [t for t in first.sources(first.producers[tensor]) if not t.variable]
        connected = readers[first.kind(tensor), frozenset(map(counterparts.get, sources))]
        candidates = [t for t in connected or aligned.get(tensor, []) if t not in taken]
        if candidates:
            best = counterparts[tensor] = max(
                candidates, key=lambda other: similarity(tensor, other)
            )
            matches[tensor] = Match(best, "structure")
            taken.add(best)
    return {tensor: matches[tensor] for tensor in first.tensors if tensor in matches}


def _by_name(first: Layers, second: Layers) -> dict[Tensor, Match]:
    def unique(layers: Layers) -> dict[Hashable, Tensor]:
        named: dict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in layers.tensors:
            if tensor.name:
                named[tensor.name, layers.kind(tensor)].append(tensor)
        return {key: tensors[0] for key, tensors in named.items() if len(tensors) == 1}

    ours, theirs = unique(first), unique(second)
    return {tensor: Match(theirs[key], "name") for key, tensor in ours.items() if key in theirs}


def _by_order(first: Layers, second: Layers) -> dict[Tensor, list[Tensor]]:
    kinds = [[layers.kind(tensor) for tensor in layers.tensors] for layers in (first, second)]
    blocks = SequenceMatcher(None, kinds[0], kinds[1], autojunk=False).get_matching_blocks()
    return {
        first.tensors[block.a + i]: [second.tensors[block.b + i]]
        for block in blocks
        for i in range(block.size)
    }
