"""Writes a model's graph, with each operator's backend, in Graphviz's DOT language."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tflrun.backends.placement import Placement
from tflrun.devtools.inspection import declared_shape, place, shape_text
from tflrun.ir.graph import Graph, Tensor
from tflrun.model import Model, introspect

_COLOURS = {"acl_cl": "#b7e4c7", "cpu": "#bde0fe", "reference": "#ffd6a5"}
_LONGEST_LINE = 120


def to_dot(model: Model) -> str:
    """Return DOT source: subgraphs are clusters, backends colours, and fallbacks outlined red."""
    inspector = introspect(model)
    lines = ["digraph model {", '  node [shape=box, style="filled,rounded", fontname=Helvetica]']
    lines.append("  edge [fontname=Helvetica, fontsize=10]")
    for index, placements in itertools.groupby(model.placement, lambda p: p.subgraph):
        graph = inspector.module.graphs[index]
        ends = [*model.inputs, *model.outputs] if index == inspector.subgraph else ()
        names = [end.name for end in ends or (*graph.inputs, *graph.outputs)]
        lines += [f"  subgraph cluster_{index} {{", f"    label={_quoted(graph.name)}"]
        lines += [f"    {line}" for line in _graph(f"g{index}", graph, list(placements), names)]
        lines.append("  }")
    return "\n".join([*lines, "}", ""])


def _graph(
    prefix: str, graph: Graph, placements: Sequence[Placement], names: Sequence[str]
) -> Iterator[str]:
    producers: dict[Tensor, str] = {}

    def edges(tensors: Sequence[Tensor | None], reader: str) -> Iterator[str]:
        for tensor in filter(None, tensors):
            if tensor in producers:
                shape = shape_text(declared_shape(tensor))
                yield f"{producers[tensor]} -> {reader} [label={_quoted(' ' + shape)}]"

    for position, name in enumerate(names):
        yield f"{prefix}_end{position} [label={_quoted(name)}, shape=ellipse, style=solid]"
    producers.update({tensor: f"{prefix}_end{i}" for i, tensor in enumerate(graph.inputs)})
    by_index = {placement.index: placement for placement in placements}
    for node in graph.nodes:
        if p := by_index.get(node.index):
            label = [f"{p.op} {place(p.subgraph, p.index)}", p.backend or "folded", p.reason or ""]
            border = ", color=red, penwidth=2" if p.reason else ""
            fill = _quoted(_COLOURS.get(p.backend or "", "#eeeeee"))
            yield f"{prefix}_op{p.index} [label={_quoted(*label)}, fillcolor={fill}{border}]"
            yield from edges(node.inputs, f"{prefix}_op{p.index}")
            producers.update(dict.fromkeys(node.outputs, f"{prefix}_op{p.index}"))
    for position, tensor in enumerate(graph.outputs, len(graph.inputs)):
        yield from edges([tensor], f"{prefix}_end{position}")


def _quoted(*lines: str) -> str:
    """Quote a model's text for Graphviz, which reads escapes and entities even within quotes."""
    meaningful = {"\\": "\\\\", '"': '\\"', "&": "&amp;"}
    escaped = (
        "".join(meaningful.get(c, c if c.isprintable() else " ") for c in line[:_LONGEST_LINE])
        for line in lines
        if line
    )
    return '"' + "\\n".join(escaped) + '"'
