"""Makes plans and their steps with the compiler. A warm start never imports it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tflrun.backends.placement import placed
from tflrun.backends.table import BackendTable
from tflrun.backends.values import Values, placeholder, same_numbers
from tflrun.compiler.analysis import GraphAnalysis
from tflrun.compiler.graph.calls import callees, loop_parts
from tflrun.compiler.guards import ValueNeeded
from tflrun.compiler.partition import Partition, free_partition, partition
from tflrun.errors import InputError, ModelError
from tflrun.ir.blocks import repeats
from tflrun.ir.graph import Graph, Module, Node
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import NeedsConstant, hint
from tflrun.ir.types import Shape
from tflrun.limits import PROGRAM_START, Budget
from tflrun.log import warn
from tflrun.ops import operation_of
from tflrun.runtime.free_guards import PARAMETERS
from tflrun.runtime.plan import Call, Guards, KernelSummary, Plan, StateSlot, Step

_EXACT_VARIANTS = 2  # shapes that are compiled exactly, before the axes that vary become free
_MOST_VARIANTS = 16  # of the step that starts at one operator
# For one set of input shapes. Past this, data or a loop is changing shapes, and compiling for each
# costs more than it gains.
_MOST_DATA_VARIANTS = 4


class Planner:
    """Unless it `lowers_calls`, every loop and branch is left to the executor."""

    def __init__(self, module: Module, table: BackendTable, lowers_calls: bool = True) -> None:
        self._module, self._table = module, table
        self._callees = module.graphs if lowers_calls else ()
        self._conditions, self._bodies = loop_parts(module)
        self._analyses: dict[int, GraphAnalysis] = {}
        self._noted: set[Node] = set()
        self.has_given_up = False  # on compiling for each shape that data leads to

    def new_plan(self, subgraph: int) -> Plan:
        """Return a subgraph's plan, with no steps yet."""
        graph = self._module.graphs[subgraph]
        results = [*graph.outputs, *(slot.after for slot in graph.state)]
        return Plan(
            subgraph,
            len(graph.nodes),
            inputs=tuple(tensor.id for tensor in graph.inputs),
            outputs=tuple(tensor.id for tensor in graph.outputs),
            input_types=tuple(tensor.dtype for tensor in graph.inputs),
            output_types=tuple(tensor.dtype for tensor in graph.outputs),
            constants={tensor.id: tensor.data for tensor in results if tensor.data is not None},
            state=tuple(
                StateSlot(
                    slot.stored_key,
                    slot.before.id,
                    slot.after.id,
                    slot.initial,
                    passed_on=results.count(slot.before) > (slot.after is slot.before),
                )
                for slot in graph.state
            ),
            folded=tuple(placed(node, None) for node in graph.folded),
            steps={},
        )

    def add_step(
        self,
        plan: Plan,
        start: int,
        values: Values,
        input_shapes: tuple[Shape, ...],
        stop: int | None = None,
    ) -> Step:
        """Add a step for exactly these values. It takes no operator from `stop` on."""
        alike = [step for step in plan.steps.get(start, ()) if step.input_shapes == input_shapes]
        if len(alike) >= _MOST_DATA_VARIANTS and not self._table.strict:
            self._mark_unstable(alike[0], values)
        step = self.new_step(plan.subgraph, start, values, stop=stop)
        step.input_shapes = input_shapes
        node = self._module.graphs[plan.subgraph].nodes[start]
        if stop and step.call and node not in self._noted:
            self._noted.add(node)
            warn(f"{node} cannot take a length as a parameter, so each new one is compiled")
        _keep(plan, step)
        return step

    def add_free_step(
        self, plan: Plan, start: int, values: Values, compile_: Callable[[Step], object]
    ) -> int | None:
        """Add a step with free sizes, if shapes keep changing here and the operators allow it.

        If only the first operator does not, return where an exact step for it should stop.
        """
        analysis, table = self._analysis(plan.subgraph), self._table
        earlier = plan.steps.get(start, [])
        has_begun = any(step.guards.free for steps in plan.steps.values() for step in steps)
        if not has_begun and sum(bool(step.executable) for step in earlier) < _EXACT_VARIANTS:
            return None
        if not (table.preferred == "cpu" or table.automatic) or start in analysis.exact_starts:
            return None
        from tflrun.runtime.free_steps import free_guards, note_variation

        note_variation(analysis, earlier, values)
        try:
            part = free_partition(analysis, start, values)
            if not part.nodes:
                return start + 1 if part.guards.sizes and part.guards.sizes.bounds else None
            if not (part.segment and part.segment.sizes and part.segment.sizes.bounds):
                return None
            step = self._step(plan.subgraph, part)
            compile_(step)  # the backend adds conditions of its own, so the guards come last
        except (NeedsConstant, TypeError):  # NumPy turns the first into the second
            analysis.exact_starts.add(start)
            warn("some kernels cannot take a length as a parameter, so each new one is compiled")
            return None
        except (ValueNeeded, InputError, ModelError):  # the exact step says what is wrong
            return None
        assert step.call
        step.guards = free_guards(step.guards, part.segment.sizes, step.call.work)
        step.call = _with_parameters(step.call)
        _keep(plan, step)
        return None

    def new_step(
        self,
        subgraph: int,
        start: int,
        values: Values,
        unknown: Collection[int] = (),
        stop: int | None = None,
    ) -> Step:
        return self._step(
            subgraph, partition(self._analysis(subgraph), start, values, unknown, stop)
        )

    def _step(self, subgraph: int, part: Partition) -> Step:
        analysis, start = self._analysis(subgraph), part.start
        touched = dict.fromkeys(t for n in part.nodes for t in (*n.inputs, *n.outputs) if t)
        call = _call(part)
        step = Step(
            subgraph,
            start,
            part.end,
            tuple(part.placements),
            Guards(
                tuple((tensor.id, shape) for tensor, shape in part.guards.shape_guards.items()),
                call.inputs if call else (),
                tuple((tensor.id, value) for tensor, value in part.guards.value_guards.items()),
            ),
            call,
            part.runs_in_numpy,
            constants=tuple((tensor.id, value) for tensor, value in part.constants.items()),
            released=tuple(
                tensor.id
                for tensor in touched
                if analysis.last_read[tensor] < part.end < len(analysis.graph.nodes)
                and tensor.data is None
            ),
            gives_outputs=call is not None and _gives_outputs(call, analysis.graph),
        )
        step.partition = part if call else None
        return step

    def forecast(self, entry: int, plans: dict[int, Plan]) -> list[Step]:
        """Plan for the shapes that the file declares, and return the steps, without running any."""
        steps, pending = [], {entry}
        while pending:
            subgraph = pending.pop()
            plans[subgraph] = self.new_plan(subgraph)
            with Budget(self._module.stored_bytes):
                steps += (added := self._forecast(plans[subgraph]))
            nodes = self._module.graphs[subgraph].nodes
            for step in (step for step in added if step.in_numpy or step.deferred):
                for node in nodes[step.start : step.end]:
                    if operation_of(node).forwards is not None:
                        pending.update(index for index in callees(node) if index not in plans)
        # A subgraph that is lowered with its caller needs a plan only to list its folded operators.
        lowered = {placement.subgraph for step in steps for placement in step.placements}
        plans.update({index: self.new_plan(index) for index in lowered - plans.keys()})
        return steps

    def _forecast(self, plan: Plan) -> list[Step]:
        """Where only a run can tell, an operator is expected on its preferred backend."""
        graph = self._module.graphs[plan.subgraph]
        given = [*graph.inputs, *(slot.before for slot in graph.state)]
        values: Values = {tensor.id: placeholder(tensor.shape, tensor.dtype) for tensor in given}
        unknown, steps, start = set(values), [], 0
        while start < plan.length:
            try:
                step = self.new_step(plan.subgraph, start, values, unknown)
                _keep(plan, step)
            except ValueNeeded:
                step = self._deferred(plan.subgraph, start, start + 1)
            except (InputError, ModelError):  # starting anew at each operator would be quadratic
                step = self._deferred(plan.subgraph, start, plan.length)
            shapes = _known_shapes(step.call) if step.call else {}
            for tensor in (t for node in graph.nodes[start : step.end] for t in node.outputs):
                values[tensor.id] = placeholder(shapes.get(tensor.id, tensor.shape), tensor.dtype)
                unknown.add(tensor.id)
            values.update(step.constants)
            unknown.difference_update(tensor for tensor, _ in step.constants)
            steps.append(step)
            start = step.end
        return steps

    def _deferred(self, subgraph: int, start: int, end: int) -> Step:
        """Return a step that only stands for these operators in a forecast."""
        analysis = self._analysis(subgraph)
        nodes = analysis.graph.nodes[start:end]
        placements = tuple(placed(node, analysis.candidates(node)[0]) for node in nodes)
        return Step(subgraph, start, end, placements, deferred=True)

    def _analysis(self, subgraph: int) -> GraphAnalysis:
        if subgraph not in self._analyses:
            condition, body = subgraph in self._conditions, subgraph in self._bodies
            graph = self._module.graphs[subgraph]
            self._analyses[subgraph] = GraphAnalysis(
                graph, self._table, condition or body, body and not condition, self._callees
            )
        return self._analyses[subgraph]

    def _mark_unstable(self, step: Step, values: Values) -> None:
        """Stop specializing on the shapes and values that fail this step's guards."""
        self.has_given_up = True
        analysis, guards = self._analysis(step.subgraph), step.guards
        analysis.unstable_shapes.update(t for t, shape in guards.shapes if values[t].shape != shape)
        analysis.unstable_values.update(
            t for t, x in guards.values if not same_numbers(values[t], x)
        )


