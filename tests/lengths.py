"""Runs cases at growing lengths with free sizes: python -m tests.lengths CASE_FOLDER...

Each case's model is given longer inputs than it declares, and `cpu` must agree with `reference`.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import tflrun
from test_models.opcases.check import load_arrays
from tflrun.model import introspect

EXTRA = (19, 22, 27, 20, 25)  # added to the declared extent, run after run


def grown(inputs, position, axis, extra, rng):
    """Lengthen one axis, and each axis of another input that has the same place and extent."""
    extent, from_end = inputs[position].shape[axis], axis - inputs[position].ndim

    def grow(x):
        if x.ndim < -from_end or x.shape[from_end] != extent:
            return x
        return x.take(rng.integers(0, extent, extent + extra), from_end)

    return [grow(x) for x in inputs]


def compilations(folder, axis):
    """Return how many steps the runs after the second compiled, or None if the axis is fixed."""
    inputs, rng = load_arrays(folder / "inputs.npz"), np.random.default_rng(0)
    case = json.loads((folder / "case.json").read_text())
    if not inputs:
        return None
    if case.get("steps"):
        inputs = [np.asarray(x[0]) for x in inputs]
    position = max(range(len(inputs)), key=lambda n: inputs[n].ndim)
    if axis >= inputs[position].ndim or not inputs[position].size:
        return None
    content = (folder / "model.tflite").read_bytes()
    fast, plain = (introspect(tflrun.load(content, backend=b)) for b in ("cpu", "reference"))
    seen, late = [], 0
    for run, extra in enumerate(EXTRA):
        sample = grown(inputs, position, axis, extra, rng)
        try:
            expected = plain.execute(sample)
        except tflrun.Error:
            return None
        with mock.patch("tflrun.runtime.planner._EXACT_VARIANTS", 0):
            results = fast.execute(sample)
        limits = (np.broadcast_to(case[name], len(expected)) for name in ("rtol", "atol"))
        for result, wanted, rtol, atol in zip(results, expected, *limits, strict=True):
            if wanted.dtype.kind in "fc":
                np.testing.assert_allclose(result, wanted, rtol, 2 * atol + 1e-6)
            else:
                np.testing.assert_array_equal(result, wanted)
        new = [step for step in fast.steps if step.call and not any(step is s for s in seen)]
        seen += new
        late += len(new) * (run > 1)
    return late


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for axis in range(3):
            try:
                outcome = compilations(Path(name), axis)
            except Exception as error:
                outcome = f"FAIL {error!r:.300}"
            if outcome is not None:
                print(f"{name} axis {axis}: {outcome or 'ok'}", flush=True)
