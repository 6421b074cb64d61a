"""Everything that is done to a model once, between reading it and planning a run."""

from tflrun.compiler.graph.calls import called_from, callees, callees_first, loop_parts
from tflrun.compiler.graph.counters import hoist_counters
from tflrun.compiler.graph.dataflow import check_dataflow
from tflrun.compiler.graph.inline import Inliner
from tflrun.compiler.graph.output_types import correct_output_types
from tflrun.compiler.graph.regions import attach_regions
from tflrun.compiler.graph.sensitivity import mark_noise_sensitive
from tflrun.compiler.graph.state import expose_state
from tflrun.compiler.graph.variables import expose_variables
from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Module
from tflrun.limits import Budget
from tflrun.ops import check_supported


class EntryRefused(ModelError):
    """The subgraph that was asked for cannot run, but these signatures can."""

    runnable: list[str]


def prepare(module: Module, entry: int = 0) -> Module:
    """Prepare every subgraph, and fail if `entry` cannot run.

    Any other that cannot run only keeps its `refusal`: an on-device training model has Flex
    operators in signatures that inference never uses.
    """
    inliner, order = Inliner(module), callees_first(module)
    try:  # before any nodes are dropped, so that one message names all that `entry` lacks
        check_supported(module.graphs[i] for i in sorted({entry, *called_from(module, [entry])}))
    except ModelError as error:
        _refuse(module.graphs[entry], error)
    with Budget(module.stored_bytes):
        for graph in order:
            try:
                if graph.refusal is None:
                    _prepare_graph(graph, module, inliner)
            except ModelError as error:
                _refuse(graph, error)
        require_runnable(module, entry)
        expose_variables(module)
    for index in set.union(*loop_parts(module)):
        hoist_counters(module.graphs[index])
    mark_noise_sensitive(module)
    return module


def require_runnable(module: Module, entry: int) -> None:
    """Raise a subgraph's refusal, if it has one, with the signatures that can run instead."""
    if (refusal := module.graphs[entry].refusal) is None:
        return
    runnable = [s.name for s in module.signatures.values() if not module.graphs[s.subgraph].refusal]
    if not runnable:
        raise ModelError(refusal)
    names = ", ".join(map(repr, runnable))
    remedy = f"These signatures can run: {names}. Choose one with --signature, or signature=."
    error = EntryRefused(f"{refusal}\n{remedy}")
    error.runnable = runnable
    raise error


def _prepare_graph(graph: Graph, module: Module, inliner: Inliner) -> None:
    check_supported([graph])
    for callee in (index for node in graph.nodes for index in callees(node)):
        if refusal := module.graphs[callee].refusal:
            raise ModelError(refusal)
    correct_output_types(graph)
    attach_regions(graph, module)
    expose_state(graph)
    check_dataflow(graph)
    inliner.simplify(graph)


def _refuse(graph: Graph, error: ModelError) -> None:
    graph.refusal, graph.nodes, graph.state = str(error), [], []
