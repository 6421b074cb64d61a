"""Runs one operator in NumPy, on the values of a run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tflrun.backends.values import DeviceArray, Values, placeholder
from tflrun.ir.graph import Node
from tflrun.ops import Runtime, operation_of
from tflrun.ops.strings import for_strings


class HostOperator:
    def __init__(self, node: Node) -> None:
        operation = operation_of(node)
        self.node = node
        self.operation = replace(operation, reference=for_strings(node, operation.reference))
        forwards = self.operation.forwards
        self.calls_subgraphs = forwards is not None
        self._constants = [tensor and tensor.data for tensor in node.inputs]
        # Each computed operand's position, its tensor, and whether the operator itself reads it.
        # A subgraph takes the others on any device.
        self._computed = [
            (position, tensor.id, forwards is None or position < forwards)
            for position, tensor in enumerate(node.inputs)
            if tensor and tensor.data is None
        ]
        self._results = [tensor.id for tensor in node.outputs]

    def run(self, values: Values, runtime: Runtime) -> None:
        operands: list[Any] = self._constants.copy()
        for position, tensor, is_read in self._computed:
            value = values[tensor]
            if is_read and isinstance(value, DeviceArray):
                if self.operation.shapes_only:
                    value = placeholder(value.shape, value.dtype)
                else:
                    value = values[tensor] = value.download()
            operands[position] = value
        results = self.operation.compute(self.node, operands, runtime)
        values.update(zip(self._results, results))  # noqa: B905
