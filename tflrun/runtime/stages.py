"""The pieces of a plan. Each is bound once, and replayed while its guards hold."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tflrun.backends.base import Backend, DeviceArray, Program, Timing, Value, on_host
from tflrun.backends.placement import Placement
from tflrun.errors import InputError
from tflrun.forking import postponing_forks
from tflrun.ir.builder import Check
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.kernel import Segment
from tflrun.ir.types import Array, Shape
from tflrun.ir.view import View
from tflrun.limits import PROGRAM_START, spend
from tflrun.ops import Runtime, operation_of

Values = dict[Tensor, Value]


class Feed(NamedTuple):
    """A tensor that a segment reads. `order` has its axes as stored, unless they are in order."""

    tensor: Tensor
    order: tuple[int, ...] | None


class Step(NamedTuple):
    """One timed step of a run."""

    backend: str
    nodes: tuple[Node, ...]
    timing: Timing


@dataclass(eq=False, kw_only=True)
class Stage:
    """Covers the operators up to position `end`. This base only supplies what was folded."""

    end: int
    placements: Sequence[Placement]
    nodes: Sequence[Node] = ()
    shapes: Mapping[Tensor, Shape] = field(default_factory=dict)
    orders: Mapping[Tensor, tuple[int, ...] | None] = field(default_factory=dict)
    pinned: Mapping[Tensor, Array] = field(default_factory=dict)
    constants: Mapping[Tensor, Array] = field(default_factory=dict)
    finished: Sequence[Tensor] = ()  # what nothing later reads
    fallbacks: Sequence[Placement] = ()  # those of its placements that no run has reported yet

    def holds_for(self, values: Values) -> bool:
        for tensor, shape in self.shapes.items():
            if values[tensor].shape != shape:
                return False
        for tensor, order in self.orders.items():
            if storage_order(values[tensor]) != order:
                return False
        for tensor, numbers in self.pinned.items():
            value = values[tensor]
            if value is not numbers and not same_numbers(value, numbers):
                return False
        return True

    def run(self, values: Values, runtime: Runtime, steps: list[Step] | None) -> None:
        """Adds its results to `values`, and its timings to `steps` if there are any."""
        values.update(self.constants)


@dataclass(eq=False, kw_only=True)
class HostStage(Stage):
    """One operator, by its reference."""

    node: Node

    def run(self, values: Values, runtime: Runtime, steps: list[Step] | None) -> None:
        start = time.perf_counter()
        node, operation = self.node, operation_of(self.node)
        read = node.inputs[: operation.forwards]
        operands: list[Any] = [t and host_operand(t, values, operation.shapes_only) for t in read]
        operands += [
            t and (values[t] if t.data is None else t.data) for t in node.inputs[len(read) :]
        ]
        values.update(zip(node.outputs, operation.compute(node, operands, runtime), strict=True))
        if steps is not None and operation.forwards is None:  # a subgraph times its own steps
            timing = Timing("reference", start, time.perf_counter() - start)
            steps.append(Step("reference", (node,), timing))


@dataclass(eq=False, kw_only=True)
class SegmentStage(Stage):
    """A run of operators on one backend. The segment's outputs are `results`, then `checks`."""

    backend: Backend
    segment: Segment
    feeds: Sequence[Feed]
    results: Sequence[Tensor]
    checks: Sequence[Check]
    views: Mapping[Tensor, View]  # where each tensor is, unless fusion did away with its buffer

    _program: Program | None = field(default=None, init=False)

    @property
    def program(self) -> Program:
        if self._program is None:
            with postponing_forks():
                self._program = self.backend.compile(self.segment)
        return self._program

    def __post_init__(self) -> None:
        self.work = PROGRAM_START + sum(kernel.work for kernel in self.segment.kernels)

    def run(self, values: Values, runtime: Runtime, steps: list[Step] | None) -> None:
        spend(self.work)
        inputs = [_as_stored(values[tensor], order) for tensor, order in self.feeds]
        outputs = self.program.run(inputs) if steps is None else self._profile(inputs, steps)
        if self.checks:
            self.verify(outputs)
        values.update(zip(self.results, outputs, strict=False))
        values.update(self.constants)

    def verify(self, outputs: Sequence[Value]) -> None:
        for check, passed in zip(self.checks, outputs[len(self.results) :], strict=True):
            if not on_host(passed):
                raise InputError(f"{check.node}: {check.message}")

    def _profile(self, inputs: Sequence[Value], steps: list[Step]) -> list[Value]:
        program = self.program
        start = time.perf_counter()
        outputs, timings = program.profile(inputs)
        for timing in timings:
            nodes = tuple(dict.fromkeys(node for kernel in timing.kernels for node in kernel.nodes))
            steps.append(
                Step(self.backend.name, nodes, replace(timing, start=start + timing.start))
            )
        return outputs


def host_operand(tensor: Tensor, values: Values, shape_only: bool = False) -> Array:
    if tensor.data is not None:
        return tensor.data
    value = values[tensor]
    if isinstance(value, DeviceArray):
        if shape_only:
            return placeholder(value.shape, tensor)
        value = values[tensor] = value.download()
    return value


def same_numbers(value: Value, numbers: Array) -> bool:
    return value.shape == numbers.shape and on_host(value).tobytes() == numbers.tobytes()


def placeholder(shape: Shape, like: Tensor) -> Array:
    """An array with a shape and a type, and no storage to speak of."""
    return np.broadcast_to(np.zeros((), like.dtype), shape)


def storage_order(value: Value) -> tuple[int, ...] | None:
    """How a transposed array is stored, so that it can be read in place. Any other is None."""
    if isinstance(value, DeviceArray) or value.flags.c_contiguous:
        return None
    order = tuple(sorted(range(value.ndim), key=lambda axis: -value.strides[axis]))
    return order if value.transpose(order).flags.c_contiguous else None


def _as_stored(value: Value, order: tuple[int, ...] | None) -> Value:
    if isinstance(value, DeviceArray):
        return value
    return np.ascontiguousarray(value if order is None else value.transpose(order))