def _keep(plan: Plan, step: Step) -> None:
    variants = plan.steps.setdefault(step.start, [])
    variants.insert(0, step)
    if len(variants) > _MOST_VARIANTS:
        # Steps with free sizes are never moved to the front, and are worth more than exact ones.
        exact = [step for step in variants[1:] if not step.guards.free]
        variants.remove(oldest := (exact or variants)[-1])
        # The forecast may still name it, and must not keep its memory.
        oldest.program = oldest.compiling = oldest.partition = None
        oldest.retries.clear()


def _call(part: Partition) -> Call | None:
    if part.backend is None or (segment := part.segment) is None:
        return None
    counts = {tensor.id: PARAMETERS - 1 - number for number, tensor in enumerate(part.counted)}
    ids = [*(tensor.id for tensor in part.results), *counts.values()]
    results = dict(zip(ids, segment.outputs, strict=False))
    repeated = list(zip(segment.kernels, repeats(segment), strict=True))
    resident = {*segment.resident, *segment.donated}
    starts = 1 + sum(jump.repeats - 1 for jump in segment.jumps)  # an iteration counts as one
    return Call(
        part.backend.name,
        inputs=tuple((tensor.id, order) for tensor, order in part.inputs),
        results=tuple(results),
        result_shapes=tuple(view.shape for view in results.values()),
        resident=tuple(t for t, view in results.items() if view.buffer in resident),
        checks=tuple(f"{check.node}: {check.message}" for check in part.checks),
        kernels=_summaries(repeated),
        work=PROGRAM_START * starts + sum(kernel.work * count for kernel, count in repeated),
        has_open_loops=part.has_open_loops,
        counted=tuple(counts.items()),
    )


