"""What callers and tools need to know about one signature, without parsing the model again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from tflrun.errors import InputError
from tflrun.runtime.ports import Port, ports
from tflrun.runtime.workload import Workload

if TYPE_CHECKING:
    from tflrun.ir.graph import Module, Node, Tensor
    from tflrun.model_file import ModelFile

T = TypeVar("T")

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "CAST")


class Carried(NamedTuple):
    """An input that `carry` feeds. `position` is among all the inputs of its subgraph."""

    position: int
    port: Port

    @property
    def key(self) -> tuple[str, str]:
        """The key of its state slot."""
        return "carried", self.port.name


class Interface(NamedTuple):
    subgraph: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # For each output: the operator that computes it, before any change of type or shape, and
    # which of that operator's outputs it is.
    output_producers: tuple[tuple[str, int] | None, ...]
    signatures: tuple[str, ...]
    metadata: dict[str, tuple[int, int]]  # by name: an offset in the file, and a size
    stored_bytes: int  # of the file, and of those that hold its weights
    workload: Workload  # of all subgraphs
    warnings: tuple[str, ...]  # the loader's, which a warm start must repeat
    keeps_state: bool  # whether a run may depend on earlier runs
    carried: tuple[Carried, ...] = ()  # left out of `inputs`
    carried_outputs: tuple[int, ...] = ()  # the positions of those left out of `outputs`

    @property
    def all_inputs(self) -> list[Port]:
        """The inputs with the carried ones, in the subgraph's order."""
        inputs = list(self.inputs)
        for position, port in self.carried:
            inputs.insert(position, port)
        return inputs


def describe(module: Module, file: ModelFile, signature: str | None) -> Interface:
    """`signature` None is the first subgraph."""
    from tflrun.compiler.graph.calls import has_state_or_effects

    if signature is None:
        chosen = next((s for s in module.signatures.values() if s.subgraph == 0), None)
    elif (chosen := module.signatures.get(signature)) is None:
        known = ", ".join(map(repr, module.signatures)) or "none"
        raise InputError(f"there is no signature {signature!r}; the model has: {known}")
    subgraph = chosen.subgraph if chosen else 0
    graph = module.graphs[subgraph]
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    return Interface(
        subgraph,
        ports(graph.inputs, chosen.inputs if chosen else {}, "input"),
        ports(graph.outputs, chosen.outputs if chosen else {}, "output"),
        tuple(_producer(tensor, producers) for tensor in graph.outputs),
        tuple(module.signatures),
        {
            name: (file.offset_of(np.frombuffer(content, np.uint8)) or 0, len(content))
            for name, content in module.metadata.items()
        },
        module.stored_bytes,
        Workload.of(module, subgraph),
        module.warnings,
        has_state_or_effects(module.graphs),
    )


def omitting(items: Sequence[T], positions: Iterable[int]) -> tuple[T, ...]:
    omitted = set(positions)
    return tuple(item for position, item in enumerate(items) if position not in omitted)


def _producer(tensor: Tensor, producers: dict[Tensor, Node]) -> tuple[str, int] | None:
    while (node := producers.get(tensor)) and node.op in _CONVERSIONS:
        if not node.inputs or (source := node.inputs[0]) is None:
            return None
        tensor = source
    return (node.op, node.outputs.index(tensor)) if node else None
