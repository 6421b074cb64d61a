"""From the second run on, a model of one program goes straight to its kernels."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tflrun
from tests import programs
from tests.models import Net, constant, tensor
from tflrun.backends.cpu.runtime.program import CpuProgram
from tflrun.model import introspect

X = np.arange(6, dtype="float32").reshape(2, 3)


def warmed(content, *inputs, **options):
    model = tflrun.load(content, backend="cpu", **options)
    for _ in range(3):
        model.run(*inputs)
    return model


@pytest.fixture
def unbound_runs(monkeypatch):
    """Lists each run of a program that Python has had to prepare."""
    runs, original = [], CpuProgram.run
    monkeypatch.setattr(CpuProgram, "run", lambda *args: runs.append(1) or original(*args))
    return runs


def difference():
    """It also takes an input that it ignores, and gives a constant."""
    net = Net()
    a, _, b = net.input((2, 3), name="a"), net.input((), name="idle"), net.input((2, 3), name="b")
    return net.model(constant([7, 8]), net.op("SUB", a, b))


def test_results_belong_to_the_caller(unbound_runs):
    idle = np.zeros((), "float32")
    model = warmed(difference(), X, idle, X)
    kept = [model.run(X * n, idle, X) for n in range(3)]
    kept[0][0][:] = 0
    kept.append(model.run(X * 3, b=X, idle=idle))
    assert len(unbound_runs) == 1
    for n, (fixed, result) in enumerate(kept):
        assert fixed.tolist() == ([7, 8] if n else [0, 0])
        assert_array_equal(result, X * (n - 1), strict=True)


@pytest.mark.parametrize(
    "alike",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X.astype(">f4"),
        X.tolist(),
        np.ma.masked_array(X),
        pickle.loads(pickle.dumps(X)),
        np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(2, 3),
    ],
)
def test_the_same_numbers_in_another_form(alike):
    model = warmed(difference(), X, np.zeros((), "float32"), X)
    for a in (alike, X, X, alike):
        assert_array_equal(model.run(a, np.zeros((), "float32"), -X)[1], 2 * X)


@pytest.mark.parametrize(
    "wrong", [X.view("int32"), X.reshape(3, 2), X[None], X.ravel(), X[:1], None]
)
def test_a_wrong_input_is_still_refused(wrong):
    idle = np.zeros((), "float32")
    model = warmed(difference(), X, idle, X)
    with pytest.raises(tflrun.InputError, match="input 'b' must be"):
        model.run(X, idle, wrong)
    with pytest.raises(tflrun.InputError, match="takes 3 inputs"):
        model.run(X, idle)
    with pytest.raises(tflrun.InputError, match="given twice"):
        model.run(X, idle, a=X)


def test_a_check_still_fails():
    net = Net()
    content = net.model(net.op("GATHER", X, net.input((1,), "int32"), out=(1, 3)))
    model = warmed(content, np.int32([0]))
    with pytest.raises(tflrun.InputError, match="0 to 1"):
        model.run(np.int32([2]))
    assert_array_equal(model.run(np.int32([1]))[0], X[1:])


def test_an_input_that_decides_a_shape_is_compared(unbound_runs):
    net = Net()
    x, shape = net.input((2, 3)), net.input((2,), "int32")
    reshaped = net.op("RESHAPE", x, shape, out=tensor((3, 2), free_axes=(0, 1)))
    model = warmed(net.model(net.op("NEG", reshaped)), X, np.int32([3, 2]))
    assert len(unbound_runs) == 1
    assert_array_equal(model.run(X, np.int32([1, 6]))[0], -X.reshape(1, 6))


def test_state_follows_other_signatures_and_resets(unbound_runs):
    one = np.ones(2, "float32")
    model = warmed(programs.running_total(), one)
    scaled = model.signature("scaled")
    for _ in range(2):
        model.reset()
        for count in range(1, 8):
            assert model.run(one)[0].tolist() == [10 + count, 20 + count]
            assert scaled.run(-one)[0].tolist() == [-10 - count, -20 - count]
    unbound_runs.clear()
    assert [model.run(one)[0][0] for _ in range(3)] == [18, 19, 20]
    assert not unbound_runs


def free_rows():
    """Pools pairs of rows of [1, length, 1, 3]."""
    net = Net()
    x = net.input((1, 2, 1, 3), dynamic=True)
    window = {"stride_h": 2, "stride_w": 1, "filter_height": 2, "filter_width": 1}
    return net.model(net.op("MAX_POOL_2D", x, padding="VALID", **window))


def pooled(x):
    return x[:, : x.shape[1] // 2 * 2].reshape(1, -1, 2, 1, 3).max(2)


def rows(length):
    return np.random.default_rng(length).normal(size=(1, length, 1, 3)).astype("float32")


def test_new_lengths_take_no_python(unbound_runs):
    model = tflrun.load(free_rows(), "cpu")
    for length in (40, 50, 60, 61, 62):
        model.run(rows(length))
    unbound_runs.clear()
    for length in (33, 59, 47, 34):
        assert_array_equal(*model.run(rows(length)), pooled(rows(length)))
    assert not unbound_runs
    for length in (900, 5000, 2, 3, 40, 41):  # beyond the arena or the guards, or compiled exactly
        assert_array_equal(*model.run(rows(length)), pooled(rows(length)))
    with pytest.raises(tflrun.InputError, match="must be"):
        model.run(rows(41)[0])


def test_counts_that_data_decides_take_no_python(unbound_runs):
    net = Net()
    x = net.input((64,))
    mask = net.op("GREATER", x, np.float32(0), out=tensor((64,), "bool"))
    positions = net.op("WHERE", mask, out=tensor((1, 1), "int64", dynamic=True))
    kept = net.op("GATHER_ND", x, positions, out=tensor((1,), dynamic=True))
    model = tflrun.load(net.model(net.op("NEG", kept)), "cpu")
    for count in (*range(40, 48), *range(20, 30)):
        if count == 20:
            unbound_runs.clear()
        x = np.roll(np.arange(count - 63, count + 1, dtype="float32"), count)
        assert_array_equal(*model.run(x), -x[x > 0])
    assert not unbound_runs


def test_nothing_is_leaked():
    idle = np.zeros((), "float32")
    model = warmed(difference(), X, idle, X)
    counts = [sys.getrefcount(each) for each in (X, idle)]
    result = weakref.ref(model.run(X, idle, X)[1])
    assert result() is None
    assert counts == [sys.getrefcount(each) for each in (X, idle)]
    program = weakref.ref(introspect(model).steps[0].program)
    del model
    gc.collect()
    assert program() is None
