"""Describes what a model holds and how it would run, without compiling or running it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tflrun.backends.table import REFERENCE
from tflrun.devtools.arena import plan_arena
from tflrun.errors import Error
from tflrun.ir.blocks import repeats
from tflrun.ir.builder import Builder, Refused
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.kernel import Segment
from tflrun.ir.types import Array, Shape
from tflrun.ir.view import View
from tflrun.loader.module import read_module
from tflrun.model import Model, introspect
from tflrun.ops import operation_of
from tflrun.runtime.inspector import Inspector
from tflrun.runtime.plan import Step


@dataclass(frozen=True)
class Operator:
    """One operator. Shapes are as declared, with -1 where free; `inputs` leaves constants out.

    `flops` counts a multiply-add as two, and is None where only a run can tell. `macs` are the
    multiply-adds of its convolutions and matrix products. `weight_type` is its largest weight's.
    """

    subgraph: int
    index: int
    op: str
    backend: str | None
    reason: str | None
    inputs: list[Shape]
    outputs: list[Shape]
    parameters: int
    flops: int | None
    macs: int | None
    input_types: list[str]
    output_types: list[str]
    weight_type: str | None


@dataclass(frozen=True)
class Footprint:
    """What a model needs on a microcontroller. `peak_operator` has the most live activations."""

    weight_bytes: int
    activation_bytes: int
    peak_operator: str | None
    operator_types: list[str]


@dataclass(frozen=True)
class PlannedStep:
    """Part of a plan. `kind` is upload, download, a kernel's kind, reference, or deferred."""

    backend: str
    kind: str
    operators: list[str]
    shape: Shape | None = None
    tensor: str | None = None


def placed_nodes(model: Model) -> dict[tuple[int, int], Node]:
    """Return the nodes by their subgraph and index, which is how placements name them."""
    graphs = introspect(model).module.graphs
    return {(n.subgraph, n.index): n for graph in graphs for n in (*graph.folded, *graph.nodes)}


def operators(model: Model) -> list[Operator]:
    nodes, found = placed_nodes(model), []
    counted: set[Tensor] = set()  # shared weights belong to their first user
    for placement in model.placement:
        node, runs = nodes[placement.subgraph, placement.index], placement.backend is not None
        operands = list(filter(None, node.inputs))
        activations = [tensor for tensor in operands if tensor.data is None]
        weights = [tensor for tensor in operands if runs and _is_weight(tensor)]
        own = set(weights) - counted
        counted |= own
        largest = max(weights, key=lambda tensor: math.prod(tensor.shape), default=None)
        flops, macs = _work(node) if runs else (0, 0)
        found.append(
            Operator(
                placement.subgraph,
                placement.index,
                placement.op,
                placement.backend,
                placement.reason,
                inputs=list(map(declared_shape, activations)),
                outputs=list(map(declared_shape, node.outputs)),
                parameters=sum(math.prod(tensor.shape) for tensor in own),
                flops=flops,
                macs=macs,
                input_types=list(map(_type_name, activations)),
                output_types=list(map(_type_name, node.outputs)),
                weight_type=_type_name(largest) if largest else None,
            )
        )
    return found


def footprint(model: Model) -> Footprint:
    inspector = introspect(model)
    module = read_module(inspector.file)
    for as_stored, graph in zip(module.graphs, inspector.module.graphs, strict=False):
        for tensor, resized in zip(as_stored.tensors, graph.tensors, strict=False):
            tensor.shape = resized.shape  # it differs after --shape
    size, peak = plan_arena(module)
    return Footprint(
        module.weight_bytes,
        size,
        f"{peak.op} {place(peak.subgraph, peak.index)}" if peak else None,
        sorted({node.op for graph in module.graphs for node in graph.nodes}),
    )


def planned_steps(model: Model) -> list[PlannedStep]:
    """Return the steps of the last run or, before any, of a run with the declared shapes."""
    inspector = introspect(model)
    on_device: dict[int, str] = {}
    return [row for step in inspector.steps for row in _steps(step, inspector, on_device)]


def devices_used(model: Model) -> dict[str, str]:
    """Return the device of each backend that has work in the plan."""
    inspector, used = introspect(model), {}
    for step in inspector.steps:
        if step.call:
            used[step.call.backend] = inspector.backend(step.call.backend).device_name
    on_host = (step for step in inspector.steps if step.in_numpy)
    nodes = (inspector.module.graphs[step.subgraph].nodes[step.start] for step in on_host)
    if not all(operation_of(node).steers for node in nodes):
        used[REFERENCE] = "NumPy"
    return used


