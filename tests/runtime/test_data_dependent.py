"""Shapes that depend on data stay on the CPU's kernels, and are not compiled one by one."""

import numpy as np
import pytest

import tflrun
from tests.models import Net, tensor
from tflrun.runtime.plan_cache import PlanCache

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(100, 16)).astype("float32")


def masked_layer():
    """Gives a layer's results for the rows that a mask keeps, and those rows' positions."""
    net = Net()
    x, mask = net.input(ROWS.shape), net.input((100,), "bool")
    found = net.op("WHERE", mask, out=tensor((1, 1), "int64", dynamic=True))
    kept = net.op("GATHER_ND", x, found, out=tensor((1, 16), dynamic=True))
    y = net.op("FULLY_CONNECTED", kept, ROWS[:8], None, out=tensor((1, 8), dynamic=True))
    return net.model(y, found)


def check(model, count):
    mask = RNG.permutation(100) < count
    y, found = model.run(ROWS, mask)
    np.testing.assert_allclose(y, ROWS[mask] @ ROWS[:8].T, atol=1e-5)
    np.testing.assert_array_equal(found, np.argwhere(mask), strict=True)
    assert found.flags.owndata


@pytest.fixture(scope="module")
def warm():
    model = tflrun.load(masked_layer(), "cpu", strict=True)
    for count in (50, 40, 60, 20, 9, 5, 3, 1, 0):
        check(model, count)
    return model


def test_no_later_count_is_compiled(warm, monkeypatch):
    monkeypatch.setattr(PlanCache, "prepare", None)
    monkeypatch.setattr("tflrun.runtime.plan_cache._HOT_WORK", 1)
    for count in RNG.permutation(101):
        check(warm, count)
        assert {placement.backend for placement in warm.placement} == {"cpu"}


def test_a_count_that_has_come_back_needs_no_step_to_be_found(warm, monkeypatch):
    counts = (70, 33, 2, 100, 50)
    for count in counts * 3:
        check(warm, count)
    monkeypatch.setattr("tflrun.runtime.executor.Executor._find_and_run", None)
    for count in counts:
        check(warm, count)


def test_a_bound_step_still_checks_its_indices():
    net = Net()
    found = net.op("WHERE", net.input((6,), "bool"), out=tensor((1, 1), "int64", dynamic=True))
    picked = net.op("GATHER_ND", ROWS[:4], found, out=tensor((1, 16), dynamic=True))
    model = tflrun.load(net.model(picked), "cpu")
    for _ in range(5):
        np.testing.assert_array_equal(model.run(np.arange(6) < 2)[0], ROWS[:2])
    with pytest.raises(tflrun.InputError, match=r"outside the shape \[4\]"):
        model.run(np.arange(6) > 3)
