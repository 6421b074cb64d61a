"""Measures where a run's time goes, step by step, on each backend's own clock."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tflrun.backends.table import REFERENCE
from tflrun.devtools.inspection import operator_names, operators, placed_operators
from tflrun.ir.types import Array, Shape
from tflrun.model import Model, introspect
from tflrun.runtime.executor import TimedPhase
from tflrun.runtime.plan import KernelSummary


@dataclass(frozen=True)
class ProfiledStep:
    """One row of a profile. `ms` sums its `calls` within a run, and is the median over runs.

    Bytes are those of every buffer that it touches, or those that a transfer moves.
    """

    backend: str
    label: str
    operators: list[str]
    shape: Shape | None
    transfer: bool
    calls: int
    ms: float
    gflops_per_second: float | None
    gigabytes_per_second: float | None
    flops: int  # those that its rate counts


@dataclass(frozen=True)
class ProfiledType:
    """The steps whose work is mostly of one operator type, or the transfers in one direction."""

    backend: str
    op: str
    steps: int
    ms: float
    gflops_per_second: float | None


def record_runs(model: Model, inputs: Sequence[Array], runs: int) -> list[list[TimedPhase]]:
    return [introspect(model).profile(inputs) for _ in range(runs)]


def summarize(runs: Sequence[Sequence[TimedPhase]]) -> list[ProfiledStep]:
    seconds: dict[Hashable, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    examples: dict[Hashable, TimedPhase] = {}
    calls: Counter[Hashable] = Counter()
    for number, phases in enumerate(runs):
        for phase in phases:
            step, timing = phase
            key: Hashable = (step, timing.label, timing.kernels)
            examples.setdefault(key, phase)
            seconds[key][number] += timing.seconds
            calls[key] += 1
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    parts: dict[Hashable, list[Hashable]] = defaultdict(list)
    for key, (step, timing) in examples.items():
        parts[(step, timing.kernels) if timing.kernels else key].append(key)
    # A kernel may take several phases, such as padding first. Its rates go on the longest one.
    spent = {
        max(keys, key=medians.__getitem__): sum(map(medians.__getitem__, keys))
        for keys in parts.values()
    }
    return [
        _profiled(phase, max(round(calls[key] / len(runs)), 1), medians[key], spent.get(key, 0))
        for key, phase in examples.items()
    ]


def by_type(model: Model, runs: Sequence[Sequence[TimedPhase]]) -> list[ProfiledType]:
    """Total the steps by operator type, slowest first.

    A fused kernel counts towards its operator with the most flops. A step that interleaves several
    kernels has one clock, so it counts towards their types together, such as "CONV_2D + MEAN".
    """
    flops = {(o.subgraph, o.index, o.op): o.flops or 0 for o in operators(model)}

    def label(phase: TimedPhase) -> str:
        step, timing = phase
        fused: list[Sequence[tuple[int, int, str]]] = [placed_operators(step)]
        if step.call:
            fused = [step.call.kernels[position].operators for position in timing.kernels]
        mains = {max(group, key=lambda o: flops.get(o, 0))[2] for group in fused if group}
        return " + ".join(sorted(mains)) or timing.label

    groups: dict[tuple[str, str], list[list[TimedPhase]]] = defaultdict(lambda: [[] for _ in runs])
    for number, phases in enumerate(runs):
        for phase in phases:
            backend = phase.step.call.backend if phase.step.call else REFERENCE
            groups[backend, label(phase)][number].append(phase)
    totals = []
    for (backend, op), group in groups.items():
        steps = summarize(group)
        ms = sum(step.ms for step in steps)
        rate = sum(step.flops for step in steps) / ms / 1e6 if ms else 0
        totals.append(ProfiledType(backend, op, len(steps), ms, rate or None))
    return sorted(totals, key=lambda total: -total.ms)


def as_trace(runs: Sequence[Sequence[TimedPhase]]) -> dict[str, Any]:
    """Return the runs in Perfetto's and Chrome's Trace Event Format, a track per kind of work."""
    steps = [(number, step) for number, run in enumerate(runs) for step in run]
    origin = min((step.timing.start for _, step in steps), default=0)
    tracks: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    for number, step in steps:
        about = _profiled(step, 1, step.timing.seconds, 0)
        track = f"{about.backend} transfers" if about.transfer else about.backend
        events.append(
            {
                "name": ", ".join(about.operators) or about.label,
                "ph": "X",
                "pid": 1,
                "tid": tracks.setdefault(track, len(tracks) + 1),
                "ts": (step.timing.start - origin) * 1e6,
                "dur": step.timing.seconds * 1e6,
                "args": {"run": number, "step": about.label, "shape": about.shape},
            }
        )
    names = [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": tid, "args": {"name": track}}
        for track, tid in tracks.items()
    ]
    return {"traceEvents": names + events, "displayTimeUnit": "ms"}


def _profiled(phase: TimedPhase, calls: int, seconds: float, spent: float) -> ProfiledStep:
    def rate(count: int) -> float | None:
        return calls * count / spent / 1e9 if count and spent > 0 else None

    step, timing = phase
    kernels: list[KernelSummary] = []
    placed = placed_operators(step)
    if step.call:
        kernels = [step.call.kernels[position] for position in timing.kernels]
        placed = [operator for kernel in kernels for operator in kernel.operators]
    flops = sum(k.flops for k in kernels if k.kind != "permute")
    return ProfiledStep(
        step.call.backend if step.call else REFERENCE,
        timing.label,
        operator_names(placed),
        shape=kernels[-1].shape if kernels else None,
        transfer=timing.label in ("upload", "download") or bool(timing.moved_bytes),
        calls=calls,
        ms=seconds * 1000,
        gflops_per_second=rate(flops),
        gigabytes_per_second=rate(timing.moved_bytes + sum(k.traffic for k in kernels)),
        flops=calls * flops if spent else 0,
    )
