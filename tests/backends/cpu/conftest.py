"""Runs sketches on the host as it is, and with its features masked."""

import pytest

from tests.backends.cpu import targets
from tflrun.backends.cpu.backend import CpuBackend


@pytest.fixture(params=targets.RUNNABLE)
def target(request, monkeypatch):
    return targets.runnable(request.param, monkeypatch)


@pytest.fixture
def run(target):
    """Checks a sketch against the interpreter, and returns the labels of its steps.

    Whatever runs on the host is compiled for AArch64 as well.
    """

    def check(sketch, threads=1, cache_bytes=1 << 20, **how):
        backend = CpuBackend(target._replace(cache_bytes=cache_bytes), threads)
        program = sketch.compiled(backend)
        labels = [phase.label for phase in program.program.phases]  # before any retry
        sketch.check(program, **how)
        if target is targets.RUNNABLE["host"]:
            targets.compile_for(
                targets.FOREIGN["neon-dot"]._replace(cache_bytes=cache_bytes), sketch
            )
        return labels

    return check
