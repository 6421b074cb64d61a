"""Where a run's time goes, step by step, on each backend's own clock."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tflrun.devtools.inspection import operator_names
from tflrun.ir.types import Array, Shape
from tflrun.model import Model
from tflrun.runtime.stages import Step


@dataclass(frozen=True)
class ProfiledStep:
    """`ms` is the median over the runs of all its `calls` in one, as within a loop.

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


def record_runs(model: Model, inputs: Sequence[Array], runs: int) -> list[list[Step]]:
    recorded: list[list[Step]] = [[] for _ in range(runs)]
    for steps in recorded:
        model._executor.run(model._executor.entry, inputs, steps)
    return recorded


def summarize(runs: Sequence[Sequence[Step]]) -> list[ProfiledStep]:
    seconds: dict[Hashable, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    examples: dict[Hashable, Step] = {}
    calls: Counter[Hashable] = Counter()
    for number, steps in enumerate(runs):
        for step in steps:
            timing = step.timing
            key: Hashable = (timing.label, step.nodes, timing.kernels, timing.moved_bytes)
            examples.setdefault(key, step)
            seconds[key][number] += timing.seconds
            calls[key] += 1
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    parts: dict[Hashable, list[Hashable]] = defaultdict(list)
    for key, step in examples.items():
        parts[step.timing.kernels or key].append(key)
    # A kernel may take several steps, such as padding first. The longest bears the rates of all.
    spent = {
        max(keys, key=medians.__getitem__): sum(map(medians.__getitem__, keys))
        for keys in parts.values()
    }
    return [
        _profiled(step, max(round(calls[key] / len(runs)), 1), medians[key], spent.get(key, 0))
        for key, step in examples.items()
    ]


def as_trace(runs: Sequence[Sequence[Step]]) -> dict[str, Any]:
    """In the Trace Event Format, which Perfetto and Chrome open: a track for each kind of work."""
    steps = [(number, step) for number, run in enumerate(runs) for step in run]
    origin = min((step.timing.start for _, step in steps), default=0)
    tracks: dict[str, int] = {}
    events: list[dict[str, Any]] = []
    for number, step in steps:
        about = _profiled(step, 1, step.timing.seconds, 0)
        track = f"{step.backend} transfers" if about.transfer else step.backend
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


def _profiled(step: Step, calls: int, seconds: float, spent: float) -> ProfiledStep:
    def rate(count: int) -> float | None:
        return calls * count / spent / 1e9 if count and spent > 0 else None

    timing, kernels = step.timing, step.timing.kernels
    return ProfiledStep(
        step.backend,
        timing.label,
        operator_names(step.nodes),
        shape=kernels[-1].shape if kernels else None,
        transfer=timing.label in ("upload", "download") or bool(timing.moved_bytes),
        calls=calls,
        ms=seconds * 1000,
        gflops_per_second=rate(sum(k.flops for k in kernels if k.kind != "permute")),
        gigabytes_per_second=rate(timing.moved_bytes + sum(k.traffic for k in kernels)),
    )
