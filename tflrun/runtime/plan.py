"""The stages of one graph, planned when first reached and kept while they are used."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from tflrun.backends.base import Value
from tflrun.backends.placement import placed
from tflrun.errors import InputError, ModelError
from tflrun.ir.graph import Tensor
from tflrun.ir.types import Array, Shape
from tflrun.runtime.assumptions import ValueNeeded
from tflrun.runtime.planner import plan_stage
from tflrun.runtime.schedule import Schedule
from tflrun.runtime.stages import SegmentStage, Stage, Values, placeholder

_MOST_VARIANTS = 16  # of the stage that starts at one operator
# For one set of input shapes. Past this, data or a loop is changing shapes, and compiling for each
# costs more than it gains.
_MOST_DATA_VARIANTS = 4


class Plan:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._variants: dict[int, list[Stage]] = defaultdict(list)  # most recently used first
        self._planned_for: WeakKeyDictionary[Stage, list[Shape]] = WeakKeyDictionary()

    def stage(self, start: int, values: Values, run_inputs: Sequence[Array]) -> Stage:
        variants = self._variants[start]
        for age, stage in enumerate(variants):
            if stage.holds_for(values):
                if age:
                    variants.insert(0, variants.pop(age))
                return stage
        shapes = [array.shape for array in run_inputs]
        alike = [stage for stage in variants if self._planned_for.get(stage) == shapes]
        if len(alike) >= _MOST_DATA_VARIANTS and not self._schedule.table.strict:
            self._schedule.stop_following(alike[0], values)
        stage = plan_stage(self._schedule, start, values)
        self._planned_for[stage] = shapes
        self._keep(start, stage)
        return stage

    def clear(self) -> None:
        self._variants.clear()

    def forecast(self) -> list[Stage]:
        """The stages of a run with the shapes that the file declares, without running anything.

        Where only a run can tell, an operator is expected on its first row.
        """
        graph = self._schedule.graph
        given = [*graph.inputs, *(slot.before for slot in graph.state)]
        values: Values = {tensor: placeholder(tensor.shape, tensor) for tensor in given}
        unknown, stages, start = set(values), [], 0
        while start < len(graph.nodes):
            try:
                stage = plan_stage(self._schedule, start, values, unknown)
                self._keep(start, stage)
            except ValueNeeded:
                stage = self._unplanned(start, start + 1)
            except (InputError, ModelError):  # starting anew at each operator would be quadratic
                stage = self._unplanned(start, len(graph.nodes))
            made = self._expected_results(start, stage)
            values.update({**made, **stage.constants})
            unknown.update(made.keys() - stage.constants.keys())
            stages.append(stage)
            start = stage.end
        return stages

    def _unplanned(self, start: int, end: int) -> Stage:
        nodes = self._schedule.graph.nodes[start:end]
        return Stage(end=end, placements=[placed(n, self._schedule.rows(n)[0]) for n in nodes])

    def _expected_results(self, start: int, stage: Stage) -> Mapping[Tensor, Value]:
        if isinstance(stage, SegmentStage):
            outputs = zip(stage.results, stage.segment.outputs, strict=False)
            return {tensor: placeholder(view.shape, tensor) for tensor, view in outputs}
        nodes = self._schedule.graph.nodes[start : stage.end]
        return {t: placeholder(t.shape, t) for node in nodes for t in node.outputs}

    def _keep(self, start: int, stage: Stage) -> None:
        self._variants[start] = [stage, *self._variants[start][: _MOST_VARIANTS - 1]]
