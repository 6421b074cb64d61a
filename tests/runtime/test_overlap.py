"""A stream may start a sample before the last has finished. Nothing else may show it."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tflrun
from tests import programs
from tests.models import Net
from tflrun.model import introspect

X = np.arange(24, dtype="float32").reshape(12, 2)


def negating(backend, size=2, **options):
    net = Net()
    return tflrun.load(net.model(net.op("NEG", net.input((size,)))), backend, **options)


def firsts(stream):
    return [outputs[0] for outputs in stream]


@pytest.fixture
def on_device(opencl):
    """A model that has run, and its program."""
    model = negating("acl_cl")
    model.run(X[0])
    return model, introspect(model).steps[0].program


def test_results_are_in_order_and_the_callers_own(backend):
    assert_array_equal(firsts(negating(backend).stream(X)), -X)


def test_the_next_run_is_queued_before_a_result_is_given(on_device, monkeypatch):
    model, program = on_device
    enqueue = Mock(wraps=program._enqueue)
    monkeypatch.setattr(program, "_enqueue", enqueue)
    assert [enqueue.call_count for _ in model.stream(X[:4])] == [2, 3, 4, 4]


def test_a_generator_is_not_asked_early(backend):
    def feedback():
        while True:
            yield results[-1]

    results = [X[1]]
    for _, (y,) in zip(range(4), negating(backend).stream(feedback()), strict=False):
        results.append(y)
    assert_array_equal(results, [X[1], -X[1], X[1], -X[1], X[1]])


@pytest.mark.opencl
def test_large_samples_arrive_whole(rng):
    samples = rng.standard_normal((4, 1_300_003), "float32")
    assert_array_equal(firsts(negating("acl_cl", samples.shape[1]).stream(samples)), -samples)


def test_streams_and_runs_may_take_turns_and_be_abandoned(backend):
    model = negating(backend)
    for _, x, (a,), (b,) in zip(range(8), X, model.stream(X), model.stream(2 * X), strict=False):
        assert_array_equal([a, b, model.run(3 * x)[0]], [-x, -2 * x, -3 * x])
    assert_array_equal(firsts(model.stream(X)), -X)


def test_state_is_never_ahead_of_the_results(backend):
    model = tflrun.load(programs.running_total(), backend)
    stream, totals = model.stream(X), X.cumsum(axis=0) + np.float32([10, 20])
    for total in totals[:5]:
        assert_array_equal(next(stream)[0], total)
        assert_array_equal(model.signature("scaled").run(np.ones(2, "float32"))[0], total)
    model.reset()
    assert_array_equal(firsts(stream), totals[5:] - X[:5].sum(axis=0))


def test_a_bad_sample_fails_in_its_turn(backend):
    net = Net()
    gather = net.op("GATHER", np.float32([5, 6]), net.input((1,), "int32"), out=(1,))
    model, seen = tflrun.load(net.model(gather), backend), []
    with pytest.raises(tflrun.InputError, match="GATHER"):
        seen.extend(y.item() for (y,) in model.stream(np.int32([[0], [1], [1], [9], [0]])))
    assert seen == [5, 6, 6]
    assert model.run([1])[0] == 6


@pytest.mark.parametrize("strict", [False, True])
def test_a_device_that_fails_midway_loses_no_sample(strict, opencl, caplog):
    model, results = negating("acl_cl", strict=strict), []
    stream = model.stream(X)
    results += firsts(next(stream) for _ in range(4))
    bound = introspect(model).steps[0].program._bound
    bound[0] = (bound[0][0], (1 << 20,), (1 << 20,))  # a work-group that no device has
    if strict:
        with pytest.raises(tflrun.BackendError, match="OpenCL failed while running"):
            next(stream)
    else:
        assert_array_equal(results + firsts(stream), -X)
        assert "fell back to cpu" in caplog.text


def test_runs_that_stalled_are_repeated(on_device, caplog):
    model, program = on_device
    stream = model.stream(X)
    results = firsts(next(stream) for _ in range(3))
    program._arena.write(program._device.queue, program._layout.stall_flag, np.ones(1, np.uint8))
    program._order = []  # so that the stalled runs give wrong results
    assert_array_equal(results + firsts(stream), -X)
    assert caplog.text.count("one by one") == 1
