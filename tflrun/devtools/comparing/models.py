"""Compares two models layer by layer: a float one with its quantized form, or two exports."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflrun.devtools.comparing.backends import Operator
from tflrun.devtools.comparing.matching import Layers, Match, match_layers, match_ports
from tflrun.devtools.comparing.noise import Noise
from tflrun.devtools.tolerance import Mismatch, Tolerance, check_outputs
from tflrun.errors import InputError
from tflrun.io.quantization import dequantized, quantization_of, quantized
from tflrun.io.random import random_inputs
from tflrun.ir.graph import Tensor
from tflrun.ir.types import Array
from tflrun.model import Model
from tflrun.runtime.ports import Port

_DECIBELS_A_BIT = 5  # 6 in theory, but real tensors do not fill their range
_LEAST_DROP = 1.0  # decibels


@dataclass(frozen=True)
class Pair:
    """Two matched layers. `snr` is the first's signal over their difference, in decibels.

    `drop` is how far that is below the layer's noisiest operand, or below what its types can hold.
    `saturation` is the share of values that were clipped, if the layer is quantized.
    """

    first: Operator
    second: Operator
    tensor: str
    matched_by: str
    snr: float
    drop: float
    saturation: float | None


@dataclass(frozen=True)
class ModelComparison:
    """The result. `mismatches` is None if the models' types differ and no tolerance is given.

    `limits` names each limit that applied, and says whether the outputs kept within it.
    """

    passed: bool
    layers: Sequence[Pair]
    unmatched: Mapping[str, Sequence[Operator]]
    largest_drop: Pair | None
    output_snr: Mapping[str, float]
    mismatches: Sequence[Mismatch] | None
    limits: Mapping[str, bool]


def shared_random_inputs(ports: Sequence[Port], second: Model, seed: int) -> list[Array]:
    """Return random inputs for `ports`, in the second model's range where only it is quantized."""
    counterparts = [second.inputs[i] for i in match_ports(ports, second.inputs, "input")]
    drawn = [
        replace(counterpart, shape=port.shape)
        if quantization_of(counterpart) and not quantization_of(port)
        else port
        for port, counterpart in zip(ports, counterparts, strict=True)
    ]
    return list(map(_converted, random_inputs(drawn, seed), drawn, ports))


def compare_models(
    ours: Layers,
    theirs: Layers,
    steps: Iterable[Sequence[Array]],
    rtol: float | None = None,
    atol: float | None = None,
    min_snr: float | None = None,
) -> ModelComparison:
    """Run both models on the first's `steps`, and compare. `min_snr` replaces the tolerances."""
    first, second = ours.model, theirs.model
    in_order = match_ports(second.inputs, first.inputs, "input")
    out_order = match_ports(first.outputs, second.outputs, "output")
    inputs = {ours.graph.inputs[i]: t for i, t in zip(in_order, theirs.graph.inputs, strict=True)}
    counterparts = [second.outputs[i] for i in out_order]
    names = [port.name for port in first.outputs]
    outputs = list(map(Noise, first.outputs, counterparts))
    given_tolerance = (rtol, atol) != (None, None)
    judged = given_tolerance or (min_snr is None and _types(ours) == _types(theirs))
    mismatches: list[Mismatch] = []
    for step, arrays in enumerate(steps):
        pairs = zip(in_order, second.inputs, strict=True)
        given = [port.accept(_converted(arrays[i], first.inputs[i], port)) for i, port in pairs]
        expected, unordered = ours.run(arrays), theirs.run(given)
        results = [unordered[i] for i in out_order]
        if step == 0:
            matches = _matched(ours, theirs, inputs)
            paired = inputs | {tensor: match.tensor for tensor, match in matches.items()}
            noise = {tensor: Noise.between(tensor, other) for tensor, other in paired.items()}
        for tensor, other in paired.items():
            noise[tensor].add(ours.values[tensor], theirs.values[other])
        for total, x, y in zip(outputs, expected, results, strict=True):
            total.add(x, y)
        if judged:
            actual = list(map(_converted, results, counterparts, first.outputs))
            tolerances = [Tolerance.default(x).overridden(rtol, atol) for x in expected]
            mismatches += check_outputs(names, actual, expected, tolerances, step)
    if step == 0:
        mismatches = [replace(found, step=None) for found in mismatches]
    layers = _pairs(ours, theirs, matches, noise)
    worst = max(layers, key=lambda pair: pair.drop, default=None)
    matched = {*paired, *paired.values()}
    unmatched = {
        name: [Operator.of(side.producers[t]) for t in side.tensors if t not in matched]
        for name, side in (("first", ours), ("second", theirs))
    }
    limits = {}
    if min_snr is not None:
        limits[f"--min-snr {min_snr:g}"] = all(total.snr >= min_snr for total in outputs)
    if judged:
        flags = [f"--{n} {v:g}" for n, v in (("rtol", rtol), ("atol", atol)) if v is not None]
        limits[" ".join(flags) or "the default tolerance"] = not mismatches
    return ModelComparison(
        all(limits.values()),
        layers,
        unmatched,
        worst if worst and worst.drop >= _LEAST_DROP else None,
        {name: total.snr for name, total in zip(names, outputs, strict=True)},
        mismatches if judged else None,
        limits,
    )


