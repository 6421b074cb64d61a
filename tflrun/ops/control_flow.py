"""Operators that run other subgraphs. The executor does their work, so they are not fallbacks."""

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Node
from tflrun.ir.types import Array
from tflrun.ops.registry import Operand, Runtime, operation


@operation("WHILE", effects=True, steers=True, forwards=0)
def while_(runtime: Runtime, node: Node, *values: Operand) -> list[Array]:
    options = node.options
    return runtime.loop(options["cond_subgraph_index"], options["body_subgraph_index"], values)


@operation("IF", "STABLEHLO_CASE", effects=True, steers=True, forwards=1)
def branch(runtime: Runtime, node: Node, selector: Array, *values: Operand) -> list[Array]:
    return runtime.call(chosen_branch(node, selector), values)


@operation("STABLEHLO_COMPOSITE", effects=True, steers=True, forwards=0)
def composite(runtime: Runtime, node: Node, *values: Operand) -> list[Array]:
    return runtime.call(node.options["decomposition_subgraph_index"], values)


@operation("CALL_ONCE", effects=True, idempotent=True, steers=True, forwards=0)
def call_once(runtime: Runtime, node: Node) -> list[Array]:
    subgraph = node.options["init_subgraph_index"]
    if ("called", subgraph) not in runtime.resources:
        runtime.call(subgraph, ())
        runtime.resources["called", subgraph] = True
    return []


def chosen_branch(node: Node, selector: Array) -> int:
    """Return the index of the subgraph that an IF or a STABLEHLO_CASE runs."""
    if node.op == "IF":
        return int(
            node.options["then_subgraph_index" if truth(selector) else "else_subgraph_index"]
        )
    branches = node.options["branch_subgraph_indices"]
    if selector.dtype != np.int32 or selector.size != 1 or not branches:
        raise ModelError("it needs one int32 to choose by, and at least one branch")
    index = selector.item()
    return int(branches[index if 0 <= index < len(branches) else -1])


def truth(*results: Array) -> bool:
    """Return the value of a condition, which must be a single bool."""
    if len(results) != 1 or results[0].dtype != np.bool_ or results[0].size != 1:
        raise ModelError("a condition must be one bool")
    return bool(results[0].item())
