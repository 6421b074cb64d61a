"""Finds what counts a loop's iterations, which is cheapest on the host, and what ends them."""

import math
from collections.abc import Sequence

from tflrun.compiler.graph.calls import loop_parts
from tflrun.ir.graph import Graph, Module, Node, Tensor
from tflrun.ops import operation_of

_LARGEST = 8  # elements, which is enough for an index into each axis


def counting(graph: Graph) -> set[Node]:
    """Return the operators of a loop's condition or body that read only counters and constants."""
    counters = {tensor for tensor in graph.inputs if _is_small_integer(tensor)}
    nodes = set()
    for node in graph.nodes:
        fed = all(t.data is not None or t in counters for t in filter(None, node.inputs))
        if fed and all(map(_is_small_integer, node.outputs)) and not operation_of(node).effects:
            counters.update(node.outputs)
            nodes.add(node)
    return nodes


def hoist_counters(module: Module) -> None:
    """Move each loop's counting to the front, so that it does not split the device's segment."""
    for index in set.union(*loop_parts(module)):
        graph = module.graphs[index]
        first = counting(graph)
        graph.nodes = [n for n in graph.nodes if n in first] + [
            n for n in graph.nodes if n not in first
        ]


def _is_small_integer(tensor: Tensor) -> bool:
    plain = tensor.dtype.kind in "bi" and tensor.quantization is None
    return plain and not tensor.free_axes and math.prod(tensor.shape) <= _LARGEST


def deciding_positions(condition: Graph, body: Graph) -> list[int] | None:
    """Return the loop-carried values that the condition depends on, now or in a later iteration.

    Returns None if it also depends on state outside them, such as a variable or a random number.
    """
    found = _inputs_behind(condition, condition.outputs)
    pending = set(found or ())
    while found is not None and pending:
        earlier = _inputs_behind(body, [body.outputs[position] for position in pending])
        if earlier is None:
            return None
        pending = earlier - found
        found |= earlier
    return None if found is None else sorted(found)


def _inputs_behind(graph: Graph, results: Sequence[Tensor]) -> set[int] | None:
    """Return the positions of the inputs that `results` depend on, or None if state has a say."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            if operation_of(node).effects:
                return None
            needed.update(filter(None, node.inputs))
    if any(slot.before in needed for slot in graph.state):
        return None
    return {position for position, tensor in enumerate(graph.inputs) if tensor in needed}
