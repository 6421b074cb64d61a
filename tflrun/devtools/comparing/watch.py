"""Runs a model's real plan, and checks each layer against the reference on identical inputs.

Making every tensor an output would undo fusion, and with it any fault that needs fusion. So each
segment runs untouched, and then once more with the same kernels, handing back the buffers that
they write anyway. The reference goes from each tensor that was seen to the next.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tflrun.backends.base import on_host
from tflrun.backends.table import REFERENCE, BackendTable
from tflrun.devtools.tolerance import Mismatch, Tolerance, distance, mismatch, peak
from tflrun.errors import Error
from tflrun.ir.buffer import Buffer
from tflrun.ir.graph import Module, Node, Tensor
from tflrun.ir.layout import Layout
from tflrun.ir.types import Array
from tflrun.ir.view import View
from tflrun.model import Model
from tflrun.ops import operation_of
from tflrun.runtime.executor import Executor
from tflrun.runtime.stages import SegmentStage, Stage, Step, Values

Arrays = dict[Tensor, Array]


@dataclass(frozen=True)
class Check:
    """`nodes` lead from tensors that were seen to this one: several, where they were fused."""

    tensor: Tensor
    nodes: Sequence[Node]
    backend: str
    error: float
    tolerance: Tolerance
    mismatch: Mismatch | None


@dataclass(frozen=True)
class Scene:
    """The first check that failed, with its stage and that stage's values at the time."""

    check: Check
    stage: SegmentStage
    values: Mapping[Tensor, Array]


