"""Gives a zero point to the activations that hybrid layers quantize."""

from tflrun.ir.graph import Module


def quantize_asymmetrically(module: Module) -> None:
    """Override what the file says, as LiteRT-LM does. The results are closer to the float model's.

    The option has no effect on a layer whose weights are floats, or whose input is integers.
    """
    for graph in module.graphs:
        for node in graph.nodes:
            if node.op in ("FULLY_CONNECTED", "BATCH_MATMUL") and not node.custom:
                node.options = {**node.options, "asymmetric_quantize_inputs": True}
