"""Searches for better tilings than the cost models choose.

Each round rebuilds a whole segment with every kernel's next candidate, so that layers are timed as
they really run: among their neighbours, with the caches as those leave them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.backends.acl_cl.codegen.routine import Tiling
from tflrun.backends.acl_cl.codegen.selection import Chooser
from tflrun.backends.acl_cl.compilation import Compilation
from tflrun.backends.acl_cl.runtime.program import DeviceProgram
from tflrun.backends.values import Value, on_host
from tflrun.errors import BackendError
from tflrun.ir.types import Array

_RUNS = 15
_WORTHWHILE = 0.97  # a smaller gain is as likely to be noise
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2}  # tilings add in different orders


@dataclass(frozen=True)
class Trial:
    """The time of the phases that hold the kernels with these keys, under these tilings."""

    keys: tuple[str, ...]
    tilings: tuple[Tiling, ...]
    seconds: float


def rounds(
    compile_with: Callable[[Chooser], Compilation],
    inputs: Sequence[Value],
    count: int,
    precision: str,
) -> Iterator[list[Trial]]:
    """Yield each round's trials, the default tilings first. One that fails or differs has none."""
    expected: list[Array] = []
    for rank in range(count):

        def candidate(key: str, tilings: Sequence[Tiling], rank: int = rank) -> Tiling:
            return tilings[rank % len(tilings)]

        try:
            compilation = compile_with(candidate)
            program = compilation.program()
            outputs = [on_host(value) for value in program.run(inputs)]
        except BackendError:
            if not rank:
                raise
            yield []
            continue
        expected = expected or outputs
        tolerance = _TOLERANCES[precision]
        agrees = all(_agree(*pair, tolerance) for pair in zip(outputs, expected, strict=True))
        yield _trials(compilation, program, inputs) if agrees else []


def winners(results: Sequence[Sequence[Trial]]) -> list[Trial]:
    """Return the fastest trial for each group of kernels."""
    best = {trial.keys: trial for trial in results[0]}
    bar = {trial.keys: _WORTHWHILE * trial.seconds for trial in results[0]}
    for trial in (trial for trials in results[1:] for trial in trials):
        if trial.seconds < bar.get(trial.keys, 0):  # a smaller work-group has other keys
            best[trial.keys], bar[trial.keys] = trial, trial.seconds
    return list(best.values())


def _trials(
    compilation: Compilation, program: DeviceProgram, inputs: Sequence[Value]
) -> list[Trial]:
    runs = [[t.seconds for t in program.profile(inputs)[1] if t.kernels] for _ in range(_RUNS)]
    seconds: dict[tuple[str, ...], float] = defaultdict(float)
    tilings = {}
    for phase, median in zip(compilation.phases, np.median(runs, axis=0), strict=True):
        keys = tuple(routine.key for routine in phase.routines)
        seconds[keys] += float(median)
        tilings[keys] = tuple(routine.tiling for routine in phase.routines)
    return [Trial(keys, tilings[keys], total) for keys, total in seconds.items()]


def _agree(actual: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
