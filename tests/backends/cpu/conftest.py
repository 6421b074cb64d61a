"""Runs sketches on the host as it is, and with its features masked."""

import pytest

from tests.backends.cpu import targets
from tflrun.backends.cpu import codegen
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


@pytest.fixture
def log_compilations(monkeypatch, tmp_path):
    """Empties the cache, and returns a list that gets `describe(context, binary)` for each."""
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))

    def start(describe):
        log, generate = [], codegen.generate

        def logged(segment, run_passes, context, *rest):
            binary, source = generate(segment, run_passes, context, *rest)
            log.append(describe(context, binary))
            return binary, source

        monkeypatch.setattr(codegen, "generate", logged)
        return log

    return start