def _matched(ours: Layers, theirs: Layers, inputs: Mapping[Tensor, Tensor]) -> dict[Tensor, Match]:
    def similarity(tensor: Tensor, counterpart: Tensor) -> float:
        noise = Noise.between(tensor, counterpart)
        noise.add(ours.values[tensor], theirs.values[counterpart])
        return noise.snr

    return match_layers(ours, theirs, inputs, similarity)


def _pairs(
    ours: Layers, theirs: Layers, matches: Mapping[Tensor, Match], noise: Mapping[Tensor, Noise]
) -> list[Pair]:
    snr = {tensor: total.snr for tensor, total in noise.items()}
    pairs = []
    for node in ours.graph.nodes:
        before = min((snr.get(t, math.inf) for t in ours.sources(node)), default=math.inf)
        for tensor in node.outputs:
            snr.setdefault(tensor, before)  # an unmatched layer inherits its operands' SNR
            if tensor in matches:
                counterpart, by = matches[tensor]
                best = _DECIBELS_A_BIT * min(_bits(ours, tensor), _bits(theirs, counterpart))
                start, total = min(before, best), noise[tensor]
                drop = start - total.snr if total.snr < start else 0.0
                operators = Operator.of(node), Operator.of(theirs.producers[counterpart])
                pairs.append(Pair(*operators, tensor.name, by, total.snr, drop, total.saturation))
    return pairs


def _bits(layers: Layers, tensor: Tensor) -> int:
    """Return the bits of the narrowest type among a layer's result and operands, as stored."""
    operands = map(layers.unconverted, filter(None, layers.producers[tensor].inputs))
    types = [t.dtype for t in (tensor, *operands)]
    return min(np.finfo(t).nmant + 1 if t.kind == "f" else 8 * t.itemsize for t in types)


def _types(layers: Layers) -> set[str]:
    """Return the types of the tensors that hold real numbers."""
    return {t.stored_as for t in layers.graph.tensors if t.quantization or t.dtype.kind == "f"}


def _converted(array: Array, source: Port, target: Port) -> Array:
    """Convert an array to the same real numbers in another port's type. Its shape is unchanged."""
    real = dequantized(array, source)
    if quantization := quantization_of(target):
        return quantized(np.nan_to_num(real), target, quantization)[0]
    if (real.dtype.kind == "f") != (target.dtype.kind == "f"):
        raise InputError(f"{source.name!r} is {source} in one model and {target} in the other")
    return real.astype(target.dtype)