def declared_shape(tensor: Tensor) -> Shape:
    return tuple(-1 if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape))


def shape_text(shape: Shape) -> str:
    """Format a shape as "?x224x224x3", which is short enough for a table or an edge."""
    return "x".join("?" if extent < 0 else str(extent) for extent in shape) or "scalar"


def placed_operators(step: Step) -> list[tuple[int, int, str]]:
    """Return the subgraph, index and type of each operator that a step runs."""
    return [(p.subgraph, p.index, p.op) for p in step.placements if p.backend]


def operator_names(operators: Iterable[tuple[int, int, str]]) -> list[str]:
    """Return names such as "CONV_2D 12", or "ADD 2:0" for the first operator of subgraph 2."""
    return [f"{op} {place(subgraph, index)}" for subgraph, index, op in sorted(set(operators))]


def place(subgraph: int, index: int) -> str:
    return f"{subgraph}:{index}" if subgraph else str(index)


def _is_weight(tensor: Tensor) -> bool:
    """Whether a tensor counts as a weight. Unquantized integers are axes, shapes and paddings."""
    return tensor.data is not None and (tensor.dtype.kind == "f" or bool(tensor.quantization))


def _type_name(tensor: Tensor) -> str:
    return tensor.stored_as.lower() or str(tensor.dtype)


def _work(node: Node) -> tuple[int, int] | tuple[None, None]:
    """Count a node's flops and multiply-adds.

    The flops are those of its contractions and windows, or else of its largest kernel.
    """

    def unknown(view: View) -> Array:
        raise Refused

    def view(tensor: Tensor) -> View:
        return View.new(tensor.shape, tensor.dtype) if tensor.data is None else View.of(tensor.data)

    build = Builder(node, unknown)
    try:
        operation_of(node).lower(build, [view(t) if t else None for t in node.inputs])
    except (Refused, Error):
        return None, None
    times = repeats(Segment((), (), build.kernels, jumps=build.jumps))
    flops = [(kernel, kernel.flops * n) for kernel, n in zip(build.kernels, times, strict=True)]
    in_cores = sum(count for kernel, count in flops if kernel.core)
    largest = max((count for kernel, count in flops if kernel.kind != "permute"), default=0)
    with_weights = sum(count for kernel, count in flops if len(kernel.operands) == 2)
    return in_cores or largest, with_weights // 2


def _steps(step: Step, inspector: Inspector, on_device: dict[int, str]) -> Iterator[PlannedStep]:
    """Describe one step. `on_device` gives the backend of each tensor id that is off the host."""
    nodes = inspector.module.graphs[step.subgraph].nodes[step.start : step.end]
    tensors = {t.id: t for node in nodes for t in (*node.inputs, *node.outputs) if t}

    def downloads(wanted: Iterable[Tensor | None]) -> Iterator[PlannedStep]:
        for t in filter(None, wanted):
            if t.id in on_device:
                yield PlannedStep(on_device.pop(t.id), "download", [], t.shape, t.name)

    if step.in_numpy:
        operation = operation_of(nodes[0])
        if not operation.shapes_only:
            yield from downloads(nodes[0].inputs[: operation.forwards])
        yield PlannedStep(REFERENCE, "reference", operator_names(placed_operators(step)))
    elif call := step.call:
        backend, shapes = call.backend, dict(step.guards.shapes)
        remote = not inspector.backend(backend).shares_host_memory
        arriving = [tensors[t] for t, _ in call.inputs if on_device.get(t) != backend]
        yield from downloads(arriving)
        for tensor in arriving if remote else ():
            yield PlannedStep(backend, "upload", [], shapes.get(tensor.id), tensor.name)
        for kernel in call.kernels:
            yield PlannedStep(backend, kernel.kind, operator_names(kernel.operators), kernel.shape)
        for result, shape in zip(call.results, call.result_shapes, strict=True) if remote else ():
            if result in call.resident:
                on_device[result] = backend
            else:
                yield PlannedStep(backend, "download", [], shape, tensors[result].name)
    elif step.deferred:
        for p in step.placements:
            yield PlannedStep(p.backend or "", "deferred", [f"{p.op} {place(p.subgraph, p.index)}"])
