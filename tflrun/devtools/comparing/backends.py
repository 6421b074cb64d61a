"""Compares a backend with the reference, and names the first operator that is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tflrun.backends.placement import Placement
from tflrun.backends.table import REFERENCE
from tflrun.devtools.comparing.watch import Check, Watcher, largest_error
from tflrun.devtools.testing.cases import Case, Steps
from tflrun.devtools.tolerance import Mismatch, Tolerance, check_outputs
from tflrun.ir.graph import Node, Tensor
from tflrun.model import Model


@dataclass(frozen=True)
class Operator:
    index: int
    op: str
    subgraph: int = 0

    @staticmethod
    def of(node: Node) -> Operator:
        return Operator(node.index, node.op, node.subgraph)

    def __str__(self) -> str:
        return str(Node(self.op, (), (), index=self.index, subgraph=self.subgraph))


@dataclass(frozen=True)
class Layer:
    """Operators that were fused. `error` is theirs alone; `drift` includes all before them."""

    operators: Sequence[Operator]
    tensor: str
    backend: str
    error: float
    drift: float | None
    mismatch: Mismatch | None

    @staticmethod
    def of(check: Check, drift: float | None) -> Layer:
        operators = [Operator.of(node) for node in check.nodes]
        name = check.tensor.name
        return Layer(operators, name, check.backend, check.error, drift, check.mismatch)


@dataclass(frozen=True)
class Fault(Operator):
    """The first wrong operator. It may be wrong only together with the rest of `piece`."""

    backend: str = ""
    step: int = 0
    piece: Sequence[Operator] = ()
    reproduced: bool = True  # false if the piece is right once it is cut out
    mismatch: Mismatch | None = None


@dataclass(frozen=True)
class Comparison:
    """The result. `outputs` lists those beyond their tolerance, even if only by accumulation."""

    passed: bool
    first_wrong: Fault | None
    outputs: Sequence[Mismatch]
    layers: Sequence[Layer]
    fallbacks: Sequence[Placement]  # to the reference, where there is nothing to compare
    inputs: Sequence[Mismatch] = ()  # those of a dump that are not the given ones


def compare_with_reference(
    model: Model, steps: Steps, watcher: Watcher
) -> tuple[Comparison, Case | None]:
    """Compare each layer. Stop after the first step with a wrong one, and cut a case from it."""
    reference = watcher.on_reference()
    names, precision = [port.name for port in model.outputs], watcher.settings.precision
    drift: dict[Tensor, float] = {}
    outputs: list[Mismatch] = []
    fault = repro = None
    for step, inputs in enumerate(steps):
        expected = reference.run(inputs)
        actual = watcher.run(inputs)
        for tensor in watcher.checks.keys() & reference.latest.keys():
            error = largest_error(watcher.latest[tensor], reference.latest[tensor])
            drift[tensor] = max(error, drift.get(tensor, 0.0))
        limits = [
            Tolerance.default(array, precision).overridden(watcher.rtol, watcher.atol)
            for array in expected
        ]
        outputs += check_outputs(names, actual, expected, limits, step if len(steps) > 1 else None)
        if watcher.failure:
            fault, repro = _blame(watcher, step)
            break
    layers = [Layer.of(check, drift.get(tensor)) for tensor, check in watcher.checks.items()]
    exact = not any(layer.error for layer in layers)
    unexplained = bool(outputs) and exact and _repeatable(reference, steps)
    fallbacks = [p for p in watcher.inspector.placements if p.reason and p.backend == REFERENCE]
    return Comparison(not (fault or unexplained), fault, outputs, layers, fallbacks), repro


def _blame(watcher: Watcher, step: int) -> tuple[Fault, Case]:
    # Imported late, since it loads the whole schema.
    from tflrun.devtools.comparing.pieces import smallest_failing_piece

    assert watcher.failure is not None
    check, piece = watcher.failure.check, smallest_failing_piece(watcher, watcher.failure)
    last, operators = piece.nodes[-1], [Operator.of(node) for node in piece.nodes]
    where = (last.index, last.op, last.subgraph, check.backend, step)
    return Fault(*where, operators, piece.fails, check.mismatch), piece.case


def _repeatable(reference: Watcher, steps: Steps) -> bool:
    """Whether the reference agrees with itself, as it does not with unseeded random operators."""
    first, second = reference.on_reference(), reference.on_reference()
    return not any(
        largest_error(a, b)
        for inputs in steps
        for a, b in zip(first.run(inputs), second.run(inputs), strict=True)
    )
