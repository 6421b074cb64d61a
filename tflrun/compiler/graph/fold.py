"""Constant folding."""

from tflrun.errors import InputError, ModelError
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ops import operation_of


def fold(node: Node) -> bool:
    """Turn an operator's outputs into constants if all its operands are. Return whether it did."""
    operation = operation_of(node)
    if operation.effects or any(tensor.data is None for tensor in filter(None, node.inputs)):
        return False
    try:
        results = operation.compute(node, [t.data if t else None for t in node.inputs])
    except InputError as error:  # only constants were involved, so the model is at fault
        raise ModelError(*error.args) from error
    for tensor, result in zip(node.outputs, results, strict=True):
        result.flags.writeable = False
        tensor.data, tensor.shape = result, result.shape
    return True


def shape_arithmetic(graph: Graph) -> set[Tensor]:
    """Return the tensors whose values depend only on shapes, and so are constant within a plan."""
    derived: set[Tensor] = set()
    for node in graph.nodes:
        operation = operation_of(node)
        known = all(t.data is not None or t in derived for t in filter(None, node.inputs))
        if operation.shapes_only or (known and not operation.effects):
            derived.update(node.outputs)
    return derived
