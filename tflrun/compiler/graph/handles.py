"""Lets the subgraphs of loops and branches name their variables themselves.

TensorFlow's converter passes them resource handles as operands. Once those are constants, it is
plain which variable each read and assignment uses.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from tflrun.compiler.graph.calls import callees
from tflrun.ir.graph import Graph, Module, Node
from tflrun.ops import operation_of

T = TypeVar("T")


def specialize_calls(module: Module, nodes: Iterable[Node]) -> dict[Node, list[Graph]]:
    """Find the loops and branches in or under `nodes` whose subgraphs nothing else runs.

    Make constants of their handles, and return each one's subgraphs, a loop's condition first.
    """
    uses = Counter(i for graph in module.graphs for node in graph.nodes for i in callees(node))
    uses.update([0, *(signature.subgraph for signature in module.signatures.values())])
    found, pending = {}, list(nodes)
    for node in pending:
        indices = callees(node) if node.op in ("WHILE", "IF", "STABLEHLO_CASE") else []
        if node.op == "WHILE" and indices:
            indices = [node.options[f"{part}_subgraph_index"] for part in ("cond", "body")]
        graphs = [module.graphs[index] for index in indices]
        if graphs and all(uses[index] == 1 for index in indices) and _arities_agree(node, graphs):
            _pass_handles(node, graphs)
            found[node] = graphs
            pending += [inner for graph in graphs for inner in graph.nodes]
    return found


def _arities_agree(call: Node, graphs: list[Graph]) -> bool:
    is_loop = call.op == "WHILE"
    count = len(call.inputs) - (operation_of(call).forwards or 0)
    takes = all(len(graph.inputs) == count for graph in graphs)
    gives = all(len(graph.outputs) == len(call.outputs) for graph in graphs[is_loop:])
    return takes and gives and (not is_loop or count == len(call.outputs))


def _pass_handles(call: Node, graphs: list[Graph]) -> None:
    first, body = operation_of(call).forwards or 0, graphs[-1]
    for at, handle in reversed(list(enumerate(call.inputs[first:]))):
        if not handle or handle.stored_as != "RESOURCE" or handle.data is None:
            continue
        if any(graph.inputs[at].dtype != handle.dtype for graph in graphs):
            continue
        if call.op == "WHILE":
            if body.outputs[at] is not body.inputs[at] or call.outputs[at].dtype != handle.dtype:
                continue
            call.outputs[at].data, call.outputs[at].shape = handle.data, handle.shape
            call.outputs, body.outputs = _without(call.outputs, at), _without(body.outputs, at)
        call.inputs = _without(call.inputs, first + at)
        for graph in graphs:
            graph.inputs[at].data, graph.inputs[at].shape = handle.data, handle.shape
            graph.inputs = _without(graph.inputs, at)


def _without(tensors: tuple[T, ...], position: int) -> tuple[T, ...]:
    return tensors[:position] + tensors[position + 1 :]
