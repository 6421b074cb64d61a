"""Stops a WHILE loop that does not end, without refusing one that is only long."""

import hashlib
from collections.abc import Sequence

from tflrun.backends.values import Value, on_host
from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Tensor
from tflrun.ops import operation_of


class CycleDetector:
    """Proves a loop endless: the values that decide its condition have come back unchanged.

    The executor checks only every k-th iteration, so a cycle of n iterations shows within n * k. A
    loop whose values never repeat is left to the limit on iterations.
    """

    def __init__(self, condition: Graph, body: Graph) -> None:
        self._positions = _deciding_positions(condition, body)
        self._seen: set[bytes] = set()

    def check(self, values: Sequence[Value]) -> None:
        if self._positions is None:
            return
        digest = hashlib.sha256()
        for position in self._positions:
            array = on_host(values[position])
            digest.update(repr(array.shape).encode())
            digest.update(
                repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
        if digest.digest() in self._seen:
            raise ModelError("the loop never ends: the values that its condition depends on repeat")
        self._seen.add(digest.digest())


def _deciding_positions(condition: Graph, body: Graph) -> list[int] | None:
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
