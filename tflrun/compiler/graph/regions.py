"""Attaches to a StableHLO operator its region: the subgraph that combines two elements."""

from tflrun.compiler.graph.calls import callees
from tflrun.ir.graph import Module


def attach_regions(module: Module) -> None:
    for node in (node for graph in module.graphs for node in graph.nodes):
        if node.op in ("STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER"):
            (index,) = callees(node)
            node.region = module.graphs[index]
