"""Turns each output that `carry` names, and the input that it feeds, into a state slot.

From then on the model is like one with variables: neither tensor is a port of its graph, and the
signatures share a value by the name of its input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tflrun.compiler.graph.calls import called_from
from tflrun.errors import InputError
from tflrun.ir.graph import Graph, Module, StateSlot
from tflrun.ir.strings import as_strings
from tflrun.ir.types import Array
from tflrun.runtime.interface import Carried, Interface, omitting
from tflrun.runtime.ports import Port, position_of

_MOST_LISTED = 12


def expose_carried(
    module: Module, interfaces: Mapping[str | None, Interface], carry: Mapping[str, str]
) -> dict[str | None, Interface | InputError]:
    """Rewrite the signatures' graphs, and return their interfaces without the carried ports.

    A pair applies to each signature that has both names. A signature whose types disagree, with
    each other or with an earlier signature's, gets the error in place of its interface.
    """
    _require_names(list(interfaces.values()), carry)
    shared: dict[str, Port] = {}
    rewritten: dict[int, dict[int, Carried]] = {}  # by subgraph, and then by output
    results: dict[str | None, Interface | InputError] = {}
    for name, interface in interfaces.items():
        try:
            if (subgraph := interface.subgraph) not in rewritten:
                pairs = dict(_checked_pairs(interface, carry, shared))
                if pairs and subgraph in called_from(module, range(len(module.graphs))):
                    raise InputError("nothing can be carried in a subgraph that operators call")
                _make_slots(module.graphs[subgraph], pairs)
                rewritten[subgraph] = pairs
            results[name] = _without(interface, rewritten[subgraph])
        except InputError as error:
            results[name] = InputError(f"signature {name!r}: {error}") if name else error
    return results


def _require_names(interfaces: Sequence[Interface], carry: Mapping[str, str]) -> None:
    """Raise for a pair that no signature has. The message lists the ports of the first."""
    for output, target in carry.items():
        giving = [each for each in interfaces if position_of(output, each.outputs) is not None]
        if not giving:
            problem = f"there is no output {output!r}; the outputs are: "
            raise InputError(f"cannot carry: {problem}{_listed(interfaces[0].outputs)}")
        if all(position_of(target, each.inputs) is None for each in giving):
            problem = f"there is no input {target!r}; the inputs are: {_listed(giving[0].inputs)}"
            raise InputError(f"cannot carry {output!r}: {problem}")


def _checked_pairs(
    interface: Interface, carry: Mapping[str, str], shared: dict[str, Port]
) -> Iterator[tuple[int, Carried]]:
    """Yield the position of each carried output, and the input that it feeds."""
    sources: dict[int, Port] = {}
    for output, target in carry.items():
        at, to = position_of(output, interface.outputs), position_of(target, interface.inputs)
        if at is None or to is None:
            continue
        source, port = interface.outputs[at], interface.inputs[to]
        if to in sources or source in sources.values():
            raise InputError(f"cannot carry {output!r} to {target!r}: one is carried already")
        if difference := _difference(source, port):
            raise InputError(f"cannot carry {output!r} to {target!r}: the output is {difference}")
        if difference := _difference(shared.setdefault(port.name, port), port):
            problem = f"in the signature that shares it, it is {difference}"
            raise InputError(f"cannot carry to {target!r}: {problem}")
        sources[to] = source
        yield at, Carried(to, port)


def _difference(source: Port, port: Port) -> str | None:
    """Return why the values of `source` do not suit an input, or None if they may."""
    axes = zip(source.shape_signature, port.shape_signature, strict=False)
    fits = len(source.shape) == len(port.shape) and all(a == b or -1 in (a, b) for a, b in axes)
    if source.dtype != port.dtype or (source.has_rank and port.has_rank and not fits):
        return f"{source}, but the input is {port}"
    if (ours := _quantization(source)) != (theirs := _quantization(port)):
        return f"{ours}, but the input is {theirs}"
    return None


def _quantization(port: Port) -> str:
    if (q := port.quantization) is None or port.dtype.kind not in "iu":
        return "not quantized"
    scales, zero_points = (", ".join(map(str, each)) for each in (q.scales, q.zero_points))
    return f"quantized with scale {scales} and zero point {zero_points}"


def _make_slots(graph: Graph, pairs: Mapping[int, Carried]) -> None:
    for at, carried in pairs.items():
        before, after = graph.inputs[carried.position], graph.outputs[at]
        graph.state.append(StateSlot(carried.key, before, after, _zeros(carried.port), True))
    graph.inputs = omitting(graph.inputs, [carried.position for carried in pairs.values()])
    graph.outputs = omitting(graph.outputs, pairs)


def _zeros(port: Port) -> Array:
    """Return an input's zeros, which take no memory. A quantized zero is the zero point."""
    if port.dtype.hasobject:
        return np.broadcast_to(as_strings(b""), port.shape)
    quantized = port.quantization if port.dtype.kind in "iu" else None
    zero = np.array(quantized.zero_point if quantized else 0).astype(port.dtype)
    return np.broadcast_to(zero, port.shape)


def _without(interface: Interface, pairs: Mapping[int, Carried]) -> Interface:
    return interface._replace(
        inputs=omitting(interface.inputs, [carried.position for carried in pairs.values()]),
        outputs=omitting(interface.outputs, pairs),
        output_producers=omitting(interface.output_producers, pairs),
        keeps_state=interface.keeps_state or bool(pairs),
        carried=tuple(sorted(pairs.values(), key=lambda carried: carried.position)),
        carried_outputs=tuple(sorted(pairs)),
    )


def _listed(ports: Sequence[Port]) -> str:
    named = [f"{port.name!r} ({port})" for port in ports[:_MOST_LISTED]]
    rest = [f"and {len(ports) - _MOST_LISTED} more"] * (len(ports) > _MOST_LISTED)
    return ", ".join([*named, *rest]) or "none"
