"""A damaged model gives a result or a `tflrun.Error`, and nothing else."""

import contextlib
import math
import random
from pathlib import Path

import numpy as np
import pytest

import tflrun
from tests import programs
from tests.fuzz.damage import damaged, misled, structure

CASES = Path(__file__).parent.parent / "test_models" / "cases"


def mutated(content, draw):
    return damaged(content, structure(content), draw)


def exercise(content, backend):
    """Whether the model ran."""
    with contextlib.suppress(tflrun.Error):
        model = tflrun.load(content, backend)
        if sum(math.prod(port.shape) for port in model.inputs) <= 1 << 16:
            fills = [b"a" if port.dtype.hasobject else 1 for port in model.inputs]
            model.run(
                *(np.full(p.shape, x, p.dtype) for p, x in zip(model.inputs, fills, strict=True))
            )
            return bool(model.placement)
    return False


@pytest.fixture(autouse=True)
def tight_limits():
    tflrun.set_limits(tensor_bytes=1 << 22, loop_turns=100)
    yield
    tflrun.set_limits(tensor_bytes=None, loop_turns=None)


@pytest.mark.parametrize("damage", [mutated, misled])
@pytest.mark.parametrize(("backend", "count"), [("reference", 400), ("cpu", 30)])
def test_mutants(damage, backend, count):
    small = [path for path in sorted(CASES.rglob("*.tflite")) if path.stat().st_size < 4000]
    originals = [programs.running_total(), programs.endless_loop(), *map(Path.read_bytes, small)]
    draw = random.Random(backend)
    ran = [exercise(damage(draw.choice(originals), draw), backend) for _ in range(count)]
    assert 0 < sum(ran) < count