def _known_shapes(call: Call) -> dict[int, Shape]:
    shapes = zip(call.results, call.result_shapes, strict=True)
    return {tensor: shape for tensor, shape in shapes if tensor not in dict(call.counted)}


def _with_parameters(call: Call) -> Call:
    """Return a call that takes its free sizes last. Its guards charge for its work."""
    return call._replace(
        inputs=(*call.inputs, (PARAMETERS, None)),
        result_shapes=tuple(tuple(map(hint, shape)) for shape in call.result_shapes),
        work=0,
    )


def _summaries(repeated: Sequence[tuple[Kernel, int]]) -> tuple[KernelSummary, ...]:
    return tuple(
        KernelSummary(
            kernel.kind,
            tuple(map(hint, kernel.shape)),
            tuple((node.subgraph, node.index, node.op) for node in kernel.nodes),
            hint(kernel.flops * count),
            hint(kernel.traffic * count),
        )
        for kernel, count in repeated
    )


def _gives_outputs(call: Call, graph: Graph) -> bool:
    outputs = {tensor.id for tensor in graph.outputs}
    fresh = set(call.results) - set(call.resident) - {slot.after.id for slot in graph.state}
    return len(outputs) == len(graph.outputs) and outputs <= fresh - dict(call.counted).keys()
