"""Gives a model other input shapes than its file declares, to show the plan without a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tflrun.backends.values import placeholder
from tflrun.compiler.graph.fold import shape_arithmetic
from tflrun.errors import InputError, ModelError
from tflrun.ir.builder import Builder, Refused
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import Array, Shape
from tflrun.ir.view import View
from tflrun.limits import Budget
from tflrun.model import Model, introspect
from tflrun.ops import operation_of
from tflrun.runtime.ports import Port


def resize(model: Model, inputs: Sequence[Port]) -> None:
    """Declare these input shapes and those that follow from them, then plan again.

    A tensor whose shape depends on data, or on an operator with no lowering, keeps the file's.
    """
    inspector = introspect(model)
    module, graph = inspector.module, inspector.graph
    views: dict[Tensor, View] = {}
    for tensor, port in zip(graph.inputs, inputs, strict=True):
        views[tensor] = View.new(port.shape, port.dtype)
        if port.has_rank and -1 not in port.shape_signature:
            _declare(tensor, port.shape)
    # A dimension that depends on an assumed size is shown as free, as it is without --shape.
    assumed = {tensor for tensor in graph.inputs if tensor.free_axes or not tensor.has_rank}
    on_shapes = shape_arithmetic(graph)
    with Budget(module.stored_bytes):
        for node in graph.nodes:
            try:
                results = _results(node, views, fold=on_shapes.issuperset(node.outputs))
            except Refused:
                continue
            except ModelError as error:
                raise InputError(f"the model cannot run with this --shape: {error}") from error
            views.update(zip(node.outputs, results, strict=True))
            if assumed.isdisjoint(node.inputs):
                for tensor in node.outputs:
                    _declare(tensor, views[tensor].shape)
            else:
                assumed.update(node.outputs)
    model.inputs = tuple(inputs)
    model.outputs = tuple(
        replace(port, shape=tensor.shape, shape_signature=tensor.shape, has_rank=True)
        if tensor in views and tensor not in assumed
        else port
        for port, tensor in zip(model.outputs, graph.outputs, strict=True)
    )
    inspector.replan()


def _declare(tensor: Tensor, shape: Shape) -> None:
    tensor.shape, tensor.free_axes, tensor.has_rank = shape, (), True


def _results(node: Node, views: dict[Tensor, View], fold: bool) -> list[View]:
    """Return the node's outputs as views. Raise `Refused` if only a run can tell their shapes."""

    def view(tensor: Tensor) -> View:
        if tensor in views:
            return views[tensor]
        if tensor.data is not None:
            return View.of(tensor.data)
        if tensor.free_axes or not tensor.has_rank:
            raise Refused
        return View.new(tensor.shape, tensor.dtype)

    def numbers(operand: View) -> Array:
        if operand.data is None:
            raise Refused
        return operand.data

    def value(tensor: Tensor) -> Array:
        known = view(tensor)
        return placeholder(known.shape, tensor.dtype) if operation.shapes_only else numbers(known)

    operation = operation_of(node)
    if fold and node.outputs:
        operands = [value(tensor) if tensor else None for tensor in node.inputs]
        return list(map(View.of, operation.compute(node, operands)))
    if any(t.dtype.kind not in "biuf" for t in (*filter(None, node.inputs), *node.outputs)):
        raise Refused
    return operation.lower(Builder(node, numbers), [view(t) if t else None for t in node.inputs])
