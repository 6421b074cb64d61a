"""Plans the next stage of a run from the values at hand.

There is no separate shape inference. A lowering yields its own shapes; an operator on the host ends
the stage, and the next one is planned for whatever it produced. Each stage records what it assumed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tflrun.backends.base import Backend
from tflrun.backends.memory import assign_offsets, lifetimes
from tflrun.backends.placement import Placement, placed
from tflrun.backends.table import REFERENCE
from tflrun.compiler.fuse import fuse
from tflrun.compiler.permutes import insert_permutes
from tflrun.errors import BackendError
from tflrun.forking import postponing_forks
from tflrun.ir.buffer import Buffer
from tflrun.ir.builder import Border, Builder, Check, Refused
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.types import Array
from tflrun.ir.view import View
from tflrun.limits import check_limit, limit
from tflrun.ops import operation_of
from tflrun.runtime.assumptions import Assumptions, Changing, ValueNeeded
from tflrun.runtime.auto import is_island
from tflrun.runtime.schedule import Schedule
from tflrun.runtime.stages import HostStage, SegmentStage, Stage, Values, placeholder

_LARGEST_BUFFER = 2**31 - 1  # elements: addresses are int32


@postponing_forks()
def plan_stage(
    schedule: Schedule, start: int, values: Values, unknown: Collection[Tensor] = ()
) -> Stage:
    """`unknown` values have only a shape."""
    last = len(schedule.graph.nodes)
    draft = _Draft(schedule, start, Assumptions(schedule, values, unknown)).filled(last)
    if draft.end - start < last and is_island(schedule.table, draft.backend, draft.kernels):
        anew = _Draft(schedule, start, Assumptions(schedule, values, unknown), on_host=True)
        draft = anew.filled(draft.end)
    return draft.finish()


@dataclass
class _Draft:
    schedule: Schedule
    start: int
    assumed: Assumptions
    on_host: bool = False
    backend: Backend | None = None
    host_node: Node | None = None
    placements: list[Placement] = field(default_factory=list)
    borders: dict[View, Border] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    exported: set[Buffer] = field(default_factory=set)

    @property
    def end(self) -> int:
        return self.start + len(self.placements)

    def filled(self, stop: int) -> _Draft:
        """With as many of the operators before `stop` as belong together."""
        for position in range(self.start, stop):
            try:
                if not self.add(self.schedule.graph.nodes[position]):
                    break
            except ValueNeeded:
                if self.end == self.start:
                    raise
                break
        return self

    def add(self, node: Node) -> bool:
        """Take the operator if it belongs in this stage. Says whether more may follow."""
        rows, mark = self.schedule.rows(node, self.on_host), self.assumed.mark()
        try:
            if rows[0] != REFERENCE and self._fold(node):
                return True
            backend, reason, build, results = self._choose(node, rows)
        except Changing as refusal:
            self.assumed.retract(mark)
            backend, reason, build, results = None, self._pass_on(node, refusal), None, []
        if self.placements and (backend is None or self.backend not in (None, backend)):
            self.assumed.retract(mark)
            return False
        if reason and self.schedule.table.strict:
            raise BackendError(f"{node} cannot stay on {rows[0]}, and the run is strict ({reason})")
        home = backend.name if backend else self._home_of_host_operator(node, rows)
        self.placements.append(placed(node, home, reason))
        if backend is None or build is None:
            self.host_node = node
            return False
        self.backend = backend
        self.kernels += build.kernels
        self.checks += build.checks
        self.assumed.views.update(zip(node.outputs, results, strict=True))
        return True

    def _pass_on(self, node: Node, refusal: Changing) -> str | None:
        """What follows from a changing shape changes too. Shape arithmetic is no fallback."""
        schedule = self.schedule
        schedule.changing_shapes.update(tensor for tensor in node.outputs if tensor.free_axes)
        if not schedule.shape_arithmetic.issuperset(node.outputs):
            return str(refusal)
        schedule.changing_values.update(node.outputs)
        return None

    def _home_of_host_operator(self, node: Node, rows: Sequence[str]) -> str:
        """Control flow is where its subgraphs start."""
        if operation_of(node).forwards is None:
            return REFERENCE
        opened = map(self.schedule.table.open, rows[:-1])
        return next((backend.name for backend in opened if not isinstance(backend, str)), REFERENCE)

    def _fold(self, node: Node) -> bool:
        """Compute it now if it follows from shapes alone. Says whether it did."""
        operation = operation_of(node)
        if not node.outputs or not self.schedule.shape_arithmetic.issuperset(node.outputs):
            return False

        def numbers(tensor: Tensor) -> Array:
            view = self.assumed.view(tensor)
            if operation.shapes_only:
                return placeholder(view.shape, tensor)
            return self.assumed.read_on_host(view)

        operands = [numbers(tensor) if tensor else None for tensor in node.inputs]
        results = map(View.of, operation.compute(node, operands))
        self.assumed.views.update(zip(node.outputs, results, strict=True))
        self.placements.append(placed(node, None))
        return True

    def _choose(
        self, node: Node, rows: Sequence[str]
    ) -> tuple[Backend | None, str | None, Builder | None, list[View]]:
        """The first row that takes the operator, the refusals before it, and its lowering."""
        if rows[0] == REFERENCE or operation_of(node).steers:
            return None, None, None, []
        build = Builder(node, self.assumed.read_on_host, self.borders)
        try:
            results = self._lower(build)
        except Changing:
            raise
        except Refused as refusal:
            return None, str(refusal), None, []
        reasons = []
        for row in rows[:-1]:
            backend = self.schedule.table.open(row)
            if isinstance(backend, str):
                reasons.append(f"{row}: {backend}")
            elif reason := next(filter(None, map(backend.refusal, build.kernels)), None):
                reasons.append(f"{row}: {reason}")
            else:
                return backend, "; ".join(reasons) or None, build, results
        return None, "; ".join(reasons), None, []

    def _lower(self, build: Builder) -> list[View]:
        node, operation = build.node, operation_of(build.node)
        operands: list[View | None] = []
        if operation.lowering is not None:
            for tensor in (*filter(None, node.inputs), *node.outputs):
                if tensor.dtype.kind not in "biuf":
                    raise Refused(f"{tensor.stored_as.lower()} tensors have no kernels")
            operands = [self.assumed.view(tensor) if tensor else None for tensor in node.inputs]
        results = operation.lower(build, operands)
        sizes = [b.size for kernel in build.kernels for b in (*kernel.reads, *kernel.writes)]
        if max([0, *sizes, *(view.size for view in results)]) > _LARGEST_BUFFER:
            raise Refused("a tensor has over 2^31 elements")
        return results

    def finish(self) -> Stage:
        nodes = self.schedule.graph.nodes[self.start : self.end]
        last_read = self.schedule.last_read
        touched = {t for node in nodes for t in (*filter(None, node.inputs), *node.outputs)}
        common: dict[str, Any] = {
            "end": self.end,
            "placements": self.placements,
            "fallbacks": [placement for placement in self.placements if placement.reason],
            "nodes": nodes,
            "shapes": self.assumed.shapes,
            "pinned": self.assumed.pinned,
            "finished": [t for t in touched if last_read[t] < self.end and t.data is None],
        }
        if self.host_node is not None:
            return HostStage(node=self.host_node, **common)
        constants: dict[Tensor, Array] = {}
        results: dict[Tensor, View] = {}
        for node in nodes:
            for tensor in node.outputs:
                if last_read[tensor] >= self.end:
                    data = self.assumed.views[tensor].data
                    if data is None:
                        results[tensor] = self._exported(self.assumed.views[tensor], node)
                    else:
                        constants[tensor] = data
                        data.flags.writeable = False
        if self.backend is None or not (results or self.checks):
            return Stage(constants=constants, **common)
        segment = self._segment(self.backend, results)
        feeds = [self.assumed.feeds[buffer] for buffer in segment.inputs]
        return SegmentStage(
            backend=self.backend,
            segment=segment,
            feeds=feeds,
            orders=dict(feeds),
            results=list(results),
            checks=self.checks,
            views=self.assumed.views,
            constants=constants,
            **common,
        )

    def _exported(self, view: View, node: Node) -> View:
        """A dense buffer of its own. Fusion hands the copy to whichever kernel made the value."""
        whole = view.layout.is_dense and view.size == view.buffer.size
        if whole and view.buffer not in self.assumed.feeds and view.buffer not in self.exported:
            self.exported.add(view.buffer)
            return view
        build = Builder(node, self.assumed.read_on_host)
        copy = build.copy(view)
        self.kernels += build.kernels
        return copy

    def _segment(self, backend: Backend, results: dict[Tensor, View]) -> Segment:
        outputs = [*results.values(), *(check.passed for check in self.checks)]
        stays, may_fail = self.schedule.stays_on_device, bool(self.checks)
        resident = frozenset(v.buffer for t, v in results.items() if stays(t, self.end, may_fail))
        segment = Segment([], outputs, self.kernels, resident)
        segment = fuse(insert_permutes(segment, backend.reads_in_place))
        _check_memory(segment)
        read = {buffer for kernel in segment.kernels for buffer in kernel.reads}
        return replace(segment, inputs=[buffer for buffer in self.assumed.feeds if buffer in read])


def _check_memory(segment: Segment) -> None:
    sizes = {buffer: buffer.nbytes for kernel in segment.kernels for buffer in kernel.writes}
    if sum(sizes.values()) > limit("total_bytes"):
        steps = [[*kernel.reads, *kernel.writes] for kernel in segment.kernels]
        spans = lifetimes([*steps, [view.buffer for view in segment.outputs]])
        check_limit("total_bytes", assign_offsets(sizes, spans, 1)[1], "a run takes {} bytes")
