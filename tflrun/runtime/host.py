"""Runs one operator in NumPy, on the values of a run."""

from __future__ import annotations

from typing import Any

from tflrun.backends.values import DeviceArray, Values, placeholder
from tflrun.ir.graph import Node, Tensor
from tflrun.ops import Runtime, operation_of


class HostOperator:
    def __init__(self, node: Node) -> None:
        self.node, self._operation = node, operation_of(node)
        self.calls_subgraphs = self._operation.forwards is not None
        self._read = node.inputs[: self._operation.forwards]
        self._forwarded = node.inputs[len(self._read) :]
        self._results = [tensor.id for tensor in node.outputs]

    def run(self, values: Values, runtime: Runtime) -> None:
        operands: list[Any] = [t and self._on_host(t, values) for t in self._read]
        for tensor in self._forwarded:  # a subgraph takes these on any device
            operands.append(tensor and (values[tensor.id] if tensor.data is None else tensor.data))
        results = self._operation.compute(self.node, operands, runtime)
        values.update(zip(self._results, results, strict=True))

    def _on_host(self, tensor: Tensor, values: Values) -> Any:
        if tensor.data is not None:
            return tensor.data
        value = values[tensor.id]
        if isinstance(value, DeviceArray):
            if self._operation.shapes_only:
                return placeholder(value.shape, tensor.dtype)
            value = values[tensor.id] = value.download()
        return value
