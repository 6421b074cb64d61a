"""Unpacks the 2-bit and 4-bit constants that some reader needs as bytes. The rest stay packed."""

from tflrun.ir.graph import Graph

_READ_PACKED = {("FULLY_CONNECTED", 1), ("EMBEDDING_LOOKUP", 1)}  # an operator, and its operand


def unpack_constants(graph: Graph) -> None:
    needed = [*graph.inputs, *graph.outputs, *(t for t in graph.tensors if t.variable)]
    for node in graph.nodes:
        needed += node.outputs
        for position, tensor in enumerate(node.inputs):
            if tensor and (node.custom or (node.op, position) not in _READ_PACKED):
                needed.append(tensor)
    for tensor in needed:
        if tensor.packed_bits:
            tensor.data, tensor.packed_bits = tensor.values, 0
