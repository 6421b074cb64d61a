"""A short run with operators in NumPy repeats without the executor, and with the same outcome."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tflrun
from tests.models import Net, tensor
from tests.programs import assign, initializer, read
from tflrun.ops import registry
from tflrun.runtime.executor import Executor

WORDS = np.array([b"zero", b"one", b"two"])
ROWS = np.arange(8, dtype="float32").reshape(4, 2)


@pytest.fixture
def walks(monkeypatch):
    """Lists each run of a subgraph by the executor."""
    runs, original = [], Executor._evaluate
    monkeypatch.setattr(Executor, "_evaluate", lambda *args: runs.append(1) or original(*args))
    return runs


def warmed(content, *inputs, backend="cpu"):
    model = tflrun.load(content, backend)
    for _ in range(4):
        model.run(*inputs)
    return model


def picker():
    net = Net()
    words, at = net.input((3,), "S1", name="words"), net.input((2,), "int32", name="at")
    return net.model(net.op("GATHER", words, at, out=(2,)), words)


def embedder():
    """Looks words up in a table that CALL_ONCE fills, and gives a row for each."""

    def table(net):
        types = {"key_dtype": 5, "value_dtype": 4}  # string and int64
        return net.op("HASHTABLE", out=tensor((1,), storage="RESOURCE"), table_id=1, **types)

    start, net = Net(), Net()
    start.op("HASHTABLE_IMPORT", table(start), WORDS, np.arange(3), out=[])
    words = net.input((2,), "S1", dynamic=True)
    net.op("CALL_ONCE", out=[], init_subgraph_index=start.returning())
    ids = tensor((2,), "int64", dynamic=True)
    net.op("HASHTABLE_FIND", table(net), words, np.array(3), out=ids)
    return net.model(net.op("GATHER", ROWS, ids, out=tensor((2, 2), dynamic=True)))


@pytest.mark.parametrize("words", [WORDS, WORDS.astype(object), WORDS.astype(str), WORDS.tolist()])
def test_text_of_any_kind(words, walks):
    model = warmed(picker(), WORDS, np.int32([0, 0]))
    walks.clear()
    picked, same = model.run(words, at=[2, 1])
    assert (picked.tolist(), same.tolist()) == ([b"two", b"one"], WORDS.tolist())
    assert same is not words
    assert not walks


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((WORDS, [0, 3]), "GATHER.*outside 0 to 2"),
        ((WORDS, [-1, 0]), "GATHER.*outside 0 to 2"),
        ((WORDS[:2], [0, 0]), "'words' must be"),
        (([b"a", b"b", 3], [0, 0]), "other than text"),
        ((WORDS,), "takes 2 inputs"),
    ],
)
def test_bad_input_is_still_refused(inputs, message):
    with pytest.raises(tflrun.InputError, match=message):
        warmed(picker(), WORDS, np.int32([0, 0])).run(*inputs)


def test_a_table_and_a_program_at_any_length_and_after_a_reset(walks):
    model = tflrun.load(embedder(), "cpu")
    for length in (*range(40, 48), *range(20, 25)):
        if length == 20:
            walks.clear()
        ids = np.arange(length) % 4
        assert_array_equal(*model.run(np.array([*WORDS, b"other"])[ids]), ROWS[ids], strict=True)
    assert not walks
    model.reset()
    assert_array_equal(*model.run(["two"] * 22), ROWS[[2] * 22])


def test_floats_overflow_without_a_warning(walks):
    net = Net()
    model = warmed(net.model(net.op("EXP", net.input(()))), 0.0, backend="reference")
    walks.clear()
    assert_array_equal(*model.run(1e9), np.array(np.inf, "float32"), strict=True)
    assert not walks


def test_an_effect_is_never_repeated(monkeypatch):
    monkeypatch.setattr(registry, "_operations", dict(registry.operations()))
    calls = []
    tflrun.custom_op("Counted")(lambda x: calls.append(1) or x)
    net = Net()
    at = net.op("Counted", net.input((1,), "int32"))
    model = warmed(net.model(net.op("GATHER", ROWS, at, out=(1, 2))), [0])
    with pytest.raises(tflrun.InputError, match="outside"):
        model.run([4])
    assert len(calls) == 5


def test_a_large_result_meets_the_limits():
    net = Net()
    ones = net.op("FILL", net.input((1,), "int32"), 1.0, out=tensor((1,), dynamic=True))
    doubled = net.op("CAST", ones, out=tensor((1,), "float64", dynamic=True))
    model = warmed(net.model(doubled), [3], backend="reference")
    tflrun.set_limits(tensor_bytes=500_000)
    try:
        with pytest.raises(tflrun.Error, match="TFLRUN_MAX_TENSOR_BYTES"):
            model.run([100_000])
    finally:
        tflrun.set_limits(tensor_bytes=None)


def test_a_program_that_reads_the_results_of_another(walks):
    net = Net()
    x = net.input((8,))
    negated = net.op("NEG", x)
    mask = net.op("GREATER", x, np.float32(0), out=tensor((8,), "bool"))
    positions = net.op("WHERE", mask, out=tensor((1, 1), "int64", dynamic=True))
    kept = net.op("GATHER_ND", negated, positions, out=tensor((1,), dynamic=True))
    model = warmed(net.model(kept), ROWS.ravel() - 4)
    walks.clear()
    assert model.run(3 - ROWS.ravel())[0].tolist() == [-3, -2, -1]
    assert not walks


def test_state_changes_once_in_each_run_that_succeeds(walks):
    net = Net()
    at = net.input((1,), "int32")
    net.op("CALL_ONCE", out=[], init_subgraph_index=initializer(count=[0]))
    count = net.op("ADD", read(net, "count", (1,)), 1.0)
    assign(net, "count", count)
    model = warmed(net.model(count, net.op("GATHER", WORDS, at, out=(1,))), [0])
    walks.clear()
    model.run([1])[0][:] = 100
    assert not walks
    with pytest.raises(tflrun.InputError, match="outside"):
        model.run([3])
    assert [model.run([2])[0].item() for _ in range(3)] == [6, 7, 8]
    model.reset()
    assert model.run([2])[0] == 1
