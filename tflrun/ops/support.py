"""Rejects a model that has unsupported operators, with the cause and a remedy."""

from collections import defaultdict
from collections.abc import Iterable

from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Node
from tflrun.ops.registry import find_operation

_MAX_LISTED = 8
_COMPILED = {
    "edgetpu-custom-op": "The model was compiled for the Edge TPU",
    "ethos-u": "The model was compiled by Vela for an Ethos-U",
    "DISPATCH_OP": "The model was compiled ahead of time for an NPU",
}


def check_supported(graphs: Iterable[Graph]) -> None:
    """Raise a `ModelError` that lists every unsupported operator, if there are any."""
    missing: dict[tuple[str, bool], list[Node]] = defaultdict(list)
    for graph in graphs:
        for node in graph.nodes:
            known = find_operation(node.op)
            if known is None or known.custom != node.custom:
                missing[node.op, node.custom].append(node)
    if missing:
        lines = [f"  {_name(*kind)}: operator {_places(nodes)}" for kind, nodes in missing.items()]
        remedies = dict.fromkeys(_remedy(*kind) for kind in missing)
        raise ModelError("\n".join(["the model has unsupported operators:", *lines, *remedies]))


def _name(op: str, custom: bool) -> str:
    return f"custom {op[:200]!r}" if custom else op


def _places(nodes: list[Node]) -> str:
    places = [f"{n.index} of subgraph {n.subgraph}" if n.subgraph else str(n.index) for n in nodes]
    more = f" and {len(places) - _MAX_LISTED} more" if len(places) > _MAX_LISTED else ""
    return ", ".join(places[:_MAX_LISTED]) + more


def _remedy(op: str, custom: bool) -> str:
    if not custom:
        return "`tflrun ops` lists the supported operators."
    if op in _COMPILED:
        return f"{_COMPILED[op]}, and holds only that chip's code. Use the file from before that."
    if op.startswith("Flex"):
        return (
            "Flex operators are TensorFlow's own kernels, which tflrun does not include. Convert "
            "the model without SELECT_TF_OPS, or write them with tflrun.custom_op and --plugin."
        )
    return "Write a custom operator in NumPy with tflrun.custom_op, and load it with --plugin."
