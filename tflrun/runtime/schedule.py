"""What planning knows of a whole graph: where operators start, and how long values must last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tflrun.backends.table import BackendTable
from tflrun.compiler.graph.counters import counting
from tflrun.compiler.graph.fold import shape_arithmetic
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ops import operation_of
from tflrun.runtime.stages import Stage, Values, same_numbers


class Schedule:
    """What stays the same for every stage of one graph.

    A `looped` graph is a loop's condition or body. One that `repeats` runs on its own outputs.
    """

    def __init__(
        self, graph: Graph, table: BackendTable, looped: bool = False, repeats: bool = False
    ) -> None:
        self.graph, self.table = graph, table
        self.counting = counting(graph) if looped else set()
        self.shape_arithmetic = shape_arithmetic(graph)
        self.last_read: dict[Tensor, int] = {}
        for position, node in enumerate(graph.nodes):
            self.last_read.update(
                dict.fromkeys([*node.outputs, *filter(None, node.inputs)], position)
            )
        kept = [*graph.outputs, *(slot.after for slot in graph.state)]
        self.last_read.update(dict.fromkeys(kept, len(graph.nodes)))
        self._wanted_on_host = set() if repeats else set(graph.outputs)
        for node in graph.nodes:
            operation = operation_of(node)
            if operation.lowering is None or self.rows(node)[0] != table.start:
                read = () if operation.shapes_only else node.inputs[: operation.forwards]
                self._wanted_on_host.update(filter(None, read))
        self._state_results = {slot.after for slot in graph.state}
        self._last_read_next_turn: dict[Tensor, int] = defaultdict(int)
        for output, heir in zip(graph.outputs if repeats else (), graph.inputs, strict=False):
            last = max(self._last_read_next_turn[output], self.last_read.get(heir, 0))
            self._last_read_next_turn[output] = last
        # The tensors that plans no longer follow: an operator that needs one goes to the host.
        self.changing_shapes: set[Tensor] = set()
        self.changing_values: set[Tensor] = set()

    def rows(self, node: Node, on_host: bool = False) -> Sequence[str]:
        return self.table.rows_for(node, on_host or node in self.counting)

    def stays_on_device(self, tensor: Tensor, end: int, may_fail: bool) -> bool:
        """For a result of the stage that ends at `end`. It holds until that stage runs again."""
        if tensor in self._state_results and (may_fail or end < len(self.graph.nodes)):
            return False  # a run that fails must leave the state as it was
        return tensor not in self._wanted_on_host and self._last_read_next_turn.get(tensor, 0) < end

    def stop_following(self, stage: Stage, values: Values) -> None:
        """Tie no more plans to whatever keeps this stage from holding."""
        self.changing_shapes.update(t for t, n in stage.shapes.items() if values[t].shape != n)
        pinned = stage.pinned.items()
        self.changing_values.update(t for t, n in pinned if not same_numbers(values[t], n))
