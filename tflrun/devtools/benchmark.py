"""Times whole runs, as a caller of `Model.run` sees them."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.ir.types import Array
from tflrun.model import Model, introspect

_FEWEST_RUNS = 5
_WARM_UP_SHARE = 0.1  # of the time to measure for


@dataclass(frozen=True)
class Latency:
    """Statistics of the runs' times, in milliseconds."""

    min: float
    p50: float
    p90: float
    p99: float
    max: float
    mean: float

    @staticmethod
    def of(times: Sequence[float]) -> Latency:
        least, p50, p90, p99, most = np.percentile(times, [0, 50, 90, 99, 100]).tolist()
        return Latency(least, p50, p90, p99, most, float(np.mean(times)))


def time_runs(
    model: Model, inputs: Sequence[Array], seconds: float, runs: int | None = None
) -> list[float]:
    """Return the milliseconds of each run: `runs` of them, or as many as fit in `seconds`."""
    times: list[float] = []
    clock = time.perf_counter
    end = clock() + seconds
    while len(times) < (runs or _FEWEST_RUNS) or (runs is None and clock() < end):
        start = clock()
        model.run(*inputs)
        times.append((clock() - start) * 1000)
    return times


def warm_up(model: Model, inputs: Sequence[Array], seconds: float, runs: int | None) -> None:
    """Run until caches fill and clocks rise: `runs` times, or else for a share of `seconds`."""
    end = time.perf_counter() + seconds * _WARM_UP_SHARE
    done = 0
    while done < runs if runs is not None else (not done or time.perf_counter() < end):
        model.run(*inputs)
        done += 1


def backend_memory(model: Model) -> dict[str, int]:
    """Return the bytes that each backend holds for the last run: its arenas and its weights."""
    inspector, held = introspect(model), {}
    for name in dict.fromkeys(step.call.backend for step in inspector.steps if step.call):
        steps = (step for step in inspector.steps if step.call and step.call.backend == name)
        programs = [step.program for step in steps if step.program]
        arenas = [0, *(program.arena_bytes for program in programs)]
        blocks = {block for program in programs for block in program.weights}
        # Programs on the CPU share one arena.
        arena = max(arenas) if inspector.backend(name).shares_host_memory else sum(arenas)
        held[name] = arena + sum(block.layout.size for block in blocks)
    return held


def peak_memory() -> int | None:
    """Return this process's peak resident set size in bytes, or None if it is unknown."""
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
