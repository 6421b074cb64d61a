"""Loads and runs damaged copies of the models in a folder of cases, each in a process of its own.

    python -m tests.fuzz.mutants CASES --seed 1 --count 5000

Each must give a result or a `tflrun.Error` within its caps. Any other is saved, and can be given
to `--replay`.
"""

import argparse
import logging
import math
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import tflrun
from tests.fuzz.damage import damaged, structure
from tflrun.devtools.testing.cases import MODEL, find_cases, read_case
from tflrun.loader.module import read_module

MOST_BYTES = 4 * 10**9  # of address space
MOST_SECONDS = 20  # of processor time, which a busy machine does not stretch
HANG_SECONDS = 600  # by the clock
INPUT_GROWTH = 16  # how much larger than its case's an input is made, if a mutant asks for that
OUTCOMES = {0: "result", 10: "refused at load", 11: "refused at run", 12: "other exception"}
GOOD = [OUTCOMES[status] for status in (0, 10, 11)]


@dataclass
class Original:
    name: str
    content: bytes
    inputs: list

    @classmethod
    def read(cls, root, name):
        return cls(name, (root / name / MODEL).read_bytes(), read_case(root / name).inputs[0])

    @cached_property
    def targets(self):
        return structure(self.content)

    @property
    def share(self):
        """How often it is drawn: the time to compile a model grows with its operators."""
        return 1 / (20 + sum(len(graph.nodes) for graph in read_module(self.content).graphs))


def fitted(arrays, ports):
    """The case's inputs, in the shapes and types that the mutant declares."""
    most = INPUT_GROWTH * max([4096, *(array.size for array in arrays)])
    inputs = []
    for array, port in zip(arrays + [np.ones(1)] * len(ports), ports, strict=False):
        if port.dtype.hasobject or array.dtype.kind in "OSU":
            array = np.array(b"1", port.dtype)
        pairs = zip(array.shape, port.shape_signature, strict=False)
        fits = array.ndim == len(port.shape) and all(wanted in (-1, n) for n, wanted in pairs)
        if not fits and math.prod(port.shape) <= most:
            array = np.resize(array, port.shape)
        with np.errstate(all="ignore"):
            inputs.append(array.real.astype(port.dtype))
    return inputs


def exercise(content, inputs, backend):
    """A key of OUTCOMES."""
    status = 10
    try:
        model = tflrun.load(content, backend, threads=1)
        status = 11
        model.run(*fitted(inputs, model.inputs))
    except tflrun.Error:
        return status
    except BaseException:
        traceback.print_exc(limit=-6)
        return 12
    return 0


def capped(content, inputs, backend):
    """The outcome in a forked worker, its processor seconds, and its peak of resident bytes."""
    if not (worker := os.fork()):
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS + 1))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(HANG_SECONDS)
        os._exit(exercise(content, inputs, backend))
    _, status, usage = os.wait4(worker, 0)
    code = os.waitstatus_to_exitcode(status)
    outcome = signal.Signals(-code).name if code < 0 else OUTCOMES.get(code, f"exit status {code}")
    return outcome, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10


def mutants(originals, seed, count):
    """Every original comes once before any comes twice."""
    shares = [original.share for original in originals]
    for number in range(count):
        draw = random.Random(f"{seed}-{number}")
        (drawn,) = originals[number : number + 1] or draw.choices(originals, shares)
        yield f"{seed}-{number}", drawn, damaged(drawn.content, drawn.targets, draw)


def saved_mutants(originals, paths):
    """One that is not in its case's folder gets inputs of ones."""
    for path in paths:
        alike = (original for original in originals if path.parent.match(original.name))
        yield path.stem, next(alike, Original("replayed", b"", [])), path.read_bytes()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "reference"])
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "tflrun-mutants"))
    parser.add_argument("--replay", type=Path, nargs="+", help="saved mutants to run instead")
    return parser.parse_args()


def main():
    given = parse_arguments()
    logging.getLogger("tflrun").setLevel(logging.ERROR)
    originals = {name: Original.read(given.cases, name) for name in find_cases(given.cases)}
    # Workers then find everything imported.
    smallest = min(originals.values(), key=lambda original: len(original.content))
    exercise(smallest.content, smallest.inputs, given.backend)
    import tflrun.backends.cpu.codegen  # noqa: F401

    if given.replay:
        trials = saved_mutants(originals.values(), given.replay)
    else:
        trials = mutants(list(originals.values()), given.seed, given.count)
    counts, slowest, largest = Counter(), (0, ""), (0, "")
    for label, original, content in trials:
        outcome, seconds, size = capped(content, original.inputs, given.backend)
        name = f"{original.name}/{label}.tflite"
        print(f"{name}: {outcome}, {seconds:.2f} s, {size / 1e6:.0f} MB", flush=True)
        counts[outcome] += 1
        slowest, largest = max(slowest, (seconds, name)), max(largest, (size, name))
        if outcome not in GOOD:
            (given.out / name).parent.mkdir(parents=True, exist_ok=True)
            (given.out / name).write_bytes(content)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))
    print(f"slowest: {slowest[0]:.1f} s, {slowest[1]}")
    print(f"largest: {largest[0] / 1e6:.0f} MB, {largest[1]}")
    return 0 if set(counts) <= set(GOOD) else f"the failures are in {given.out}"


if __name__ == "__main__":
    sys.exit(main())
