"""Folds constants, and inlines calls whose target is known at compile time.

That covers a composite, a branch on a constant, and a short loop with a constant trip count. Their
operators can then fuse with their neighbours, and a run need not return to the host between them.
"""

from collections.abc import Sequence
from dataclasses import field, replace

from tflrun.classes import dataclass
from tflrun.compiler.graph.fold import fold
from tflrun.compiler.graph.refusals import each_graph
from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Module, Node, Tensor
from tflrun.limits import PYTHON_STEP, check_limit, spend
from tflrun.ops import Alias, operation_of
from tflrun.ops.control_flow import chosen_branch, truth

# Counted in operators. Beyond these, compiling an unrolled loop costs more than it saves. Even on
# the CPU, which can compile the loop itself, a short one runs up to twice as fast unrolled.
_MAX_UNROLLED = 1024
_MAX_UNROLLED_IN_MODULE = 8192


@dataclass
class _Emitted:
    nodes: list[Node] = field(default_factory=list)
    folded: list[Node] = field(default_factory=list)


def inline_and_fold(module: Module) -> None:
    each_graph(_Inliner(module).simplify)(module)


class _Inliner:
    """Simplifies the graphs of one module, which must be given callees first."""

    def __init__(self, module: Module) -> None:
        self._graphs = module.graphs
        self._visited = self._unrolled = self._folded_bytes = 0

    def simplify(self, graph: Graph) -> None:
        emitted = _Emitted()
        for node in graph.nodes:
            self._emit(node, emitted)
        graph.nodes, graph.folded = emitted.nodes, emitted.folded

    def _emit(self, node: Node, into: _Emitted) -> None:
        self._visited += 1
        check_limit(
            "operators", self._visited, "with its calls inlined, the model has {} operators"
        )
        spend(10 * PYTHON_STEP)  # for planning it, later
        if fold(node):
            into.folded.append(node)
            made = [t.data for t in node.outputs if t.data is not None and t.data.flags.owndata]
            self._folded_bytes += 0 if isinstance(node, Alias) else sum(x.nbytes for x in made)
            check_limit("total_bytes", self._folded_bytes, "computed constants take {} bytes")
        elif (results := self._inlined(node, into)) is None:
            into.nodes.append(node)
        elif len(results) != len(node.outputs):
            raise ModelError(f"{node} has {len(node.outputs)} outputs, but gets {len(results)}")
        else:
            for result, output in zip(results, node.outputs, strict=True):
                self._emit(Alias.of(node, result, output), into)

    def _inlined(self, node: Node, into: _Emitted) -> list[Tensor] | None:
        """Inline a call and return the tensors that hold its results, or None if it must stay."""
        if operation_of(node).forwards is None or not node.outputs:
            return None
        if node.op == "WHILE":
            return self._unroll(node, into)
        operands = _operands(node)
        if node.op == "STABLEHLO_COMPOSITE":
            callee = self._graphs[node.options["decomposition_subgraph_index"]]
        elif node.op != "CALL_ONCE" and (selector := node.input(0).data) is not None:
            callee, operands = self._graphs[chosen_branch(node, selector)], operands[1:]
        else:
            return None
        return self._copy(callee, node, operands, into) if _can_be_copied(callee) else None

    def _unroll(self, node: Node, into: _Emitted) -> list[Tensor] | None:
        """Unroll a WHILE whose condition folds to a constant in every iteration."""
        condition, body = (
            self._graphs[node.options[f"{p}_subgraph_index"]] for p in ("cond", "body")
        )
        if not (_can_be_copied(condition) and _can_be_copied(body)):
            return None
        values, unrolled, start = _operands(node), _Emitted(), self._visited
        allowed = min(_MAX_UNROLLED, _MAX_UNROLLED_IN_MODULE - self._unrolled)
        try:
            while self._visited - start < allowed:
                self._visited += 1  # an iteration may have no operators
                answers = [t.data for t in self._copy(condition, node, values, unrolled)]
                if any(answer is None for answer in answers):
                    return None
                if not truth(*(answer for answer in answers if answer is not None)):
                    into.nodes += unrolled.nodes
                    into.folded += unrolled.folded
                    return values
                values = self._copy(body, node, values, unrolled)
            return None
        finally:
            self._unrolled += self._visited - start

    def _copy(
        self, callee: Graph, call: Node, operands: Sequence[Tensor], into: _Emitted
    ) -> list[Tensor]:
        """Emit a copy of the callee's operators on new tensors, and return its outputs."""
        if [t.dtype for t in operands] != [t.dtype for t in callee.inputs]:
            raise ModelError(f"{call}: its operands do not match the inputs of its subgraph")
        copies: dict[Tensor, Tensor] = {}
        for operand, parameter in zip(operands, callee.inputs, strict=True):
            copies[parameter] = operand
            # The callee's operators must see its own scales, not the caller's.
            if operand.quantization or parameter.quantization:
                copies[parameter] = replace(parameter)
                self._emit(Alias.of(call, operand, copies[parameter]), into)
        for node in callee.nodes:
            inputs = tuple(tensor and copies.get(tensor, tensor) for tensor in node.inputs)
            copies.update({tensor: replace(tensor) for tensor in node.outputs})
            outputs = tuple(copies[tensor] for tensor in node.outputs)
            self._emit(replace(node, inputs=inputs, outputs=outputs), into)
        self._visited += len(callee.folded)
        into.folded += callee.folded
        return [copies.get(tensor, tensor) for tensor in callee.outputs]


def _operands(call: Node) -> list[Tensor]:
    if None in call.inputs or (not call.inputs and operation_of(call).forwards):
        raise ModelError(f"{call}: an operand is missing")
    return list(filter(None, call.inputs))


def _can_be_copied(graph: Graph) -> bool:
    """Return whether inlining is safe: a copy would duplicate state, such as a generator's."""
    operations = map(operation_of, graph.nodes)
    return not graph.state and all(op.steers or not op.effects for op in operations)
