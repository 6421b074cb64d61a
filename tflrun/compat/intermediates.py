"""The tensors between a subgraph's operators, for `experimental_preserve_all_tensors`.

Storing them all undoes fusion, and most programs want one, such as an embedding. So a run stores
only those that have been read before. Reading another repeats the last run, from a copy of its
inputs. A subgraph with state or side effects cannot repeat a run, and always stores them all.
"""

from collections.abc import Collection, Sequence

from tflrun.compiler.graph.calls import called_from, has_state_or_effects
from tflrun.ir.graph import Tensor
from tflrun.ir.types import Array
from tflrun.runtime.inspector import Inspector


class Intermediates:
    """Runs a subgraph. Whatever is read, it is planned at most four more times."""

    def __init__(self, inspector: Inspector) -> None:
        self._inspector, graph = inspector, inspector.graph
        computed = {tensor for node in graph.nodes for tensor in node.outputs}
        self._all = computed.difference(graph.outputs)
        self._stored: list[Tensor] = []  # what a run returns after the outputs
        self._read: set[Tensor] = set()
        self._values: dict[Tensor, Array] = {}
        self._inputs: list[Array] | None = None  # of the last run, unless it stored everything
        reached = {inspector.subgraph, *called_from(inspector.module, [inspector.subgraph])}
        self._may_narrow = not has_state_or_effects(inspector.module.graphs[i] for i in reached)
        if not self._may_narrow:
            self._store(self._all)

    def execute(self, inputs: Sequence[Array]) -> list[Array]:
        """Run the subgraph, and return its outputs."""
        if self._may_narrow and 0 < len(self._read) < len(self._stored) // 2:
            self._may_narrow = False
            self._store(self._read)
        outputs = self._run(inputs)
        self._inputs = [x.copy() for x in inputs] if len(self._stored) < len(self._all) else None
        return outputs

    def read(self, tensor: Tensor) -> Array | None:
        """Return a tensor's value in the last run, or None if that did not compute it."""
        if tensor in self._all:
            self._read.add(tensor)
        return self._value(tensor, [tensor] if not self._stored else self._all)

    def peek(self, tensor: Tensor) -> Array | None:
        """Do as `read` for a caller that lists every tensor's shape, and wants no values."""
        return self._value(tensor, self._all)

    def forget(self) -> None:
        self._values, self._inputs = {}, None

    def _value(self, tensor: Tensor, to_store: Collection[Tensor]) -> Array | None:
        if tensor in self._all and tensor not in self._values and self._inputs is not None:
            self._store(to_store)
            self._run(self._inputs)
        return self._values.get(tensor)

    def _store(self, tensors: Collection[Tensor]) -> None:
        stored = sorted(tensors, key=lambda tensor: tensor.id)
        self._inspector.replan(also_returning=stored, exact=False)
        self._stored = stored

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        results = self._inspector.execute(inputs)
        outputs = len(results) - len(self._stored)
        self._values = dict(zip(self._stored, results[outputs:], strict=True))
        return results[:outputs]
