"""Draws one random graph, and makes a case of it with LiteRT's reference kernels."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from .. import oracle, writer
from ..builder import Builder, Degenerate
from ..compare import deviation
from ..generate import Case
from ..ir import Array, Tensor
from ..kinds import KINDS
from ..lowering import lower
from .blocks import EPILOGUES, LAYERS
from .net import Net

_KINDS = ("f32", "i8pc", "u8", "f32", "i16pc", "i8pc", "f32", "i8")
_FEWEST_OPERATORS, _MOST_OPERATORS = 4, 12
_ATTEMPTS = 50
# Both rtol and atol of every float graph. Integer graphs have no tolerance.
_TOLERANCE = 1e-4


def write_case(out: Path, seed: int, number: int) -> list[str]:
    """Writes one case beneath `out`, and returns why any earlier draws were replaced."""
    case = random_case(seed, number)
    case.write(out / case.meta["kind"] / f"seed{seed}_{number:04}")
    return case.redraws


def random_case(seed: int, number: int) -> Case:
    """The case depends only on the two arguments. Draws that are of no use are replaced."""
    kind = _KINDS[number % len(_KINDS)]
    redraws: list[str] = []
    for attempt in range(_ATTEMPTS):
        try:
            case = _draw(kind, np.random.default_rng([seed, number, attempt]))
        except Degenerate as reason:
            redraws.append(str(reason))
        except oracle.OracleError as error:
            redraws.append(f"LiteRT does not run it: {error}")
        else:
            case.redraws = redraws
            return case
    raise Degenerate(f"graph {number} of seed {seed} has no usable draw: {redraws}")


def _draw(kind: str, rng: np.random.Generator) -> Case:
    b = Builder("RANDOM_GRAPH", KINDS[kind], rng)
    b.finish(*_grow(Net(b)))
    graph = lower(b)
    if len(graph.ops) > _MOST_OPERATORS:
        raise Degenerate("quantizing added too many operators")
    model, inputs = writer.serialize(graph), [t.data for t in graph.inputs]
    expected = oracle.run(model, inputs, None, "reference").outputs
    # Integers must take several values, and floats must vary by far more than the tolerance.
    if min(y.std() for y in expected) < (100 * _TOLERANCE if kind == "f32" else 1):
        raise Degenerate("an output hardly varies")
    tolerance = _TOLERANCE if kind == "f32" else 0
    if tolerance:
        _check_conditioning(model, inputs, expected, rng)
    meta = {"format_version": 1, "ops": graph.op_names(), "rtol": tolerance, "atol": tolerance}
    meta |= {"oracle": "reference", "family": "random_graphs", "kind": kind}
    return Case(model, inputs, expected, meta)


def _grow(net: Net) -> list[Tensor]:
    """Adds layers and epilogues up to a random length, and returns the graph's outputs."""
    b = net.b
    length = b.between(_FEWEST_OPERATORS, _MOST_OPERATORS)
    net.maps.append(b.data(net.image()))
    blocks = LAYERS
    while (room := length - len(b.graph.ops)) > 0:
        fitting = [x for x in blocks if x.operators <= room and net.dtype in x.dtypes.split()]
        block = b.pick(*(x for x in fitting for _ in range(x.weight)))
        net.maps.append(block.build(net, net.maps[-1]))
        blocks = EPILOGUES if net.chance(0.6 if blocks is LAYERS else 0.4) else LAYERS
    # An intermediate that is also an output must be stored even where it is fused.
    return [net.maps[-1], *b.sample(net.maps[1:-1], int(net.chance(0.25)))]


def _check_conditioning(
    model: bytes, inputs: list[Array], expected: list[Array], rng: np.random.Generator
) -> None:
    """Rejects a float graph whose own rounding errors come near the tolerance.

    LiteRT's optimized kernels sum in another order, and here they also get inputs that differ in
    the last bits. The results must still agree within a fifth of the tolerance.
    """
    nudged = [(x * rng.uniform(1 - 2e-7, 1 + 2e-7, x.shape)).astype(x.dtype) for x in inputs]
    other = oracle.run(model, nudged, None, "builtin").outputs
    if deviation(other, expected, _TOLERANCE / 5) > _TOLERANCE / 5:
        raise Degenerate("it is ill conditioned")
