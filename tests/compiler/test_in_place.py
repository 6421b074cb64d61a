"""An output aliases an input where a window of it is overwritten, with no other effect."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tflrun
from tests import programs
from tests.models import Net, constant, tensor
from tflrun.compiler import pipeline

SHAPE = (2, 50, 64)


@pytest.fixture
def in_place():
    """The shape of each kernel that updates a buffer in place."""
    shapes = []

    def observe(step, ir):
        if step.name == "update-in-place":
            shapes.extend(k.shape for k in ir.kernels if set(k.writes) & set(ir.inputs))
        elif step.name == "carry-in-place" and ir.jumps:
            shapes.extend(k.shape for k in ir.kernels if 1 < k.size < k.writes[0].size)

    with pipeline.observing(observe):
        yield shapes


def with_row(net, cache, row, position):
    start = net.op("PACK", 0, position, 0, out=tensor((3,), "int32"), values_count=3, axis=0)
    return net.op("DYNAMIC_UPDATE_SLICE", cache, row, start)


def cached(also=lambda net, old, new, position: new):
    """Writes a row into a variable, and returns the sums of `also`'s result over its rows."""
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=programs.initializer(cache=np.ones(SHAPE)))
    row, position = net.input((2, 1, 64)), net.input((), "int32")
    old = programs.read(net, "cache", SHAPE)
    programs.assign(net, "cache", new := with_row(net, old, row, position))
    return net.model(net.op("SUM", also(net, old, new, position), [1], out=(2, 64)))


def agrees_with_the_reference(content, backend, positions=(3, 49, 3, 700, -5, 20)):
    models = [tflrun.load(content, name, strict=True) for name in (backend, "reference")]
    for _ in range(2):
        for step, position in enumerate(positions):
            row = np.arange(128, dtype="float32").reshape(2, 1, 64) + step
            assert_array_equal(*(model.run(row, position)[0] for model in models))
        for model in models:
            model.reset()


def test_a_cache_costs_one_row_a_run(backend, in_place):
    agrees_with_the_reference(cached(), backend)
    assert in_place == ([] if backend == "reference" else [(2, 1, 64)])


def test_a_product_reads_all_of_an_updated_cache(backend, in_place):
    def attended(net, old, new, position):
        return net.op("BATCH_MATMUL", new, np.eye(64, dtype="float32"), out=SHAPE)

    agrees_with_the_reference(cached(attended), backend)
    assert len(in_place) == (backend != "reference")


def test_a_reader_of_the_old_value_prevents_it(backend, in_place):
    agrees_with_the_reference(cached(lambda net, old, new, _: net.op("SUB", new, old)), backend)
    assert in_place == []


def test_a_run_that_may_fail_leaves_the_cache_as_it_was(backend, in_place):
    def picked(net, old, new, position):
        return net.op("ADD", new, net.op("GATHER", np.zeros(9, "float32"), position, out=()))

    model, row = tflrun.load(cached(picked), backend), np.zeros((2, 1, 64), "float32")
    assert model.run(row, 0)[0].max() == 49
    with pytest.raises(tflrun.InputError):
        model.run(row, 9)
    assert model.run(row, 1)[0].max() == 48
    assert in_place == []


def fill(body, i, first, second):
    row = body.op("ADD", np.zeros((2, 1, 64), "float32"), body.op("CAST", i, out=tensor(())))
    return with_row(body, first, row, i), second


def fill_and_keep_the_last(body, i, first, second):
    """Both values are one buffer in the next iteration, which updates one and reads the other."""
    row = body.op("SUM", second, [1], out=(2, 1, 64), keep_dims=True)
    updated = with_row(body, first, body.op("MUL", row, 0.0), i)
    return updated, updated


def fill_both_and_swap(body, i, first, second):
    return fill(body, i, second, None)[0], fill(body, i, first, None)[0]


@pytest.mark.parametrize("iteration", [fill, fill_and_keep_the_last, fill_both_and_swap])
def test_a_loop_fills_a_tensor_and_leaves_its_inputs_alone(backend, iteration, in_place, rng):
    net = Net()
    stop, values = net.input((), "int32"), [net.input(SHAPE), net.input(SHAPE)]
    content = net.model(*programs.counted_loop(net, constant(0), stop, values, iteration))
    arrays = [rng.integers(0, 9, SHAPE).astype("float32") for _ in range(2)]
    originals, model = np.array(arrays), tflrun.load(content, backend, strict=True)
    results = [(count, list(model.run(count, *arrays))) for count in (7, 0, 50, 2)]
    for count, actual in results:
        assert_array_equal(actual, list(tflrun.load(content, "reference").run(count, *arrays)))
    assert_array_equal(arrays, originals)
    # A compiled loop must copy a tensor that changes places anyway.
    assert bool(in_place) == (backend == "acl_cl" or (backend, iteration) == ("cpu", fill))
