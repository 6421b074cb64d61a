"""An executor that shows an observer the tensors around each step, and between its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun.backends.values import Values, on_host
from tflrun.ir.buffer import Buffer
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.layout import Layout
from tflrun.ir.types import Array
from tflrun.ir.view import View
from tflrun.runtime.executor import Executor
from tflrun.runtime.plan import Step
from tflrun.runtime.plan_cache import PlanCache

Arrays = dict[Tensor, Array]


class TracedStep(NamedTuple):
    """A step that has run. The arrays are copies, and the observer may keep them."""

    nodes: Sequence[Node]
    backend: str | None  # None unless it ran a compiled segment
    inputs: Arrays  # of a segment, as they were before it ran
    outputs: Arrays  # every tensor that it stored in memory; fusion leaves others in registers
    results: Sequence[Tensor] = ()  # the outputs of a segment that later steps need
    views: Mapping[Tensor, View] = {}  # how a segment lays out each tensor


# After an operator in NumPy, an observer may return values that replace the operator's results.
Observer = Callable[[TracedStep], Arrays | None]


class TracingExecutor(Executor):
    """Making every tensor an output would undo fusion, and with it any fault that needs fusion.

    So each segment runs untouched, and once more with the same kernels and more outputs: the
    buffers that those kernels write anyway.
    """

    may_replay = False

    def __init__(self, cache: PlanCache, observer: Observer) -> None:
        super().__init__(cache)
        self._observer = observer
        self._tapped: dict[Step, tuple[Step | None, list[Tensor]]] = {}

    def _run_step(self, step: Step, values: Values) -> Step:
        nodes = self.session.module.graphs[step.subgraph].nodes[step.start : step.end]
        if (part := step.partition) is None or step.call is None:
            super()._run_step(step, values)
            outputs = _copies(values, (tensor for node in nodes for tensor in node.outputs))
            replaced = self._observer(TracedStep(nodes, None, {}, outputs)) or {}
            values.update({tensor.id: array for tensor, array in replaced.items()})
            return step
        inputs = _copies(values, (tensor for node in nodes for tensor in filter(None, node.inputs)))
        super()._run_step(step, values)
        outputs = self._between_kernels(step, inputs) | _copies(values, part.results)
        views = part.guards.views
        self._observer(TracedStep(nodes, step.call.backend, inputs, outputs, part.results, views))
        return step

    def _after_first_runs(self) -> None:
        self._first_runs.clear()  # the tool that traces reports fallbacks itself

    def _between_kernels(self, step: Step, inputs: Arrays) -> Arrays:
        if step not in self._tapped:
            self._tapped[step] = _with_taps(step)
        tapped, tensors = self._tapped[step]
        if tapped is None or step.partition is None:
            return {}
        values: Values = {tensor.id: array for tensor, array in inputs.items()}
        self.cache.prepare(tapped)
        super()._run_step(tapped, values)
        return {t: step.partition.guards.views[t].over(on_host(values[t.id])) for t in tensors}


def _copies(values: Values, tensors: Iterable[Tensor]) -> Arrays:
    known = (tensor for tensor in tensors if tensor.data is None and tensor.id in values)
    return {tensor: np.array(on_host(values[tensor.id])) for tensor in known}


def _with_taps(step: Step) -> tuple[Step | None, list[Tensor]]:
    """Return the step with more results: the whole buffer of each tensor that kernels store."""
    part, call = copy(step.partition), step.call
    assert part is not None
    assert part.segment is not None
    assert call is not None
    segment = part.segment
    hidden = {buffer for kernel in segment.kernels for buffer in kernel.writes}
    hidden -= {view.buffer for view in segment.outputs}
    owners: dict[Buffer, Tensor] = {}
    for tensor in (tensor for node in part.nodes for tensor in node.outputs):
        if (buffer := part.guards.views[tensor].buffer) in hidden and tensor not in part.results:
            owners.setdefault(buffer, tensor)
    if not owners:
        return None, []
    taps = [View(buffer, Layout.dense((buffer.size,))) for buffer in owners]
    part.segment = replace(segment, outputs=[*taps, *segment.outputs])
    results = (*(tensor.id for tensor in owners.values()), *call.results)
    tapped = replace(step, call=call._replace(results=results), executable=None)
    tapped.partition = part
    return tapped, list(owners.values())
