"""Compares two models layer by layer: a float one with its quantized form, or two exports."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tflrun.devtools.comparing.backends import Operator
from tflrun.devtools.comparing.matching import Layers, Match, match_layers, match_ports
from tflrun.devtools.comparing.watch import Watcher
from tflrun.devtools.testing.cases import Steps
from tflrun.devtools.tolerance import Mismatch, Tolerance, check_outputs
from tflrun.errors import InputError
from tflrun.io.quantization import dequantized, quantization_of, quantized, real_range
from tflrun.io.random import random_inputs
from tflrun.ir.graph import Tensor
from tflrun.ir.types import Array
from tflrun.model import Model
from tflrun.runtime.ports import Port, ports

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
    """The result. `mismatches` is None if the models' types differ and no tolerance is given."""

    passed: bool
    layers: Sequence[Pair]
    unmatched: Mapping[str, Sequence[Operator]]
    largest_drop: Pair | None
    output_snr: Mapping[str, float]
    mismatches: Sequence[Mismatch] | None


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
    first: Model, second: Model, steps: Steps, watcher: Watcher, min_snr: float | None = None
) -> ModelComparison:
    """Run both models on the first's `steps`, and compare. `min_snr` replaces the tolerances."""
    other = Watcher.of(second)
    graphs = [run.graph for run in (watcher, other)]
    in_order = match_ports(second.inputs, first.inputs, "input")
    out_order = match_ports(first.outputs, second.outputs, "output")
    inputs = {graphs[0].inputs[i]: t for i, t in zip(in_order, graphs[1].inputs, strict=True)}
    names = [port.name for port in first.outputs]
    outputs = {name: _Noise() for name in names}
    noise: dict[Tensor, _Noise] = {}
    mismatches: list[Mismatch] = []
    matches: dict[Tensor, Match] = {}
    for step, arrays in enumerate(steps):
        pairs = zip(in_order, second.inputs, strict=True)
        given = [port.accept(_converted(arrays[i], first.inputs[i], port)) for i, port in pairs]
        expected, results = watcher.run(arrays), other.run(given)
        ours, theirs = Layers(graphs[0], watcher.latest), Layers(graphs[1], other.latest)
        matches = matches or _matched(ours, theirs, inputs)
        for tensor, counterpart in (
            inputs | {t: match.tensor for t, match in matches.items()}
        ).items():
            noise.setdefault(tensor, _Noise()).add(
                *_held(ours, tensor), *_held(theirs, counterpart)
            )
        actual = []
        for port, array, i in zip(first.outputs, expected, out_order, strict=True):
            outputs[port.name].add(array, port, results[i], second.outputs[i])
            actual.append(_converted(results[i], second.outputs[i], port))
        limits = [Tolerance.default(x).overridden(watcher.rtol, watcher.atol) for x in expected]
        mismatches += check_outputs(names, actual, expected, limits, step if steps[1:] else None)
    layers = _pairs(ours, theirs, matches, noise)
    worst = max(layers, key=lambda pair: pair.drop, default=None)
    paired = {*matches, *(match.tensor for match in matches.values())}
    unmatched = {
        name: [Operator.of(side.producers[t]) for t in side.tensors if t not in paired]
        for name, side in (("first", ours), ("second", theirs))
    }
    alike = min_snr is None and _types(ours) == _types(theirs)
    judged = alike or (watcher.rtol, watcher.atol) != (None, None)
    noisy = min_snr is not None and any(total.snr < min_snr for total in outputs.values())
    return ModelComparison(
        not (noisy or (judged and mismatches)),
        layers,
        unmatched,
        worst if worst and worst.drop >= _LEAST_DROP else None,
        {name: total.snr for name, total in outputs.items()},
        mismatches if judged else None,
    )


@dataclass
class _Noise:
    """Accumulates the signal and the error of one layer over all steps."""

    signal: float = 0.0
    noise: float = 0.0
    clipped: int = 0
    quantized: int = 0

    def add(self, x: Array, x_port: Port, y: Array, y_port: Port) -> None:
        if x.shape != y.shape or x.dtype.kind not in "biuf" or y.dtype.kind not in "biuf":
            self.noise += 0 if np.array_equal(x, y) else math.inf
            return
        real_x, real_y = dequantized(x, x_port).astype(float), dequantized(y, y_port).astype(float)
        same = (real_x == real_y) | (np.isnan(real_x) & np.isnan(real_y))
        with np.errstate(all="ignore"):
            self.signal += float(np.square(real_x[np.isfinite(real_x)]).sum())
            self.noise += float(np.square(real_x[~same] - real_y[~same]).sum())
        for held, port, wanted in ((real_y, y_port, real_x), (real_x, x_port, real_y)):
            if quantization := quantization_of(port):
                # A value at a limit was not always clipped: a ReLU rightly puts half of them there.
                (low, high), step = real_range(port), quantization.scale
                below = (held <= low) & (wanted < low - step)
                above = (held >= high) & (wanted > high + step)
                self.clipped += int((below | above).sum())
                self.quantized += held.size
                break

    @property
    def snr(self) -> float:
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


def _held(layers: Layers, tensor: Tensor) -> tuple[Array, Port]:
    return layers.values[tensor], ports([tensor], {}, "layer")[0]


def _matched(ours: Layers, theirs: Layers, inputs: Mapping[Tensor, Tensor]) -> dict[Tensor, Match]:
    def similarity(tensor: Tensor, counterpart: Tensor) -> float:
        noise = _Noise()
        noise.add(*_held(ours, tensor), *_held(theirs, counterpart))
        return noise.snr

    return match_layers(ours, theirs, inputs, similarity)


def _pairs(
    ours: Layers, theirs: Layers, matches: Mapping[Tensor, Match], noise: Mapping[Tensor, _Noise]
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
                saturation = total.clipped / total.quantized if total.quantized else None
                operators = Operator.of(node), Operator.of(theirs.producers[counterpart])
                pairs.append(Pair(*operators, tensor.name, by, total.snr, drop, saturation))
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
