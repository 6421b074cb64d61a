"""The call graph of a module's subgraphs."""

from collections.abc import Collection, Iterable
from functools import cache
from graphlib import CycleError, TopologicalSorter

from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Module, Node
from tflrun.limits import check_limit
from tflrun.ops import operation_of


def callees(node: Node) -> list[int]:
    """Return the indices of the subgraphs that a builtin operator's options name."""
    found: list[int] = []
    for key in _subgraph_options(*node.options) if node.options and not node.custom else ():
        value = node.options[key]
        found += value if key.endswith("indices") else [value]
    return found


@cache
def _subgraph_options(*keys: str) -> list[str]:
    return [key for key in keys if key.endswith(("subgraph_index", "subgraph_indices"))]


def callees_first(module: Module) -> dict[Graph, Collection[int]]:
    """Return each subgraph with those that it calls, which come first. Recursion is an error."""
    called: dict[int, dict[int, None]] = {index: {} for index in range(len(module.graphs))}
    for index, graph in enumerate(module.graphs):
        for node in graph.nodes:
            for callee in callees(node):
                if callee not in called:
                    raise ModelError(f"{node} runs subgraph {callee}, which does not exist")
                called[index][callee] = None
    try:
        order = list(TopologicalSorter(called).static_order())
    except CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} runs itself: it is recursive") from error
    depths: dict[int, int] = {}
    for index in order:
        depths[index] = max((depths[callee] + 1 for callee in called[index]), default=0)
    check_limit("nesting", max(depths.values()), "subgraphs are nested {} deep")
    return {module.graphs[index]: called[index] for index in order}


def called_from(module: Module, entries: Iterable[int]) -> set[int]:
    """Return the subgraphs that these call, directly or not."""
    pending = list(entries)
    found: set[int] = set()
    while pending:
        direct = {callee for node in module.graphs[pending.pop()].nodes for callee in callees(node)}
        pending += direct - found
        found |= direct
    return found


def has_state_or_effects(graphs: Iterable[Graph]) -> bool:
    """Return whether a run may depend on earlier runs. Merely calling a subgraph does not count."""
    return any(
        graph.state or any(operation_of(n).effects and not callees(n) for n in graph.nodes)
        for graph in graphs
    )


def loop_parts(module: Module) -> tuple[set[int], set[int]]:
    """Return the indices of the subgraphs that are loop conditions, and of the loop bodies."""
    # An unrolled loop leaves aliases, with no options.
    loops = [n.options for g in module.graphs for n in g.nodes if n.op == "WHILE" and n.options]
    return {o["cond_subgraph_index"] for o in loops}, {o["body_subgraph_index"] for o in loops}
