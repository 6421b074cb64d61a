"""Lowers operators to kernels, places each on a backend, and groups neighbours into a segment.

There is no separate shape inference. A lowering yields its own shapes. An operator on the host is
a partition by itself, and the next one is made during the run, for whatever that operator gave.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tflrun.backends.base import Backend
from tflrun.backends.memory import assign_offsets, lifetimes
from tflrun.backends.pages import release
from tflrun.backends.placement import Placement, placed
from tflrun.backends.table import REFERENCE
from tflrun.backends.values import Order, Value, placeholder
from tflrun.compiler.analysis import GraphAnalysis
from tflrun.compiler.control_flow import ControlFlowLowering, is_loop_or_branch
from tflrun.compiler.guards import GuardRecorder, Unstable, ValueNeeded
from tflrun.compiler.in_place import donate
from tflrun.compiler.pipeline import run_kernel_passes
from tflrun.errors import BackendError, InputError, ModelError
from tflrun.ir.buffer import Buffer
from tflrun.ir.builder import Border, Builder, Check, Refused
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.kernel import Jump, Kernel, Segment
from tflrun.ir.sizes import FreeSizes, NeedsConstant, is_free
from tflrun.ir.types import COMPLEX64, Array
from tflrun.ir.view import View
from tflrun.limits import check_limit, limit
from tflrun.ops import operation_of

_LARGEST_BUFFER = 2**31 - 1  # elements: addresses are int32
_LEAST_GPU_FLOPS = 2_000_000  # under `auto`, a smaller part does not repay its transfers
_LEAST_RELEASED_BYTES = 1 << 16


def partition(
    analysis: GraphAnalysis,
    start: int,
    values: Mapping[int, Value],
    unknown: Collection[int] = (),
    stop: int | None = None,
) -> Partition:
    """Take as many operators from `start` on as can run together on these values."""
    last = len(analysis.graph.nodes) if stop is None else stop
    part = Partition(analysis, start, GuardRecorder(analysis, values, unknown))
    part.extend(last)
    if len(part.nodes) < last and part.is_small_for_gpu():
        end = part.end
        part = Partition(analysis, start, GuardRecorder(analysis, values, unknown), on_host=True)
        part.extend(end)
    part.finish()
    return part


def free_partition(analysis: GraphAnalysis, start: int, values: Mapping[int, Value]) -> Partition:
    """Partition for the CPU with free sizes. The result is empty if the first operator cannot."""
    guards = GuardRecorder(analysis, values, sizes=FreeSizes())
    part = Partition(analysis, start, guards, on_host=True)
    part.extend(len(analysis.graph.nodes))
    part.finish()
    return part


class Partition:
    """Consecutive operators: one that runs in NumPy, or any number that are folded or lowered.

    After `finish`, `segment` is what there is to compile, if anything. Its inputs are `inputs`, and
    its outputs are `results`, the counts of those that are `counted`, and then `checks`.
    """

    def __init__(
        self, analysis: GraphAnalysis, start: int, guards: GuardRecorder, on_host: bool = False
    ) -> None:
        self.start, self.guards = start, guards
        self.nodes: list[Node] = []
        self.placements: list[Placement] = []
        self.runs_in_numpy = False
        self.backend: Backend | None = None
        self.segment: Segment | None = None
        self.inputs: list[tuple[Tensor, Order]] = []
        self.results: list[Tensor] = []
        self.checks: list[Check] = []
        self.constants: dict[Tensor, Array] = {}  # results that follow from the guards

        self._analysis, self._on_host = analysis, on_host
        self._kernels: list[Kernel] = []
        self._jumps: list[Jump] = []
        self._borders: dict[View, Border] = {}
        self._emitted: dict[Hashable, object] = {}
        self._exported: set[Buffer] = set()
        self._fetched: Sequence[Tensor | None] = ()  # what the next operator reads on the host

    @property
    def end(self) -> int:
        return self.start + len(self.nodes)

    @property
    def counted(self) -> list[Tensor]:
        return list(self.guards.counts)

    @property
    def has_open_loops(self) -> bool:
        """Whether it has a loop that may never end, and that a limit may therefore stop."""
        return any(jump.watch for jump in self._jumps)

    def extend(self, stop: int) -> None:
        for node in self._analysis.graph.nodes[self.start : stop]:
            try:
                if not (self._add_if_free(node) if self.guards.sizes else self._add(node)):
                    break
            except ValueNeeded:
                if not self.nodes:
                    raise
                break

    def is_small_for_gpu(self) -> bool:
        table = self._analysis.table
        if not table.automatic or self.backend is None or self.backend.shares_host_memory:
            return False
        small = sum(kernel.flops for kernel in self._kernels) < _LEAST_GPU_FLOPS
        return small and not isinstance(table.open("cpu"), str)

    def finish(self) -> None:
        """Find the results that later operators need, and run the kernel passes."""
        results: dict[Tensor, View] = {}
        for node in () if self.runs_in_numpy else self.nodes:
            for tensor in node.outputs:
                if self._analysis.last_read[tensor] >= self.end or tensor in self.guards.counts:
                    view = self.guards.views[tensor]
                    if (data := view.data) is None:
                        results[tensor] = self._export(view, node)
                    else:
                        self.constants[tensor] = data
                        data.flags.writeable = False
        if self.backend is not None and (results or self.checks or self.has_open_loops):
            self.segment = self._optimized(self.backend, results)

    def _add_if_free(self, node: Node) -> bool:
        """Take the operator if it compiles with free sizes. Any error is left to an exact step."""
        candidates = self._analysis.candidates(node, self._on_host)
        backend = candidates[0] == "cpu" and self._analysis.table.open("cpu")
        if not isinstance(backend, Backend):
            return False
        mark = self.guards.mark()
        with suppress(NeedsConstant, Refused, InputError, ModelError):
            if self._fold(node):
                return True
            if is_loop_or_branch(node) and self._add_control_flow(node, backend.name):
                return True
            chosen, _, build, results = self._choose(node, candidates)
            if chosen is backend and build:
                self._place(node, backend.name)
                self._append(backend, build, results)
                return True
        self.guards.retract(mark)
        return False

    def _add(self, node: Node) -> bool:
        """Take the operator if it belongs here, and return whether more may follow."""
        candidates, mark = self._analysis.candidates(node, self._on_host), self.guards.mark()
        try:
            if candidates[0] != REFERENCE and self._fold(node):
                return True
            if is_loop_or_branch(node) and self._add_control_flow(node, candidates[0]):
                return True
            backend, reason, build, results = self._choose(node, candidates)
        except Unstable as refusal:
            self.guards.retract(mark)
            backend, reason, build, results = (
                None,
                self._spread_instability(node, refusal),
                None,
                [],
            )
        if self.nodes and (backend is None or self.backend not in (None, backend)):
            self.guards.retract(mark)
            if reason and self.backend and not self.backend.shares_host_memory:
                self._fetched = node.inputs  # so that one transfer brings them all
            return False
        if reason and self._analysis.table.strict:
            first = candidates[0]
            raise BackendError(f"{node} cannot stay on {first}, and the run is strict ({reason})")
        self._place(
            node, backend.name if backend else self._host_placement(node, candidates), reason
        )
        if backend is None or build is None:
            self.runs_in_numpy = True
            return False
        self._append(backend, build, results)
        return True

    def _append(self, backend: Backend, build: Builder, results: Sequence[View]) -> None:
        self.backend = backend
        self._jumps += [jump.shifted(len(self._kernels)) for jump in build.jumps]
        self._kernels += build.kernels
        self.checks += build.checks
        self._emitted |= build.emitted
        for tensor, view in zip(build.node.outputs, results, strict=True):
            self.guards.views[tensor] = view
            if build.counts and view in build.counts:
                self.guards.counts[tensor] = build.counts[view]

    def _add_control_flow(self, node: Node, preferred: str) -> bool:
        """Lower a loop or a branch with its subgraphs if possible, and return whether it was."""
        analysis = self._analysis
        backend = preferred if preferred == REFERENCE else analysis.table.open(preferred)
        if isinstance(backend, str) or not (backend.runs_jumps and analysis.callees):
            return False
        if self.backend not in (None, backend):
            return False

        def lower(build: Builder, operands: Sequence[View | None]) -> list[View]:
            if analysis.candidates(build.node, self._on_host)[0] != preferred:
                raise Refused("an operator in its subgraph belongs on another backend")
            results = self._lower(build, operands)
            if reason := _refusal(backend, build):
                raise Refused(reason)
            return results

        def read_on_host(view: View) -> Array:
            # A later step can know an operand's values, but never those that a subgraph computes.
            known = view.data is not None or self.guards.follows_from_sizes(view)
            if not known and not any(view.buffer is x.buffer for x in operands if x):
                raise Refused("a shape depends on a value that its subgraph computes")
            return self.guards.read_on_host(view)

        mark, borders = self.guards.mark(), dict(self._borders)
        lowering = ControlFlowLowering(analysis.callees, preferred, lower, self.checks)
        build = Builder(node, read_on_host, borders)
        try:
            operands = [self.guards.view(tensor) if tensor else None for tensor in node.inputs]
            results = lowering.lower(build, operands)
        except (Refused, InputError, ModelError):  # a fault counts only if a run reaches it
            self.guards.retract(mark)
            return False
        self._place(node, preferred)
        self.placements += dict.fromkeys(lowering.placements)
        self._append(backend, build, results)
        return True

    def _place(self, node: Node, backend: str | None, reason: str | None = None) -> None:
        self.nodes.append(node)
        self.placements.append(placed(node, backend, reason))

    def _spread_instability(self, node: Node, refusal: Unstable) -> str | None:
        """Mark the outputs unstable too, and return the reason. Shape arithmetic is no fallback."""
        analysis = self._analysis
        analysis.unstable_shapes.update(tensor.id for tensor in node.outputs if tensor.free_axes)
        if not analysis.shape_arithmetic.issuperset(node.outputs):
            return str(refusal)
        analysis.unstable_values.update(tensor.id for tensor in node.outputs)
        return None

    def _host_placement(self, node: Node, candidates: Sequence[str]) -> str:
        """Control flow is reported on the backend that its subgraphs prefer."""
        if operation_of(node).forwards is None:
            return REFERENCE
        opened = map(self._analysis.table.open, candidates[:-1])
        return next((backend.name for backend in opened if not isinstance(backend, str)), REFERENCE)

    def _fold(self, node: Node) -> bool:
        """Compute the operator now if it follows from shapes alone, and return whether it did."""
        operation = operation_of(node)
        if not node.outputs or not self._analysis.shape_arithmetic.issuperset(node.outputs):
            return False
        if self.guards.sizes:
            views = [self.guards.view(tensor) for tensor in filter(None, node.inputs)]
            by_shape = operation.shapes_only
            if any(is_free(*view.shape) if by_shape else view.data is None for view in views):
                return False

        def operand(tensor: Tensor) -> Array:
            view = self.guards.view(tensor)
            if operation.shapes_only:
                return placeholder(view.shape, tensor.dtype)
            return self.guards.read_on_host(view)

        results = operation.compute(node, [operand(t) if t else None for t in node.inputs])
        self.guards.views.update(zip(node.outputs, map(View.of, results), strict=True))
        self._place(node, None)
        return True

    def _choose(
        self, node: Node, candidates: Sequence[str]
    ) -> tuple[Backend | None, str | None, Builder | None, list[View]]:
        """Return the first backend that takes the operator, the refusals, and the lowering."""
        if candidates[0] == REFERENCE or operation_of(node).steers:
            return None, None, None, []
        for_gpu = candidates[0] == "acl_cl"
        build = Builder(node, self.guards.read_on_host, self._borders, for_gpu, self._emitted)
        try:
            results = self._lower(build, (self.guards.view(t) if t else None for t in node.inputs))
        except Unstable:
            raise
        except Refused as refusal:
            return None, str(refusal), None, []
        reasons = []
        for name in candidates[:-1]:
            backend = self._analysis.table.open(name)
            if isinstance(backend, str):
                reasons.append(f"{name}: {backend}")
            elif name == "acl_cl" and _has_complex(node):
                reasons.append(f"{name}: complex64 tensors have no kernels")
            elif reason := _refusal(backend, build):
                reasons.append(f"{name}: {reason}")
            else:
                return backend, "; ".join(reasons) or None, build, results
        return None, "; ".join(reasons), None, []

    def _lower(self, build: Builder, operands: Iterable[View | None]) -> list[View]:
        results, shape_values = _lower(build, operands), self.guards.shape_values
        if shape_values and not build.jumps:
            return shape_values.fold(build.kernels, results)
        return results

    def _export(self, view: View, node: Node) -> View:
        """Give a result a dense buffer of its own. Fusion hands a copy to its producer."""
        whole = view.buffer.data is None and view.layout.is_dense and view.size == view.buffer.size
        if whole and view.buffer not in self.guards.inputs and view.buffer not in self._exported:
            self._exported.add(view.buffer)
            return view
        build = Builder(node, self.guards.read_on_host)
        copy = build.copy(view)
        self._kernels += build.kernels
        return copy

    def _optimized(self, backend: Backend, results: dict[Tensor, View]) -> Segment:
        counts = self.guards.counts
        outputs = [*results.values(), *counts.values(), *(check.passed for check in self.checks)]
        may_fail = bool(self.checks) or self.has_open_loops
        resident = frozenset(
            view.buffer
            for tensor, view in results.items()
            if self._analysis.may_be_resident(tensor, self.end, may_fail)
            and not (is_free(view.size) or tensor in counts or tensor in self._fetched)
        )
        sources, sizes = dict(self.guards.inputs), self.guards.sizes
        segment = Segment(list(sources), outputs, self._kernels, resident, self._jumps, sizes=sizes)
        if not sizes and (carried := self._carried(results)):
            segment = donate(segment, carried, [check.passed.buffer for check in self.checks])
            sources |= {new: sources[carried[new]] for new in segment.donated}
        given = [sources[buffer] for buffer in segment.inputs]
        tensors = {view.buffer: tensor for tensor, view in results.items()}
        self.results = [tensors[view.buffer] for view in segment.outputs[: len(results)]]
        segment, self._kernels = run_kernel_passes(segment, backend), []
        _check_memory(segment)
        touched = {b for kernel in segment.kernels for b in (*kernel.reads, *kernel.writes)}
        pairs = zip(segment.inputs, given, strict=True)
        used = {buffer: source for buffer, source in pairs if buffer in touched}
        self.inputs = list(used.values())
        return replace(segment, inputs=list(used))

    def _carried(self, results: Mapping[Tensor, View]) -> dict[Buffer, Buffer]:
        """Return the input that each carried result may overwrite."""
        inputs = {tensor: b for b, (tensor, order) in self.guards.inputs.items() if order is None}
        olds = {
            view.buffer: self._analysis.may_overwrite(t, self.end) for t, view in results.items()
        }
        return {new: inputs[old] for new, old in olds.items() if old in inputs}


def _lower(build: Builder, operands: Iterable[View | None]) -> list[View]:
    """Lower `build.node`. Viewing an operand adds a guard, so `operands` is read lazily."""
    node, operation = build.node, operation_of(build.node)
    if operation.lowering is None:
        return operation.lower(build, [])
    for tensor in (*filter(None, node.inputs), *node.outputs):
        is_moved = operation.takes_complex and tensor.dtype == COMPLEX64
        if tensor.dtype.kind not in "biuf" and not is_moved:
            raise Refused(f"{tensor.stored_as.lower()} tensors have no kernels")
    results = operation.lower(build, list(operands))
    for tensor in filter(None, node.inputs):
        if tensor.data is not None and tensor.data.nbytes >= _LEAST_RELEASED_BYTES:
            release(tensor.data)  # a lowering that sums its weights has paged them in
    sizes = [b.size for kernel in build.kernels for b in (*kernel.reads, *kernel.writes)]
    if any(size > _LARGEST_BUFFER for size in (*sizes, *(view.size for view in results))):
        raise Refused("a tensor has over 2^31 elements")
    return results


def _refusal(backend: Backend, build: Builder) -> str | None:
    if build.jumps and not (backend.runs_jumps or backend.runs_counted_loops):
        return "its sequence is too long to unroll"
    return next(filter(None, map(backend.refusal, build.kernels)), None)


def _has_complex(node: Node) -> bool:
    return any(t.dtype == COMPLEX64 for t in (*filter(None, node.inputs), *node.outputs))


def _check_memory(segment: Segment) -> None:
    sizes = {buffer: buffer.nbytes for kernel in segment.kernels for buffer in kernel.writes}
    if sum(sizes.values()) > limit("total_bytes"):
        if segment.sizes:  # each run is then checked by this sum, which reuses no memory
            raise NeedsConstant
        touched = [[*kernel.reads, *kernel.writes] for kernel in segment.kernels]
        spans = lifetimes([*touched, [view.buffer for view in segment.outputs]])
        check_limit("total_bytes", assign_offsets(sizes, spans, 1)[1], "a run takes {} bytes")
