"""What must not grow with a model's size or a process's age. tests/bench/growth.py times it."""

import gc
import inspect
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import tflrun
from tests import graphs, programs
from tflrun.backends.reference import KernelInterpreter
from tflrun.model import introspect

X = np.linspace(0.5, 1, graphs.WIDTH, dtype="float32")[None]


@pytest.fixture
def interpreted(monkeypatch):
    """The `cpu` row plans as ever, but compiles nothing."""
    monkeypatch.setattr(KernelInterpreter, "name", "cpu")
    monkeypatch.setattr("tflrun.backends.cpu.open_backend", lambda _: KernelInterpreter())


def run(content, backend):
    return tflrun.load(content, backend, graphs.ON_HOST, strict=True).run(X)[0]


def programs_of(model):
    return [weakref.ref(step.program) for step in introspect(model).steps if step.call]


@pytest.mark.parametrize("shape", [graphs.fan, graphs.hourglass, graphs.alternating])
def test_planning_makes_calls_in_proportion_to_the_operators(shape, interpreted):
    def calls(count):
        content, made = graphs.grown(shape, count), 0

        def tally(frame, event, argument):
            nonlocal made
            made += 1

        sys.setprofile(tally)
        try:
            run(content, "cpu")
        finally:
            sys.setprofile(None)
        return made

    calls(6)  # what is done once in a process
    assert calls(120) < 4.2 * calls(30)


def test_addresses_stay_small_however_many_shuffles_are_fused(interpreted):
    content = graphs.grown(graphs.shuffles, 120)
    tracemalloc.start()
    try:
        result = run(content, "cpu")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result, run(content, "reference"))


def test_a_long_chain_needs_no_deep_stack(backend):
    run(graphs.grown(graphs.elementwise, 32), backend)  # imports nest deeply
    content, limit = graphs.grown(graphs.elementwise, 256), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 128)
    try:
        result = run(content, backend)
    finally:
        sys.setrecursionlimit(limit)
    np.testing.assert_allclose(result, run(content, "reference"), rtol=1e-5)


def test_a_sum_of_many_terms_makes_no_large_kernel(interpreted):
    (step,) = introspect(tflrun.load(graphs.grown(graphs.total, 100), "cpu")).steps
    assert max(len(kernel.reads) for kernel in step.partition.segment.kernels) <= 32


@pytest.mark.parametrize("backend", ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)])
def test_a_dropped_model_frees_its_programs_without_a_collection(backend):
    """The collector cannot see a device's memory, so it would come too late."""
    gc.disable()
    try:
        model = tflrun.load(programs.running_total(), backend)
        model.run(X[0, :2])
        (program,) = programs_of(model)
        del model
        assert program() is None
    finally:
        gc.enable()


def test_only_the_latest_shapes_keep_their_programs(interpreted):
    model, made = tflrun.load(graphs.with_free_batch(), "cpu"), []
    for rows in range(1, 41):
        model.run(X.repeat(rows, axis=0))
        made += programs_of(model)
    assert [program() is not None for program in made] == [False] * 24 + [True] * 16


def test_memory_stays_flat_over_runs_and_loads():
    content = programs.running_total()

    def held_after_work():
        for _ in range(10):
            model = tflrun.load(content, "cpu")
            for _ in range(200):
                model.run(X[0, :2])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tflrun.load(content, "cpu").run(X[0, :2])
    tracemalloc.start()
    try:
        held = [held_after_work() for _ in range(4)]
    finally:
        tracemalloc.stop()
    # A leak shows in every round. One of Python's own tables may be rebuilt in any single one.
    assert min(np.diff(held)) < 20_000
