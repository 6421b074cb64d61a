"""Picks the tensors of a run that a user asks for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from tflrun.errors import InputError
from tflrun.ir.graph import Graph, Tensor
from tflrun.ir.types import Array


def chosen_tensors(graph: Graph, patterns: Sequence[str]) -> list[Tensor]:
    """Select tensors by index, name or glob. With no pattern, select all that operators write."""
    if not patterns:
        made = {tensor for node in graph.nodes for tensor in node.outputs}
        return [tensor for tensor in graph.tensors if tensor in made or tensor.variable]
    chosen: list[Tensor] = []
    for pattern in patterns:
        named = [t for t in graph.tensors if pattern in (t.name, str(t.index))]
        matched = named or [t for t in graph.tensors if fnmatchcase(t.name, pattern)]
        if not matched:
            last = len(graph.tensors) - 1
            raise InputError(f"no tensor has the name or index {pattern!r} (indices: 0 to {last})")
        chosen += matched
    return list(dict.fromkeys(chosen))


def dumped(
    graph: Graph, values: Mapping[Tensor, Array], tensors: Sequence[Tensor]
) -> dict[str, Array]:
    """Return the tensors' values by name. An empty or shared name gains "#" and the index."""
    uses = Counter(tensor.name for tensor in graph.tensors)
    after = {slot.before: slot.after for slot in graph.state}
    arrays = {}
    for tensor in (after.get(tensor, tensor) for tensor in tensors):
        if (value := values.get(tensor, tensor.values)) is not None:
            unique = tensor.name and uses[tensor.name] == 1
            arrays[tensor.name if unique else f"{tensor.name}#{tensor.index}"] = value
    return arrays
