"""What a model holds and how it would run. Nothing is compiled, and nothing runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tflrun.backends.table import REFERENCE
from tflrun.errors import Error
from tflrun.ir.builder import Builder, Refused
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import Array, Shape
from tflrun.ir.view import View
from tflrun.model import Model
from tflrun.ops import operation_of
from tflrun.runtime.stages import HostStage, SegmentStage, Stage


@dataclass(frozen=True)
class Operator:
    """Shapes are as the file declares them, with -1 where free; `inputs` leaves constants out.

    `flops` counts a multiply-add as two, and is None where only a run can tell.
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


@dataclass(frozen=True)
class PlannedStep:
    """`kind` is upload, download, a kernel's kind, reference, or deferred to a run."""

    backend: str
    kind: str
    operators: list[str]
    shape: Shape | None = None
    tensor: str | None = None


def placed_nodes(model: Model) -> dict[tuple[int, int], Node]:
    """By subgraph and index, as placements name them."""
    graphs = model._executor.module.graphs
    return {(n.subgraph, n.index): n for graph in graphs for n in (*graph.folded, *graph.nodes)}


def operators(model: Model) -> list[Operator]:
    nodes, found = placed_nodes(model), []
    counted: set[Tensor] = set()  # shared weights belong to their first user
    for placement in model.placement:
        node, runs = nodes[placement.subgraph, placement.index], placement.backend is not None
        operands = list(filter(None, node.inputs))
        weights = {tensor for tensor in operands if runs and _is_weight(tensor)} - counted
        counted |= weights
        found.append(
            Operator(
                placement.subgraph,
                placement.index,
                placement.op,
                placement.backend,
                placement.reason,
                inputs=[declared_shape(tensor) for tensor in operands if tensor.data is None],
                outputs=[declared_shape(tensor) for tensor in node.outputs],
                parameters=sum(math.prod(tensor.shape) for tensor in weights),
                flops=_flops(node) if runs else 0,
            )
        )
    return found


def planned_steps(model: Model) -> list[PlannedStep]:
    """Of the last run; before any, of a run with the declared shapes."""
    on_device: dict[Tensor, str] = {}
    return [step for stage in model._executor.stages for step in _steps(stage, on_device)]


def devices_used(model: Model) -> dict[str, str]:
    """The device of each backend that has work in the plan."""
    stages = model._executor.stages
    used = {s.backend.name: s.backend.device_name for s in stages if isinstance(s, SegmentStage)}
    if any(isinstance(s, HostStage) and not operation_of(s.node).steers for s in stages):
        used[REFERENCE] = "NumPy"
    return used


def declared_shape(tensor: Tensor) -> Shape:
    return tuple(-1 if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape))


def shape_text(shape: Shape) -> str:
    """Such as "?x224x224x3": short enough for a table or an edge."""
    return "x".join("?" if extent < 0 else str(extent) for extent in shape) or "scalar"


def operator_names(nodes: Iterable[Node]) -> list[str]:
    """Such as "CONV_2D 12", or "ADD 2:0" for the first operator of subgraph 2."""
    ordered = sorted({(node.subgraph, node.index, node.op) for node in nodes})
    return [f"{op} {place(subgraph, index)}" for subgraph, index, op in ordered]


def place(subgraph: int, index: int) -> str:
    return f"{subgraph}:{index}" if subgraph else str(index)


def _is_weight(tensor: Tensor) -> bool:
    """Plain integers are axes, shapes and paddings."""
    return tensor.data is not None and (tensor.dtype.kind == "f" or bool(tensor.quantization))


def _flops(node: Node) -> int | None:
    """From its own lowering: its contractions and windows, or else its largest arithmetic step."""

    def unknown(view: View) -> Array:
        raise Refused

    def view(tensor: Tensor) -> View:
        return View.new(tensor.shape, tensor.dtype) if tensor.data is None else View.of(tensor.data)

    build = Builder(node, unknown)
    try:
        operation_of(node).lower(build, [view(t) if t else None for t in node.inputs])
    except (Refused, Error):
        return None
    cores = [kernel.flops for kernel in build.kernels if kernel.core]
    return sum(cores) or max((k.flops for k in build.kernels if k.kind != "permute"), default=0)


def _steps(stage: Stage, on_device: dict[Tensor, str]) -> Iterator[PlannedStep]:
    def downloads(tensors: Sequence[Tensor | None]) -> Iterator[PlannedStep]:
        for tensor in filter(None, tensors):
            if tensor in on_device:
                yield PlannedStep(on_device.pop(tensor), "download", [], tensor.shape, tensor.name)

    if isinstance(stage, HostStage):
        operation = operation_of(stage.node)
        if not operation.shapes_only:
            yield from downloads(stage.node.inputs[: operation.forwards])
        yield PlannedStep(REFERENCE, "reference", operator_names([stage.node]))
    elif isinstance(stage, SegmentStage):
        backend, segment = stage.backend.name, stage.segment
        remote = not stage.backend.shares_host_memory
        arriving = [feed.tensor for feed in stage.feeds if on_device.get(feed.tensor) != backend]
        yield from downloads(arriving)
        for tensor in arriving if remote else ():
            yield PlannedStep(backend, "upload", [], stage.shapes.get(tensor), tensor.name)
        for kernel in segment.kernels:
            yield PlannedStep(backend, kernel.kind, operator_names(kernel.nodes), kernel.shape)
        for tensor, view in zip(stage.results, segment.outputs, strict=False) if remote else ():
            if view.buffer in segment.resident:
                on_device[tensor] = backend
            else:
                yield PlannedStep(backend, "download", [], view.shape, tensor.name)
    else:
        for p in stage.placements:
            if p.backend and not stage.nodes:
                yield PlannedStep(p.backend, "deferred", [f"{p.op} {place(p.subgraph, p.index)}"])
