"""Runs a model's real plan, and checks each layer against the reference on identical inputs.

The reference goes from each tensor that a kernel stores to the next, through those that fusion
keeps in registers.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tflrun.backends.table import REFERENCE
from tflrun.devtools.tolerance import Mismatch, Tolerance, distance, mismatch, peak
from tflrun.errors import Error
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import Array
from tflrun.model import Model, introspect
from tflrun.ops import operation_of
from tflrun.runtime.inspector import Inspector
from tflrun.runtime.tracing import Arrays, TracedStep


@dataclass(frozen=True)
class Check:
    """One tensor's comparison. `nodes` compute it from stored tensors: several, if fused."""

    tensor: Tensor
    nodes: Sequence[Node]
    backend: str
    error: float
    tolerance: Tolerance
    mismatch: Mismatch | None


@dataclass(frozen=True)
class Failure:
    """The first check that failed, with its step and that step's values at the time."""

    check: Check
    step: TracedStep
    values: Mapping[Tensor, Array]


class Watcher:
    """Runs a copy of a model that has its own state. `rtol` and `atol` replace the defaults."""

    def __init__(
        self,
        inspector: Inspector,
        rtol: float | None = None,
        atol: float | None = None,
        backend: str | None = None,
    ) -> None:
        self.rtol, self.atol = rtol, atol
        self.inspector = inspector.traced(self._observe, backend)
        self.graph, self.settings = inspector.graph, inspector.settings
        self.latest: Arrays = {}  # the last value of every tensor that is not constant
        self.checks: dict[Tensor, Check] = {}  # each tensor's first failure, or its largest error
        self.failure: Failure | None = None

    @staticmethod
    def of(model: Model, rtol: float | None = None, atol: float | None = None) -> Watcher:
        return Watcher(introspect(model), rtol, atol)

    def on_reference(self) -> Watcher:
        """Return a watcher for the same tensors, with every operator on the reference."""
        return Watcher(self.inspector, backend=REFERENCE)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self.latest.update(zip(self.graph.inputs, inputs, strict=True))
        return self.inspector.execute(inputs)

    def _observe(self, step: TracedStep) -> Arrays | None:
        known = dict(step.inputs if step.backend else step.outputs)
        if step.backend:
            self._replay(step, known)
        self.latest |= known
        return None

    def _replay(self, step: TracedStep, known: Arrays) -> None:
        """Fill `known` with the tensors that the step stored, and compute the others from them."""
        behind: dict[Tensor, dict[Node, None]] = {}  # the operators since the last stored tensors
        position = {node: i for i, node in enumerate(step.nodes)}
        for node in step.nodes:
            compute([node], known)
            earlier = (n for tensor in filter(None, node.inputs) for n in behind.get(tensor, ()))
            nodes = dict.fromkeys([*earlier, node])
            for tensor in node.outputs:
                if tensor in step.outputs:
                    self._judge(step, tensor, sorted(nodes, key=position.__getitem__), known)
                    known[tensor] = step.outputs[tensor]
                else:
                    behind[tensor] = nodes

    def _judge(self, step: TracedStep, tensor: Tensor, nodes: list[Node], known: Arrays) -> None:
        actual = step.outputs[tensor]
        expected, precision = known[tensor], self.settings.precision
        operands = [known[t] for t in filter(None, nodes[-1].inputs) if t in known]
        # Where larger operands cancel, the result keeps their rounding errors.
        floor = min(1.0, max((peak(x) for x in operands if x.dtype.kind == "f"), default=0.0))
        tolerance = Tolerance.default(expected, precision, floor).overridden(self.rtol, self.atol)
        found = mismatch(actual, expected, tolerance)
        if found and found.worst and (self.rtol, self.atol) == (None, None):
            found = mismatch(actual, expected, tolerance, self._slack(nodes, tensor, actual, known))
        error = largest_error(actual, expected)
        check = Check(tensor, nodes, step.backend or REFERENCE, error, tolerance, found)
        before = self.checks.get(tensor)
        if before is None or (not before.mismatch and (found or error > before.error)):
            self.checks[tensor] = check
        if found and self.failure is None:
            self.failure = Failure(check, step, known)

    def _slack(self, nodes: Sequence[Node], tensor: Tensor, actual: Array, known: Arrays) -> Array:
        """Return how far each element may be off, beyond the default tolerance."""
        return _rounding_spread(nodes, tensor, known, self.settings.precision)


def compute(nodes: Sequence[Node], values: MutableMapping[Tensor, Array]) -> None:
    """Add the reference's results to `values`."""
    for node in nodes:
        operands = [values.get(t, t.data) if t else None for t in node.inputs]
        values.update(zip(node.outputs, operation_of(node).compute(node, operands), strict=True))


def largest_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(distance(actual, expected).max(initial=0))


def _rounding_spread(nodes: Sequence[Node], tensor: Tensor, known: Arrays, precision: str) -> Array:
    """Return how far each element moves if the floats inside a fused layer err by their tolerance.

    A FLOOR or a QUANTIZE after a convolution turns a rounding error into a whole step.
    """
    expected = known[tensor]
    sway = np.zeros(expected.shape)
    generator = np.random.default_rng(0)
    for directions in ([1], [-1], [1, -1], [1, -1], [1, -1]):
        perturbed = ChainMap({}, known)
        with suppress(Error):  # a perturbed index may be out of range
            for node in nodes[:-1]:
                compute([node], perturbed)
                for inner in node.outputs:
                    if (value := perturbed[inner]).dtype.kind == "f":
                        error = Tolerance.default(value, precision, floor=0).atol
                        moved = value + error * generator.choice(directions, value.shape)
                        perturbed[inner] = np.asarray(moved, value.dtype)
            compute(nodes[-1:], perturbed)
            if perturbed[tensor].shape == expected.shape:
                sway = np.maximum(sway, distance(perturbed[tensor], expected))
    return sway
