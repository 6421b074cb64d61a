"""Checks another runtime's dump, and names the first operator whose own result is off.

The reference runs the model, and after each operator the dumped result replaces its own. Every
operator is thus judged on the operands that the other runtime gave it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tflrun.backends.table import REFERENCE
from tflrun.devtools.comparing.backends import Comparison, Fault, Layer, Operator
from tflrun.devtools.comparing.foreign import Dumped
from tflrun.devtools.comparing.watch import Check, Watcher, compute, largest_error
from tflrun.devtools.testing.cases import Steps
from tflrun.devtools.tolerance import Mismatch, Tolerance, check_outputs, distance, mismatch
from tflrun.errors import Error, InputError
from tflrun.io.quantization import dequantized, quantization_of, real_range
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import FLOAT32, Array
from tflrun.log import warn
from tflrun.model import Model, introspect
from tflrun.ops import operation_of
from tflrun.runtime.ports import Port, ports
from tflrun.runtime.tracing import Arrays, TracedStep

DUMP = "dump"  # stands where a report names a backend
# How much further from the exact result than the reference's a quantized value may lie, in steps.
# Kernels that round once or twice, or in floats, disagree only this close to a tie.
_ROUNDING_MARGIN = 0.1


def dumped_inputs(
    model: Model, dump: Mapping[Tensor, Dumped], sized: Sequence[Port]
) -> list[Array]:
    """Return the inputs that the dump holds. An array, unlike a raw file, sizes its free axes."""
    arrays = []
    for port, tensor in zip(sized, introspect(model).graph.inputs, strict=True):
        if (entry := dump.get(tensor)) is None:
            raise InputError(f"the dump lacks the input {port.name!r}: give it with --input")
        free = -1 in port.shape_signature and entry.array.ndim == len(port.shape)
        shape = entry.array.shape if free and not (entry.raw or entry.nchw) else port.shape
        arrays.append(port.accept(entry.fitted(tensor, shape)))
    return arrays


def compare_with_dump(
    model: Model,
    steps: Steps,
    dump: Mapping[Tensor, Dumped],
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Judge a dump that was made after the last of these steps."""
    replay = _Replay(introspect(model), rtol, atol, REFERENCE)
    reference, graph, (*earlier, last) = replay.on_reference(), replay.graph, steps
    for inputs in earlier:
        replay.run(inputs)
        reference.run(inputs)
    after = {slot.before: slot.after for slot in graph.state}
    replay.dump = {after.get(tensor, tensor): entry for tensor, entry in dump.items()}
    pairs = zip(graph.inputs, last, strict=True)
    theirs = [dump[t].fitted(t, array.shape) if t in dump else array for t, array in pairs]
    reference.run(last)
    replay.run(theirs)
    if not replay.checks:
        raise InputError("the dump holds no operator's result: only inputs or constants")
    folded = {tensor for node in graph.folded for tensor in node.outputs}  # a delegate skips these
    _check_constants({tensor: entry for tensor, entry in dump.items() if tensor not in folded})

    def differences(ends: Sequence[Port], tensors: Sequence[Tensor]) -> list[Mismatch]:
        held = {p.name: t for p, t in zip(ends, tensors, strict=False) if t in replay.dump}
        held = {name: t for name, t in held.items() if t in replay.latest}
        actual, expected = ([run.latest[t] for t in held.values()] for run in (replay, reference))
        precision = replay.settings.precision
        limits = [Tolerance.default(x, precision).overridden(rtol, atol) for x in expected]
        return check_outputs(list(held), actual, expected, limits)

    layers = [
        Layer.of(check, largest_error(replay.latest[tensor], reference.latest[tensor]))
        for tensor, check in replay.checks.items()
    ]
    fault = _fault(replay.failure.check, len(earlier)) if replay.failure else None
    wrong_inputs = differences(model.inputs, graph.inputs)
    outputs = differences(model.outputs, graph.outputs)
    return Comparison(not (fault or wrong_inputs), fault, outputs, layers, (), wrong_inputs)


