"""What the partitioner needs to know about a whole graph: above all, how long values must last."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from tflrun.backends.table import BackendTable
from tflrun.compiler.graph.counters import counting
from tflrun.compiler.graph.fold import shape_arithmetic
from tflrun.compiler.varying import Varying
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ops import operation_of


class GraphAnalysis:
    """A graph that is `in_loop` is a condition or a body. A `loop_body` reruns on its outputs."""

    def __init__(
        self,
        graph: Graph,
        table: BackendTable,
        in_loop: bool = False,
        loop_body: bool = False,
        callees: Sequence[Graph] = (),
    ) -> None:
        self.graph, self.table = graph, table
        self.callees = callees  # by index; without them, the executor runs every loop and branch
        self.shape_arithmetic = shape_arithmetic(graph)
        self.last_read: dict[Tensor, int] = {}  # the position of the last node that needs each
        # The ids of tensors whose shape or value has changed too often to compile for each. An
        # operator that would need a guard on one runs on the host.
        self.unstable_shapes: set[int] = set()
        self.unstable_values: set[int] = set()
        self.varying = Varying()
        self.exact_starts: set[int] = set()  # where a segment failed to compile with free sizes

        self._counters = counting(graph) if in_loop else set()
        self._wanted_on_host = set() if loop_body else set(graph.outputs)
        for position, node in enumerate(graph.nodes):
            touched = [*node.outputs, *filter(None, node.inputs)]
            self.last_read.update(dict.fromkeys(touched, position))
            operation = operation_of(node)
            if operation.lowering is None or self.candidates(node)[0] != table.preferred:
                read = () if operation.shapes_only else node.inputs[: operation.forwards]
                self._wanted_on_host.update(filter(None, read))
        self._state_results = {slot.after for slot in graph.state}
        self.last_read.update(
            dict.fromkeys([*graph.outputs, *self._state_results], len(graph.nodes))
        )
        results = Counter([*graph.outputs, *(slot.after for slot in graph.state)])
        self._carried = {
            s.after: s.before for s in graph.state if s.carried and results[s.after] == 1
        }
        self._last_read_next_iteration: dict[Tensor, int] = defaultdict(int)
        for output, successor in zip(
            graph.outputs if loop_body else (), graph.inputs, strict=False
        ):
            last = max(self._last_read_next_iteration[output], self.last_read.get(successor, 0))
            self._last_read_next_iteration[output] = last

    def candidates(self, node: Node, on_host: bool = False) -> Sequence[str]:
        return self.table.candidates(node, on_host or node in self._counters)

    def may_overwrite(self, result: Tensor, end: int) -> Tensor | None:
        """Return the carried input that a result replaces, if nothing needs it from `end` on."""
        old = self._carried.get(result)
        return old if old and self.last_read.get(old, end) < end else None

    def may_be_resident(self, tensor: Tensor, end: int, may_fail: bool) -> bool:
        """Whether a result of the segment that ends at `end` can stay in its program's memory.

        The program overwrites it in its next run, so nothing may need it after that.
        """
        if tensor in self._state_results and (may_fail or end < len(self.graph.nodes)):
            return False  # a run that fails must leave the state as it was
        needed_until = self._last_read_next_iteration.get(tensor, 0)
        return tensor not in self._wanted_on_host and needed_until < end
