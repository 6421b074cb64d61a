"""Keeps a subgraph that cannot run from stopping the others.

An on-device training model has Flex operators in signatures that inference never uses. So an error
in a subgraph only becomes its `refusal`, which is raised if that subgraph is asked for.
"""

from collections.abc import Callable

from tflrun.compiler.graph.calls import called_from, callees_first
from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Module
from tflrun.ops import check_supported


class EntryRefused(ModelError):
    """The subgraph that was asked for cannot run, but these signatures can."""

    runnable: list[str]


def each_graph(run: Callable[[Graph], None]) -> Callable[[Module], None]:
    """Make a pass that calls `run` on each subgraph that can still run, callees first."""

    def run_pass(module: Module) -> None:
        for graph, called in callees_first(module).items():
            try:
                for callee in called:
                    if refusal := module.graphs[callee].refusal:
                        raise ModelError(refusal)
                if graph.refusal is None:
                    run(graph)
            except ModelError as error:
                _refuse(graph, error)

    return run_pass


def check_operators(module: Module) -> None:
    """Refuse the subgraphs that have unsupported operators."""
    callees_first(module)  # refuses calls that are recursive or lead nowhere
    # Before any nodes are dropped, so that one message names all that an entry lacks.
    errors = {}
    for entry in {0, *(signature.subgraph for signature in module.signatures.values())}:
        try:
            check_supported(
                module.graphs[i] for i in sorted({entry, *called_from(module, [entry])})
            )
        except ModelError as error:
            errors[entry] = error
    for entry, refusal in errors.items():
        _refuse(module.graphs[entry], refusal)
    each_graph(lambda graph: check_supported([graph]))(module)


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


def _refuse(graph: Graph, error: ModelError) -> None:
    graph.refusal, graph.nodes, graph.state = str(error), [], []