class Watcher(Executor):
    """`rtol` and `atol` replace the default tolerances."""

    def __init__(
        self,
        module: Module,
        table: BackendTable,
        entry: int,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        super().__init__(module, table, entry)
        self.rtol, self.atol = rtol, atol
        self.latest: Arrays = {}  # the last value of every tensor that is not constant
        self.checks: dict[Tensor, Check] = {}  # each tensor's first failure, or its largest error
        self.scene: Scene | None = None
        self._tapped: dict[SegmentStage, tuple[SegmentStage | None, list[Tensor]]] = {}

    @staticmethod
    def of(model: Model, rtol: float | None = None, atol: float | None = None) -> Watcher:
        """With the model's settings, and state of its own."""
        executor = model._executor
        return Watcher(executor.module, executor.table, executor.entry, rtol, atol)

    def on_reference(self) -> Watcher:
        """One for the same tensors, with every operator on the reference."""
        table = BackendTable(REFERENCE, {}, self.table.settings, strict=False)
        return Watcher(self.module, table, self.entry)

    def run(
        self, subgraph: int, inputs: Sequence[Array], steps: list[Step] | None = None
    ) -> list[Array]:
        self.latest.update(zip(self.module.graphs[subgraph].inputs, inputs, strict=True))
        return super().run(subgraph, inputs, steps)

    def run_stage(self, stage: Stage, values: Values) -> None:
        if not isinstance(stage, SegmentStage):
            super().run_stage(stage, values)
            self.latest |= _copies(values, [t for node in stage.nodes for t in node.outputs])
            return
        known = _copies(values, [t for node in stage.nodes for t in filter(None, node.inputs)])
        super().run_stage(stage, values)
        seen = self._between_kernels(stage, known) | _copies(values, stage.results)
        self._replay(stage, known, seen)
        self.latest |= known

    def _between_kernels(self, stage: SegmentStage, inputs: Arrays) -> Arrays:
        if stage not in self._tapped:
            self._tapped[stage] = _with_taps(stage)
        tapped, tensors = self._tapped[stage]
        if tapped is None:
            return {}
        values: Values = dict(inputs)
        super().run_stage(tapped, values)
        return {tensor: stage.views[tensor].over(on_host(values[tensor])) for tensor in tensors}

    def _replay(self, stage: SegmentStage, known: Arrays, seen: Arrays) -> None:
        """Fills `known` with what was seen, and with what the reference makes of it elsewhere."""
        behind: dict[Tensor, dict[Node, None]] = {}  # the operators since the last tensors seen
        position = {node: i for i, node in enumerate(stage.nodes)}
        for node in stage.nodes:
            compute([node], known)
            earlier = (n for tensor in filter(None, node.inputs) for n in behind.get(tensor, ()))
            nodes = dict.fromkeys([*earlier, node])
            for tensor in node.outputs:
                if tensor in seen:
                    ordered = sorted(nodes, key=position.__getitem__)
                    self._judge(stage, tensor, ordered, seen[tensor], known)
                    known[tensor] = seen[tensor]
                else:
                    behind[tensor] = nodes

    def _judge(
        self, stage: SegmentStage, tensor: Tensor, nodes: list[Node], actual: Array, known: Arrays
    ) -> None:
        expected, precision = known[tensor], self.table.settings.precision
        operands = [known[t] for t in filter(None, nodes[-1].inputs) if t in known]
        # Where larger operands cancel, the result keeps their rounding errors.
        floor = min(1.0, max((peak(x) for x in operands if x.dtype.kind == "f"), default=0.0))
        tolerance = Tolerance.default(expected, precision, floor).overridden(self.rtol, self.atol)
        found = mismatch(actual, expected, tolerance)
        if found and found.worst and (self.rtol, self.atol) == (None, None):
            found = mismatch(actual, expected, tolerance, _sway(nodes, tensor, known, precision))
        error = largest_error(actual, expected)
        check = Check(tensor, nodes, stage.backend.name, error, tolerance, found)
        before = self.checks.get(tensor)
        if before is None or (not before.mismatch and (found or error > before.error)):
            self.checks[tensor] = check
        if found and self.scene is None:
            self.scene = Scene(check, stage, known)


def compute(nodes: Sequence[Node], values: MutableMapping[Tensor, Array]) -> None:
    """Adds the reference's results to `values`."""
    for node in nodes:
        operands = [values.get(t, t.data) if t else None for t in node.inputs]
        values.update(zip(node.outputs, operation_of(node).compute(node, operands), strict=True))


def largest_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(distance(actual, expected).max(initial=0))


def _copies(values: Values, tensors: Sequence[Tensor]) -> Arrays:
    return {tensor: np.array(on_host(values[tensor])) for tensor in tensors if tensor in values}


def _with_taps(stage: SegmentStage) -> tuple[SegmentStage | None, list[Tensor]]:
    """The stage with more results: the whole buffer of each tensor that kernels store."""
    segment = stage.segment
    hidden = {buffer for kernel in segment.kernels for buffer in kernel.writes}
    hidden -= {view.buffer for view in segment.outputs}
    owners: dict[Buffer, Tensor] = {}
    for tensor in (tensor for node in stage.nodes for tensor in node.outputs):
        if (buffer := stage.views[tensor].buffer) in hidden and tensor not in stage.results:
            owners.setdefault(buffer, tensor)
    if not owners:
        return None, []
    taps = [View(buffer, Layout.dense((buffer.size,))) for buffer in owners]
    tapped = replace(segment, outputs=[*taps, *segment.outputs], resident=frozenset())
    tensors = list(owners.values())
    return replace(stage, segment=tapped, results=[*tensors, *stage.results]), tensors


def _sway(nodes: Sequence[Node], tensor: Tensor, known: Arrays, precision: str) -> Array:
    """How far each element moves when the floats inside a fused layer err as much as they may.

    A FLOOR or a QUANTIZE after a convolution turns a rounding error into a whole step.
    """
    expected = known[tensor]
    sway = np.zeros(expected.shape)
    generator = np.random.default_rng(0)
    for directions in ([1], [-1], [1, -1], [1, -1], [1, -1]):
        shaken = ChainMap({}, known)
        with suppress(Error):  # a shaken index may be out of range
            for node in nodes[:-1]:
                compute([node], shaken)
                for inner in node.outputs:
                    if (value := shaken[inner]).dtype.kind == "f":
                        error = Tolerance.default(value, precision, floor=0).atol
                        moved = value + error * generator.choice(directions, value.shape)
                        shaken[inner] = np.asarray(moved, value.dtype)
            compute(nodes[-1:], shaken)
            if shaken[tensor].shape == expected.shape:
                sway = np.maximum(sway, distance(shaken[tensor], expected))
    return sway