class _Replay(Watcher):
    """A run on the reference in which `dump` replaces the results that it holds."""

    dump: Mapping[Tensor, Dumped] = {}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self._behind: dict[Tensor, dict[Node, None]] = {}  # the operators since the last dumped
        self._order: dict[Node, int] = {}
        return super().run(inputs)

    def _observe(self, step: TracedStep) -> Arrays:
        self.latest |= step.outputs
        replaced = {}
        for node in step.nodes:
            self._order[node] = len(self._order)
            earlier = (n for t in filter(None, node.inputs) for n in self._behind.get(t, ()))
            nodes = dict.fromkeys([*earlier, node])
            for tensor in node.outputs:
                if tensor in self.dump and tensor in step.outputs:
                    actual = self.dump[tensor].fitted(tensor, step.outputs[tensor].shape)
                    theirs = step._replace(backend=DUMP, outputs={tensor: actual})
                    self._judge(
                        theirs, tensor, sorted(nodes, key=self._order.__getitem__), self.latest
                    )
                    replaced[tensor] = actual
                else:
                    self._behind[tensor] = nodes
        self.latest |= replaced
        return replaced

    def _slack(self, nodes: Sequence[Node], tensor: Tensor, actual: Array, known: Arrays) -> Array:
        """Also allow a quantized value about as near the exact result as the reference's."""
        if any(operation_of(node).effects or operation_of(node).steers for node in nodes):
            return np.zeros(())  # only the executor can run these again
        slack = super()._slack(nodes, tensor, actual, known)
        port = _port(tensor)
        if (quantization := quantization_of(port)) and quantization.per_tensor:
            exact = _in_floats(nodes[-1], tensor, known)
            if exact is not None and exact.shape == actual.shape:
                exact = exact.clip(*real_range(port))
                theirs, ours = (abs(dequantized(x, port) - exact) for x in (actual, known[tensor]))
                rounded = theirs <= ours + _ROUNDING_MARGIN * quantization.scale
                slack = np.maximum(slack, distance(actual, known[tensor]) * rounded)
        return slack


def _in_floats(node: Node, result: Tensor, known: Arrays) -> Array | None:
    """Compute a quantized operator on real values, if it has a float form."""
    values: Arrays = {}
    floats: dict[Tensor, Tensor] = {}
    for tensor in (*filter(None, node.inputs), *node.outputs):
        value, port = known.get(tensor, tensor.values), _port(tensor)
        floats[tensor] = tensor
        if quantization_of(port):
            floats[tensor] = replace(tensor, dtype=FLOAT32, stored_as="FLOAT32", quantization=None)
        if value is not None:
            values[floats[tensor]] = dequantized(value, port)
    if node.op == "QUANTIZE":
        return values[floats[node.input(0)]]
    operands = tuple(floats[tensor] if tensor else None for tensor in node.inputs)
    results = tuple(floats[tensor] for tensor in node.outputs)
    try:
        compute([replace(node, inputs=operands, outputs=results)], values)
    except Error:
        return None
    return values[floats[result]]


def _port(tensor: Tensor) -> Port:
    return ports([tensor], {}, "tensor")[0]


def _fault(check: Check, step: int) -> Fault:
    last, piece = check.nodes[-1], [Operator.of(node) for node in check.nodes]
    return Fault(last.index, last.op, last.subgraph, DUMP, step, piece, mismatch=check.mismatch)


def _check_constants(dump: Mapping[Tensor, Dumped]) -> None:
    """Warn of weights that differ, since every later result then differs for that reason."""
    for tensor, entry in dump.items():
        ours, theirs = tensor.values, entry.array
        if ours is None or entry.raw or (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            continue  # a packed or sparse constant is dumped in another form
        if mismatch(theirs, ours, Tolerance.default(ours)):
            warn(f"{entry.place} differs from the model's constant: is it from another file?")
            return
