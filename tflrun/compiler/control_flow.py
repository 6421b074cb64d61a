"""Lowers WHILE, IF and STABLEHLO_CASE, with their subgraphs, into the enclosing segment.

That needs shapes that are the same in every iteration and in every branch, and subgraphs that lower
completely for one backend. Otherwise the executor runs the subgraphs, with a plan for each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tflrun.backends.placement import Placement, placed
from tflrun.compiler.graph.counters import deciding_positions
from tflrun.ir import control
from tflrun.ir.builder import Builder, Check, Refused
from tflrun.ir.functions import equal
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ir.kernel import Watch
from tflrun.ir.types import BOOL, INT32
from tflrun.ir.view import View
from tflrun.ops import Alias, operation_of
from tflrun.ops.control_flow import chosen_branch

_MOST_OPERATORS = 8192  # branches that call the same subgraph can multiply it without bound
_MOST_BRANCHES = 64  # they are tested one after another

# Lowers an ordinary operator for the backend, or raises `Refused`.
LowerOperator = Callable[[Builder, Sequence[View | None]], list[View]]


def is_loop_or_branch(node: Node) -> bool:
    return node.op in ("WHILE", "IF", "STABLEHLO_CASE") and type(node) is not Alias


class ControlFlowLowering:
    """Lowers one operator. `placements` then has the operators of its subgraphs.

    No loop starts if one of the `earlier` checks has failed, since its operands may be nonsense.
    """

    def __init__(
        self, graphs: Sequence[Graph], backend: str, lower: LowerOperator, earlier: Sequence[Check]
    ) -> None:
        self.placements: list[Placement] = []
        self._graphs, self._backend, self._lower, self._earlier = graphs, backend, lower, earlier

    def lower(self, build: Builder, operands: Sequence[View | None]) -> Sequence[View]:
        """Return the results of `build.node`, or raise `Refused`."""
        node, views = build.node, list(filter(None, operands))
        if not views or len(views) < len(operands):
            raise Refused("an operand is missing")
        if any(view.dtype.kind not in "biuf" for view in views):
            raise Refused("an operand has no kernels")
        results = self._while(build, views) if node.op == "WHILE" else self._case(build, *views)
        if [view.dtype for view in results] != [tensor.dtype for tensor in node.outputs]:
            raise Refused("its subgraph gives other types than it does")
        return results

    def _while(self, build: Builder, initial: list[View]) -> list[View]:
        """Test the condition once before the loop, and then at the end of the body."""
        condition, body = (
            self._graphs[build.node.options[f"{part}_subgraph_index"]] for part in ("cond", "body")
        )
        if not len(initial) == len(body.inputs) == len(body.outputs):
            raise Refused("its body does not give what it takes")
        enters = _truth(*self._call(build, condition, initial))
        if enters.data is not None and not enters.data.all():
            return initial
        # What the body only hands on stays as it is, so that weights remain constants.
        changing = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]
        values = [control.variable(build, x) if i in changing else x for i, x in enumerate(initial)]
        inner = control.nested(build)
        results = self._call(inner, body, values)
        _require_alike(values, results)
        continues = _truth(*self._call(inner, condition, results))
        deciding = deciding_positions(condition, body)
        watched = [values[i].buffer for i in deciding or () if i in changing and values[i].size]
        control.loop(
            build,
            inner,
            list(zip(values, results, strict=True)),
            control.all_passed(build, enters, [*self._earlier, *build.checks]),
            continues,
            watch=Watch(str(build.node), None if deciding is None else tuple(watched)),
        )
        return values

    def _case(self, build: Builder, selector: View, *operands: View) -> Sequence[View]:
        node = build.node
        if selector.data is not None:
            return self._call(build, self._graphs[chosen_branch(node, selector.data)], operands)
        if node.op == "IF":
            branches = [node.options[f"{part}_subgraph_index"] for part in ("then", "else")]
        elif selector.dtype == INT32 and selector.size == 1:
            branches = node.options["branch_subgraph_indices"]
        else:
            raise Refused("it needs one int32 to choose by")

        def from_branch(number: int, into: Builder) -> Sequence[View]:
            graph = self._graphs[branches[number]]
            if number == len(branches) - 1:  # the last also serves every index out of range
                return self._call(into, graph, operands)
            is_chosen = partial(equal, number)
            chosen = _truth(selector) if node.op == "IF" else into.apply(is_chosen, selector)
            then, otherwise = control.nested(into), control.nested(into)
            values, others = self._call(then, graph, operands), from_branch(number + 1, otherwise)
            _require_alike(values, others)
            return control.branch(into, chosen, (then, values), (otherwise, others))

        if not 0 < len(branches) <= _MOST_BRANCHES:
            raise Refused("it has no branches, or too many")
        return from_branch(0, build)

    def _call(self, build: Builder, graph: Graph, operands: Sequence[View]) -> list[View]:
        """Lower a subgraph's operators on these operands, and return its outputs."""
        if graph.state or [x.dtype for x in operands] != [tensor.dtype for tensor in graph.inputs]:
            raise Refused("its subgraph has state, or takes other types")
        views = dict(zip(graph.inputs, operands, strict=True))

        def view(tensor: Tensor) -> View:
            if tensor not in views:
                assert tensor.data is not None
                views[tensor] = View.of(tensor.data)
            return views[tensor]

        for node in graph.nodes:
            given = [view(tensor) if tensor else None for tensor in node.inputs]
            views.update(zip(node.outputs, self._operator(build, node, given), strict=True))
        return list(map(view, graph.outputs))

    def _operator(
        self, build: Builder, node: Node, operands: Sequence[View | None]
    ) -> Sequence[View]:
        self.placements.append(placed(node, self._backend))
        if len(self.placements) > _MOST_OPERATORS:
            raise Refused("its subgraphs have too many operators")
        own = replace(control.nested(build), node=node)
        if is_loop_or_branch(node):
            results = self.lower(own, operands)
        elif operation_of(node).effects:
            raise Refused("an operator in its subgraph has side effects")
        else:
            results = self._lower(own, operands)
        if own.counts:
            raise Refused("a shape depends on a value that its subgraph computes")
        control.splice(build, own)
        return results


def _truth(*results: View) -> View:
    if len(results) != 1 or results[0].dtype != BOOL or results[0].size != 1:
        raise Refused("a condition must be one bool")
    return results[0]


def _require_alike(first: Sequence[View], second: Sequence[View]) -> None:
    if [(x.shape, x.dtype) for x in first] != [(x.shape, x.dtype) for x in second]:
        raise Refused("its values change shape")
