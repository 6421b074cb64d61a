"""Gives every tensor an id, by which plans name it. Each load of a file gives the same ids."""

from tflrun.ir.graph import Module, Tensor


def number_tensors(module: Module) -> None:
    tensors: list[Tensor | None] = []
    for graph in module.graphs:
        tensors += [*graph.inputs, *graph.outputs]
        tensors += [tensor for slot in graph.state for tensor in (slot.before, slot.after)]
        tensors += [tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)]
    for number, tensor in enumerate(dict.fromkeys(filter(None, tensors))):
        tensor.id = number
