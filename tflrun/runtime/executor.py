"""Runs a module's graphs, and owns the state that outlives a run."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tflrun.backends.base import DeviceArray, Value, on_host
from tflrun.backends.placement import Placement, placed
from tflrun.backends.table import BackendTable
from tflrun.compiler.graph.calls import callees, loop_parts
from tflrun.errors import BackendError, ModelError
from tflrun.ir.graph import Graph, Module, Tensor
from tflrun.ir.types import Array
from tflrun.limits import Budget, check_limit, limit
from tflrun.ops import operation_of
from tflrun.ops.control_flow import truth
from tflrun.runtime.loops import CHECK_INTERVAL, CycleDetector
from tflrun.runtime.plan import Plan
from tflrun.runtime.schedule import Schedule
from tflrun.runtime.shortcut import Shortcut
from tflrun.runtime.stages import SegmentStage, Stage, Step, Values, host_operand


class Executor:
    """`entry` is the subgraph that its model runs, and that placements list first."""

    def __init__(self, module: Module, table: BackendTable, entry: int = 0) -> None:
        self.module, self.table, self.entry = module, table, entry
        self.resources: dict[Hashable, Any] = {}
        self.state: dict[Hashable, Value] = {}  # by slot; one that is absent has its initial value
        self.stages: dict[Stage, None] = {}  # those of the last run, in order
        self.fallbacks: list[Placement] = []  # met since a caller last emptied this
        self.shortcut: Shortcut | None = None  # for another run like the last
        self._plans: dict[int, Plan] = {}
        self._conditions, self._bodies = loop_parts(module)
        self._steps: list[Step] | None = None
        self._inputs: Sequence[Array] = ()
        self._turns = 0
        self._budget = Budget(0)

    def sharing_state(self, entry: int) -> Executor:
        """One for another subgraph, on the same variables and tables."""
        other = Executor(self.module, self.table, entry)
        other.resources, other.state = self.resources, self.state
        return other

    def run(
        self, subgraph: int, inputs: Sequence[Array], steps: list[Step] | None = None
    ) -> list[Array]:
        """The outputs may share memory with inputs, constants or each other."""
        self.stages, self._steps, self._inputs, self._turns = {}, steps, inputs, 0
        self.shortcut, graph = None, self.module.graphs[subgraph]
        self._budget = Budget(self.module.stored_bytes + sum(array.nbytes for array in inputs))
        with self._budget:
            values = self._evaluate(subgraph, graph, inputs)
        self._inputs = ()
        if len(self.stages) == 1 and subgraph == self.entry:
            self.shortcut = Shortcut.of(graph, next(iter(self.stages)), inputs, self.state)
        return [host_operand(tensor, values) for tensor in graph.outputs]

    def call(self, subgraph: int, inputs: Sequence[Value]) -> list[Array]:
        graph = self._checked(subgraph, inputs)
        values = self._evaluate(subgraph, graph, inputs)
        return [host_operand(tensor, values) for tensor in graph.outputs]

    def loop(self, condition: int, body: int, inputs: Sequence[Value]) -> list[Array]:
        """Values stay where the body leaves them: its schedule knows where that is safe."""
        graph, most = self._checked(body, inputs), limit("loop_turns")
        if [tensor.dtype for tensor in graph.outputs] != [value.dtype for value in inputs]:
            raise ModelError("its body gives other types than it takes")
        # A value that only changes places would not outlast the next turn on its device.
        taken = set(graph.inputs)
        moved = [i for i, t in enumerate(graph.outputs) if t in taken and t is not graph.inputs[i]]
        turns, spent, cycles = 0, self._budget.spent, None
        while truth(*self.call(condition, inputs)):
            self._turns += 1
            turns += 1
            if turns % CHECK_INTERVAL == 0:
                cycles = cycles or CycleDetector(self.module.graphs[condition], graph)
                cycles.check(inputs)
            if self._turns > most:
                check_limit("loop_turns", self._turns, "the run has made {} loop turns")
            values = self._evaluate(body, graph, inputs)
            inputs = [values[t] if t.data is None else t.data for t in graph.outputs]
            for position in moved:
                inputs[position] = on_host(inputs[position])
            spent = self._budget.discount_turn(spent)
        return [on_host(value) for value in inputs]

    def run_stage(self, stage: Stage, values: Values) -> None:
        """Every stage of every subgraph goes through here: `tflrun compare` overrides it."""
        stage.run(values, self, self._steps)

    def forecast(self) -> None:
        """Plan for the declared shapes, so that placements are known at once."""
        self.stages, pending = {}, {self.entry}
        while pending:
            subgraph = pending.pop()
            with Budget(self.module.stored_bytes):
                self.stages.update(dict.fromkeys(self._plan(subgraph).forecast()))
            for node in self.module.graphs[subgraph].nodes:
                if operation_of(node).forwards is not None:
                    pending.update(index for index in callees(node) if index not in self._plans)

    def reset(self) -> None:
        self.state.clear()
        self.resources.clear()

    @property
    def placements(self) -> list[Placement]:
        ran = [placement for stage in self.stages for placement in stage.placements]
        graphs = [self.module.graphs[index] for index in {self.entry, *(p.subgraph for p in ran)}]
        folded = [placed(node, None) for graph in graphs for node in graph.folded]
        # An operator in a loop may have been placed in several ways: the worst is the one to know.
        ranked = sorted([*folded, *ran], key=lambda p: (bool(p.reason), bool(p.backend)))
        found = {(p.subgraph != self.entry, p.subgraph, p.index): p for p in ranked}
        return [found[key] for key in sorted(found)]

    def _evaluate(self, subgraph: int, graph: Graph, inputs: Sequence[Value]) -> Values:
        plan, state = self._plans.get(subgraph) or self._plan(subgraph), self.state
        values: Values = dict(zip(graph.inputs, inputs, strict=True))
        for slot in graph.state:
            values[slot.before] = state.get(slot.key, slot.initial)
        position, end = 0, len(graph.nodes)
        while position < end:
            stage = plan.stage(position, values, self._inputs)
            try:
                self.run_stage(stage, values)
            except BackendError as error:
                if self.table.strict or not isinstance(stage, SegmentStage):
                    raise
                self._abandon(stage.backend.name, error)
                continue
            self.stages[stage] = None
            if stage.fallbacks:
                self.fallbacks += stage.fallbacks
                stage.fallbacks = ()
            for tensor in stage.finished:
                values.pop(tensor, None)
            position = stage.end
        if graph.state:  # in one step, so that neither Ctrl-C nor a fork sees half of it
            state.update({slot.key: _kept(slot.after, values) for slot in graph.state})
        return values

    def _checked(self, subgraph: int, inputs: Sequence[Value]) -> Graph:
        """Kernels are compiled for the types that a graph declares, and must get no others."""
        graph = self.module.graphs[subgraph]
        if [value.dtype for value in inputs] != [tensor.dtype for tensor in graph.inputs]:
            raise ModelError(f"the values do not match the inputs of subgraph {subgraph}")
        return graph

    def _plan(self, subgraph: int) -> Plan:
        if subgraph not in self._plans:
            tests, repeats = subgraph in self._conditions, subgraph in self._bodies
            graph = self.module.graphs[subgraph]
            schedule = Schedule(graph, self.table, tests or repeats, repeats and not tests)
            self._plans[subgraph] = Plan(schedule)
        return self._plans[subgraph]

    def _abandon(self, row: str, error: BackendError) -> None:
        """A backend that fails to build or run a stage leaves the table."""
        self.table.close(row, str(error).partition("\n")[0])
        self.state.update({key: on_host(value) for key, value in self.state.items()})
        for plan in self._plans.values():
            plan.clear()


def _kept(tensor: Tensor, values: Values) -> Value:
    value = values[tensor] if tensor.data is None else tensor.data
    return value if isinstance(value, DeviceArray) else _frozen(value)


def _frozen(value: Array) -> Array:
    """A dense copy that neither the caller nor an operator can change."""
    flags = value.flags
    if flags.owndata and flags.c_contiguous and not flags.writeable:
        return value
    kept = value.copy()
    kept.setflags(write=False)
    return kept
