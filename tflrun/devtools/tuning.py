"""Finds the fastest OpenCL tilings for a model on its device, and stores them for later runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tflrun.compiler.pipeline import backend_passes
from tflrun.errors import InputError
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.types import Array
from tflrun.model import Model, introspect


@dataclass(frozen=True)
class Tuned:
    """The result of tuning. Times are by the device's clock, summed over the tuned phases."""

    device: str
    file: Path
    steps: int
    improved: int
    rejected_rounds: int
    before_ms: float
    after_ms: float


def opencl_segments(model: Model, inputs: Sequence[Array]) -> list[Segment]:
    """Run the model, and return the segments of that run that are on `acl_cl`."""
    inspector = introspect(model)
    inspector.replan()
    model.run(*inputs)
    return [segment for backend, segment in inspector.segments() if backend.name == "acl_cl"]


def tune(
    model: Model, segments: Sequence[Segment], rounds: int, advance: Callable[[int], None]
) -> Tuned:
    """Search for tilings, and store the best. `advance` is called after each round."""
    if not segments:
        raise InputError("no operator of this model is on acl_cl, so there is nothing to tune")
    from tflrun.backends.acl_cl import tuner
    from tflrun.backends.acl_cl.backend import OpenCL

    inspector = introspect(model)
    backend = inspector.backend("acl_cl")
    assert isinstance(backend, OpenCL)
    store, weights = backend.tuning, inspector.weights(backend)
    rng = np.random.default_rng(0)
    before: list[tuner.Trial] = []
    after: list[tuner.Trial] = []
    rejected = 0
    for segment in segments:
        inputs = [_random(buffer, rng) for buffer in segment.inputs]
        results = []
        compile_with = partial(backend.compilation, segment, backend_passes(backend), weights, "")
        for trials in tuner.rounds(compile_with, inputs, rounds, backend.precision):
            results.append(trials)
            rejected += not trials
            advance(1)
        best = tuner.winners(results)
        store.save({k: t for trial in best for k, t in zip(trial.keys, trial.tilings, strict=True)})
        before += results[0]
        after += best
    return Tuned(
        device=backend.device_name,
        file=store.path,
        steps=len(before),
        improved=sum(old.tilings != new.tilings for old, new in zip(before, after, strict=True)),
        rejected_rounds=rejected,
        before_ms=1000 * sum(trial.seconds for trial in before),
        after_ms=1000 * sum(trial.seconds for trial in after),
    )


def _random(buffer: Buffer, rng: np.random.Generator) -> Array:
    """Return random content for a buffer. Any will do, since kernels keep every index in bounds."""
    low, high = {"f": (-1, 1), "b": (0, 2)}.get(buffer.dtype.kind, (0, 128))
    values = rng.uniform(low, high, buffer.size)
    return (values if buffer.dtype.kind == "f" else values.astype(int)).astype(buffer.dtype)
