"""Checks generated code against the interpreter, on random networks of awkward shapes.

    python -m tests.fuzz.kernels cpu --seconds 600
    python -m tests.fuzz.kernels acl_cl --seed 1000

On `cpu`, each network gets one of the processors that this one can stand in for, a random cache
size, and random cascades of layers.
"""

import argparse
import itertools
import os
import random
import tempfile
import time
import traceback

import numpy as np
import pytest

from tests.backends.cpu import targets
from tests.backends.cpu.sketches import layer, requantized
from tests.segments import Sketch, sliding_over
from tflrun.backends import acl_cl
from tflrun.backends.base import Settings
from tflrun.backends.cpu import cascades
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.transforms import winograd
from tflrun.ir.functions import maximum
from tflrun.ir.kernel import Window
from tflrun.ir.reduction import reduce
from tflrun.ir.types import INT8, INT32

CHANNELS = [1, 2, 3, 5, 8, 16, 17, 24, 32, 40, 64, 72, 131, 256]
FILTERS = [(1, 1), (1, 1), (1, 1), (3, 3), (3, 3), (5, 5), (1, 3), (7, 1), (2, 2), (1, 9)]
STRIDES = [1, 1, 1, 2, 3]


def convolution(sketch, x):
    return layer(sketch, x, random.choice(CHANNELS), random.choice(FILTERS), random.choice(STRIDES))


def depthwise(sketch, x):
    return layer(sketch, x, None, random.choice(FILTERS), random.choice(STRIDES))


def with_zero_points(sketch, x):
    if x.dtype != INT8:
        return convolution(sketch, x)
    size, dtype = random.choice([1, 3]), random.choice(["int8", "uint8"])
    w = sketch.weights((random.choice(CHANNELS), size, size, x.shape[3]), dtype)
    sliding = sliding_over(x, size, random.choice(STRIDES), random.choice([1, 1, 2]))
    zeros = random.randint(-128, 127), random.randint(0, 127)
    return requantized(sketch, sketch.contract(x, w, sliding, INT32, *zeros), exponents=(-14, -10))


def pool(sketch, x):
    sliding = sliding_over(x, random.choice([2, 3]), random.choice(STRIDES), random.choice([1, 2]))
    return sketch.window(Window(x, None, sliding, x.dtype, "max", -1))


def strided(sketch, x):
    return x.slice(slice(None), *(slice(None, None, random.choice([1, -1, 2])) for _ in "yx"))


def transposed(sketch, x):
    return x.transpose(random.choice([(0, 2, 1, 3), (0, 3, 1, 2)]))


def padded(sketch, x):
    shape = (x.shape[0], x.shape[1] + 2, x.shape[2] + 1, x.shape[3] + 3)
    return sketch.map(shape, x.dtype, lambda at: x.get((at[0], *(n - 1 for n in at[1:])), 3))


def by_rows(sketch, x):
    def top(at):
        return reduce("max", x.shape[3], lambda r: x[(*at[:3], r)])

    tops = sketch.map((*x.shape[:3], 1), x.dtype, top)
    if random.random() < 0.5:
        sketch.returning(tops)
    return sketch.apply(lambda a, b: a + b, x, tops)


def attention(sketch, x):
    """Each line of the picture is a head."""
    if x.dtype == INT8:
        return requantized(sketch, sketch.matmul(x, x, INT32, 3, random.choice([0, 5])))
    scores = sketch.apply(abs, sketch.matmul(x, sketch.input(x.shape)))
    return sketch.matmul(scores, x.transpose((0, 1, 3, 2)))


LAYERS = [*[convolution] * 5, *[depthwise, with_zero_points] * 2]
LAYERS += [pool, strided, transposed, padded, by_rows, attention]


def network(seed):
    sketch = Sketch(seed)
    shape = (random.choice([1, 1, 2]), random.randint(1, 36), random.randint(1, 36))
    x = sketch.input((*shape, random.choice(CHANNELS)), random.choice(["float32", "int8", "int8"]))
    earlier = [x]
    for _ in range(random.randint(2, 5)):
        x = random.choice(LAYERS)(sketch, x)
        if (alike := [y for y in earlier if y.shape == x.shape]) and random.random() < 0.5:
            x = sketch.apply(maximum, x, random.choice(alike))
        if random.random() < 0.1:
            sketch.returning(x)
        earlier.append(x)
    return sketch.returning(x)


def cpu_backend(patch):
    target = targets.runnable(random.choice(list(targets.RUNNABLE)), patch)
    patch.setattr(winograd, "_LEAST_CYCLES", 0)
    patch.setattr(
        cascades.Cascade, "cycles", lambda *_: random.random() * 10 ** random.randint(2, 7)
    )
    target = target._replace(cache_bytes=1 << random.randint(10, 21))
    return CpuBackend(target, random.randint(1, 3))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend", choices=["cpu", "acl_cl"])
    parser.add_argument("--seed", type=int, default=0, help="of the first network")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    deadline, failures = time.monotonic() + arguments.seconds, 0
    for count, seed in enumerate(itertools.count(arguments.seed), 1):
        random.seed(seed)
        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            on_cpu = arguments.backend == "cpu"
            backend = cpu_backend(patch) if on_cpu else acl_cl.open_backend(Settings())
            try:
                sketch = network(seed)
                sketch.check(sketch.compiled(backend), tolerance=3e-5)
            except Exception:
                failures += 1
                print(f"seed {seed}, {backend.device_name}:", traceback.format_exc(-2), flush=True)
        if time.monotonic() > deadline:
            print(f"{count} networks, {failures} failed")
            raise SystemExit(failures > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TFLRUN_CACHE_DIR"]:
        main()
