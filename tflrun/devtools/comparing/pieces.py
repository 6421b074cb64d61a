"""Reduces a failing model to the shortest sequence of its operators that still fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflrun.devtools.comparing.watch import Failure, Watcher, compute
from tflrun.devtools.testing.cases import Case
from tflrun.devtools.tolerance import Tolerance
from tflrun.errors import Error
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ir.types import INT32
from tflrun.loader.writer import write_graph
from tflrun.model import load
from tflrun.ops import Alias, operation_of

_NEIGHBOURS = 8  # on each side: they decide layouts, and what is written in place
_FEW = 12  # each try is a build, so a longer piece is only cut by halves


@dataclass(frozen=True)
class Piece:
    """Some of a model's operators, as a test case. `fails` says whether it shows the fault."""

    nodes: Sequence[Node]
    case: Case
    fails: bool


def smallest_failing_piece(watcher: Watcher, failure: Failure) -> Piece:
    """Find the smallest piece that fails. Each candidate is saved and reloaded, as a user would."""
    tried: dict[tuple[Node, ...], Piece] = {}

    def fails(nodes: Sequence[Node]) -> bool:
        if tuple(nodes) not in tried:
            tried[tuple(nodes)] = _try(nodes, watcher, failure)
        return tried[tuple(nodes)].fails

    layer, segment = list(failure.check.nodes), list(failure.step.nodes)
    first, last = segment.index(layer[0]), segment.index(layer[-1])
    around = segment[max(first - _NEIGHBOURS, 0) : last + 1 + _NEIGHBOURS]
    failing = next(filter(fails, (layer, around, segment)), None)
    return tried[tuple(layer if failing is None else _shrunk(failing, fails))]


def _shrunk(nodes: list[Node], fails: Callable[[list[Node]], bool]) -> list[Node]:
    """Drop operators while the rest fail: from the end first, to keep the earlier of two faults."""
    for from_end in (True, False):
        cut = len(nodes) // 2
        while cut and len(nodes) > _FEW:
            fewer = nodes[:-cut] if from_end else nodes[cut:]
            if fails(fewer):
                nodes, cut = fewer, min(cut, len(fewer) // 2)
            else:
                cut //= 2
    if len(nodes) <= _FEW:
        # A fault may need an exact context, so a shorter piece can fail where a longer one passes.
        nodes = next(filter(fails, (nodes[:end] for end in range(1, len(nodes) + 1))))
        nodes = next(filter(fails, (nodes[start:] for start in reversed(range(len(nodes))))))
        for node in nodes[1:-1]:
            if fails(fewer := [other for other in nodes if other is not node]):
                nodes = fewer
    return nodes


def _try(nodes: Sequence[Node], watcher: Watcher, failure: Failure) -> Piece:
    graph, inputs, outputs = _cut(nodes, failure)
    values = dict(failure.values)
    compute(nodes, values)
    expected = [values[tensor] for tensor in outputs]
    settings = watcher.settings
    tolerances = [
        check.tolerance
        if (check := watcher.checks.get(tensor))
        else Tolerance.default(array, settings.precision).overridden(watcher.rtol, watcher.atol)
        for tensor, array in zip(outputs, expected, strict=True)
    ]
    content = write_graph(graph, watcher.inspector.module)
    facts = {"ops": sorted({node.op for node in graph.nodes}), "oracle": "tflrun:reference"}
    arrays = [failure.values[tensor] for tensor in inputs]
    case = Case(content, [arrays], [expected], tolerances, facts)
    try:
        model = load(content, failure.check.backend, **settings._asdict())
        again = Watcher.of(model, watcher.rtol, watcher.atol)
        again.run(arrays)
    except Error:  # a different fault
        return Piece(nodes, case, fails=False)
    return Piece(nodes, case, fails=again.failure is not None)


def _cut(nodes: Sequence[Node], failure: Failure) -> tuple[Graph, list[Tensor], list[Tensor]]:
    """Return the piece's graph, and the model's tensors that its inputs and outputs stand for.

    State becomes an input that is a variable, so that one run shows what took several.
    """
    made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    read = dict.fromkeys(tensor for node in nodes for tensor in filter(None, node.inputs))
    others = (node for node in failure.step.nodes if node not in nodes)
    needed = {*failure.step.results, *(tensor for node in others for tensor in node.inputs)}
    copies: dict[Tensor, Tensor] = {}
    for tensor in read | made:
        if tensor.data is not None:
            copies[tensor] = tensor
        else:
            value, view = failure.values[tensor], failure.step.views.get(tensor)
            fixed = tensor not in made and view is not None and view.data is not None
            copies[tensor] = replace(
                tensor, shape=value.shape, free_axes=(), data=value if fixed else None
            )
    inputs = [tensor for tensor in read if tensor not in made and copies[tensor].data is None]
    outputs = [tensor for tensor in made if tensor in needed or tensor not in read]
    cut = []
    for node in nodes:
        operands = tuple(tensor and copies[tensor] for tensor in node.inputs)
        updated = [t for i in operation_of(node).updated(node) for t in operands[i : i + 1] if t]
        count = len(node.outputs) - len(updated)
        copies.update(zip(node.outputs[count:], updated, strict=True))
        results = tuple(copies[tensor] for tensor in node.outputs[:count])
        if isinstance(node, Alias):  # from an inlined call or a variable; a file cannot hold it
            shape = np.array(results[0].shape, INT32)
            target = Tensor("shape", shape.shape, INT32, data=shape, stored_as="INT32")
            cut.append(Node("RESHAPE", (*operands, target), results))
        else:
            cut.append(replace(node, inputs=operands, outputs=results))
    ends = [tuple(copies[tensor] for tensor in tensors) for tensors in (inputs, outputs)]
    return Graph("main", ends[0], ends[1], cut, list(copies.values())), inputs, outputs
