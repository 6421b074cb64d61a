"""Corrects quantized outputs that a file declares as floats."""

from tflrun.ir.graph import Graph
from tflrun.ops.operands import is_quantized

# LiteRT ignores the declared type of these operators' outputs, and uses their operands'.
_TYPED_BY_OPERANDS = {
    "ADD", "SUB", "DIV", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM", "EXP",
    "EXPAND_DIMS", "GATHER", "GATHER_ND", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
}  # fmt: skip


def correct_output_types(graph: Graph) -> None:
    """Give a float output that has a scale the type of its quantized operand, as LiteRT does."""
    for node in graph.nodes:
        operand = node.inputs[0] if node.inputs else None
        if node.op in _TYPED_BY_OPERANDS and operand and is_quantized(operand):
            for output in node.outputs:
                if output.dtype.kind == "f" and output.quantization:
                    output.dtype, output.stored_as = operand.dtype, operand.stored_as
