"""Turns resource variables into state slots, so that a streaming model is one device segment.

A variable qualifies if CALL_ONCE sets it to a constant, and if otherwise only the entry graphs and
their own loops and branches read and assign it. Any other remains a resource on the host.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import dropwhile

import numpy as np

from tflrun.compiler.graph.calls import called_from, callees
from tflrun.ir.graph import Graph, Module, Node, StateSlot, Tensor
from tflrun.ir.types import STRING
from tflrun.ops import Alias

# Operands and outputs of the operators that use a variable.
_ARITY = {"READ_VARIABLE": (1, 1), "ASSIGN_VARIABLE": (2, 0)}

_Calls = Mapping[Node, list[Graph]]  # the loops and branches that may be given more operands


def expose_variables(module: Module) -> None:
    """Replace the reads and assignments of each qualifying variable with a state slot."""
    entries = {0, *(signature.subgraph for signature in module.signatures.values())}
    called = called_from(module, entries)
    roots = [module.graphs[index] for index in sorted(entries - called)]
    once = {node for graph in roots for node in graph.nodes if node.op == "CALL_ONCE"}
    targets = {node.options["init_subgraph_index"] for node in once}
    if len(targets) != 1 or any(node.inputs or node.outputs for node in once):
        return
    (target,) = targets
    from tflrun.compiler.graph.handles import specialize_calls

    later = (n for graph in roots for n in dropwhile(lambda n: n not in once, graph.nodes))
    calls = specialize_calls(module, later)
    inner = [graph for graphs in calls.values() for graph in graphs]
    live = (node for index in entries | called for node in module.graphs[index].nodes)
    others = {i for node in live if node not in once and node not in calls for i in callees(node)}
    initializer = module.graphs[target]
    initial = _constant_assignments(initializer)
    for index in others:
        for node in module.graphs[index].nodes:
            _drop(initial, node.inputs)
    for graph in [initializer, *roots, *inner, *(module.graphs[index] for index in others)]:
        _drop(initial, graph.outputs)
    for graph in [*roots, *inner]:
        _drop_irregular(initial, graph, initialized=graph not in roots)
    for condition in (graphs[0] for call, graphs in calls.items() if call.op == "WHILE"):
        for name in _used(condition.nodes, calls, "ASSIGN_VARIABLE"):  # it can return only a bool
            initial.pop(name, None)
    for graph in roots:
        _make_slots(graph, initial, calls)
    _fold_away(initializer, {node for node in initializer.nodes if _variable(node) in initial})
    if not initializer.nodes:
        for graph in roots:
            _fold_away(graph, once)


def _variable(node: Node) -> str | None:
    """Return the name of the variable that a well-formed read or assignment uses, if constant."""
    if _ARITY.get(node.op) != (len(node.inputs), len(node.outputs)) or None in node.inputs:
        return None
    return next(_names(node.inputs[:1]), None)


def _names(tensors: tuple[Tensor | None, ...]) -> Iterator[str]:
    """Yield the names in constant resource handles. A handle holds `str`, and a string `bytes`."""
    for tensor in filter(None, tensors):
        if tensor.dtype == STRING and tensor.data is not None:
            yield from (name for name in tensor.data.flat if isinstance(name, str))


def _drop(initial: dict[str, Tensor], tensors: tuple[Tensor | None, ...]) -> None:
    for name in _names(tensors):
        initial.pop(name, None)


def _constant_assignments(initializer: Graph) -> dict[str, Tensor]:
    """Return the initial value of each variable that the initializer only sets to a constant."""
    initial, rest = {}, []
    for node in initializer.nodes:
        name = _variable(node)
        if name and node.op == "ASSIGN_VARIABLE" and node.input(1).data is not None:
            initial[name] = node.input(1)
        else:
            rest.append(node)
    for node in rest:
        _drop(initial, node.inputs)
    return initial


def _drop_irregular(initial: dict[str, Tensor], graph: Graph, initialized: bool) -> None:
    """Drop variables used before CALL_ONCE, as another type, or other than to read and assign."""
    for node in graph.nodes:
        initialized |= node.op == "CALL_ONCE"
        name, regular = _variable(node), False
        if initialized and name in initial:
            regular = (node.output if node.outputs else node.input(1)).dtype == initial[name].dtype
        _drop(initial, node.inputs[1:] if regular else node.inputs)


def _used(nodes: Iterable[Node], calls: _Calls, *ops: str) -> Iterator[str]:
    """Yield the variables that the operators of these types use, in subgraphs too."""
    for node in nodes:
        if node.op in ops and (name := _variable(node)):
            yield name
        for graph in calls.get(node, ()):
            yield from _used(graph.nodes, calls, *ops)


def _version(name: str, like: Tensor) -> Tensor:
    return replace(like, name=name, data=None, index=-1)


def _thread(graph: Graph, before: Mapping[str, Tensor], calls: _Calls) -> dict[str, Tensor]:
    """Give each assignment to these variables a tensor of its own, and return the last ones."""
    latest = dict(before)
    for position, node in enumerate(graph.nodes):
        if node in calls:
            _thread_call(node, latest, calls)
        elif (name := _variable(node)) is None or name not in latest:
            continue
        elif node.op == "READ_VARIABLE":
            graph.nodes[position] = Alias.of(node, latest[name], node.output)
        else:
            latest[name] = _version(name, node.input(1))
            graph.nodes[position] = Alias.of(node, node.input(1), latest[name])
    return latest


def _thread_call(call: Node, latest: dict[str, Tensor], calls: _Calls) -> None:
    """Make operands of the variables that a call uses, and results of those that it assigns."""
    is_loop = call.op == "WHILE"
    used, assigned = (set(_used([call], calls, *ops)) for ops in (_ARITY, ["ASSIGN_VARIABLE"]))
    taken = [name for name in latest if name in used]
    given = [name for name in taken if is_loop or name in assigned]
    for number, graph in enumerate(calls[call]):
        parameters = {name: _version(name, latest[name]) for name in taken}
        last = _thread(graph, parameters, calls)
        graph.inputs += tuple(parameters.values())
        if number or not is_loop:
            graph.outputs += tuple(last[name] for name in given)
    results = {name: _version(name, latest[name]) for name in given}
    call.inputs += tuple(latest[name] for name in taken)
    call.outputs += tuple(results.values())
    latest.update({name: results[name] for name in given if name in assigned})


def _make_slots(graph: Graph, initial: Mapping[str, Tensor], calls: _Calls) -> None:
    names = dict.fromkeys(_used(graph.nodes, calls, *_ARITY))
    before = {name: _version(name, initial[name]) for name in names if name in initial}
    latest = _thread(graph, before, calls)
    for name, tensor in before.items():
        dense = np.asarray(initial[name].data, order="C")
        dense.flags.writeable = False
        graph.state.append(StateSlot(name, tensor, latest[name], dense))


def _fold_away(graph: Graph, done: set[Node]) -> None:
    graph.folded += [node for node in graph.nodes if node in done]
    graph.nodes = [node for node in graph.nodes if node not in done]
