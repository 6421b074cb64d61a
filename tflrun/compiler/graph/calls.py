"""Which subgraph runs which."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Module, Node
from tflrun.limits import check_limit


def callees(node: Node) -> list[int]:
    """The subgraphs that a builtin names in its options."""
    found: list[int] = []
    for key, value in () if node.custom else node.options.items():
        if key.endswith("subgraph_index"):
            found.append(value)
        elif key.endswith("subgraph_indices"):
            found += value
    return found


def callees_first(module: Module) -> list[Graph]:
    """Every subgraph, after those that it runs. Refuses recursion."""
    called: dict[int, set[int]] = {index: set() for index in range(len(module.graphs))}
    for index, graph in enumerate(module.graphs):
        for node in graph.nodes:
            for callee in callees(node):
                if callee not in called:
                    raise ModelError(f"{node} runs subgraph {callee}, which does not exist")
                called[index].add(callee)
    try:
        order = list(TopologicalSorter(called).static_order())
    except CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} runs itself: it is recursive") from error
    depths: dict[int, int] = {}
    for index in order:
        depths[index] = max((depths[callee] + 1 for callee in called[index]), default=0)
    check_limit("nesting", max(depths.values()), "subgraphs are nested {} deep")
    return [module.graphs[index] for index in order]


def called_from(module: Module, entries: Iterable[int]) -> set[int]:
    """The subgraphs that running these may lead to."""
    pending = list(entries)
    found: set[int] = set()
    while pending:
        direct = {callee for node in module.graphs[pending.pop()].nodes for callee in callees(node)}
        pending += direct - found
        found |= direct
    return found


def loop_parts(module: Module) -> tuple[set[int], set[int]]:
    """The subgraphs that are conditions of loops, and those that are bodies."""
    loops = [node.options for g in module.graphs for node in g.nodes if node.op == "WHILE"]
    loops = [options for options in loops if options]  # not what inlining left of one
    return {o["cond_subgraph_index"] for o in loops}, {o["body_subgraph_index"] for o in loops}
