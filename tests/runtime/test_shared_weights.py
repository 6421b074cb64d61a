"""Packed weights are made once for each file and device, whatever the shapes and signatures."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tflrun
from tests.models import Net, constant, tensor
from tflrun.model import introspect

pytestmark = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)]
)


def blocks_of(model):
    return {block for step in introspect(model).steps for block in step.program.weights}


def size(blocks):
    return sum(block.layout.size for block in blocks)


def product(net, weights, rows, free_axes=()):
    outputs, depth = weights.shape
    quantized = {"scale": 0.5, "zero_point": 3} if weights.dtype == "int8" else {}
    x = net.input((rows, depth), weights.dtype, free_axes=free_axes, **quantized)
    y = tensor((rows, outputs), weights.dtype, free_axes=free_axes, **quantized)
    return x, net.op("FULLY_CONNECTED", x, weights, None, out=y)


def weights_of(dtype, shape, rng):
    if dtype == "int8":
        return constant(rng.integers(-9, 9, shape, "int8"), scale=0.01)
    return constant(rng.uniform(-1, 1, shape).astype(dtype))


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (200, 3000)), ("int8", (1100, 1000))])
def test_batch_sizes_share_one_copy_and_do_not_change_each_others_bits(
    backend, dtype, shape, rng, monkeypatch, tmp_path
):
    net = Net()
    content = net.model(product(net, weights_of(dtype, shape, rng), 1, (0,))[1])
    x = rng.uniform(-9, 9, (40, shape[1])).astype(dtype)

    def run_in_order(sizes):
        monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / str(sizes[0])))
        model, blocks, results = tflrun.load(content, backend, strict=True), [], {}
        for rows in sizes:
            results[rows] = model.run(x[:rows])[0]
            blocks.append(blocks_of(model))
        assert size(set.union(*blocks)) < 1.02 * size(blocks[0])
        return results

    rising, falling = run_in_order([1, 7, 40]), run_in_order([40, 7, 1])
    expected = tflrun.load(content, "reference").run(x)[0]
    for rows, result in rising.items():
        assert_array_equal(result, falling[rows])
        assert_allclose(result, expected[:rows], atol=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_prefill_and_decode_share_one_copy(backend, dtype, rng):
    weights, nets, signatures = weights_of(dtype, (96, 256), rng), [Net(), Net()], {}
    for net, (name, rows) in zip(nets, {"prefill": 64, "decode": 1}.items(), strict=True):
        x, y = product(net, weights, rows)
        signatures[name] = net.signature({"x": x}, {"y": y})
    model = tflrun.load(nets[0].model(*nets[0].graph.outputs, signatures=signatures), backend)
    x = rng.uniform(-9, 9, (64, 256)).astype(dtype)
    prefill, decode = model.signature("prefill"), model.signature("decode")
    assert_allclose(prefill.run(x)[0][:1], decode.run(x[:1])[0], atol=1e-3)
    assert blocks_of(prefill) == blocks_of(decode)
    assert size(blocks_of(decode)) < 1.1 * weights.value.nbytes


def test_loads_of_one_file_share_them_and_the_last_frees_them(backend, rng):
    net = Net()
    content = net.model(product(net, weights_of("float32", (64, 64), rng), 2)[1])
    models = [tflrun.load(content, backend), tflrun.load(content, backend, strict=True)]
    gc.disable()
    try:
        assert_array_equal(*(model.run(np.ones((2, 64), "float32"))[0] for model in models))
        assert blocks_of(models[0]) == blocks_of(models[1])
        (block,) = map(weakref.ref, blocks_of(models[0]))
        models.clear()
        assert block() is None
    finally:
        gc.enable()


def test_a_constant_beside_an_input_is_not_shared_as_a_weight(backend):
    """The run writes the other part of the concatenation, so each model needs its own."""
    net = Net()
    joined = net.op(
        "CONCATENATION", np.ones((1, 40), "float32"), net.input((1, 24)), out=(1, 64), axis=1
    )
    model = tflrun.load(
        net.model(net.op("FULLY_CONNECTED", joined, np.ones((2, 64), "f"), None, out=(1, 2))),
        backend,
    )
    assert model.run(np.full((1, 24), 2, "float32"))[0].tolist() == [[88, 88]]
    before = [np.array(b.storage) for b in blocks_of(model) if backend == "cpu"]
    assert model.run(np.zeros((1, 24), "float32"))[0].tolist() == [[40, 40]]
    assert_array_equal([b.storage for b in blocks_of(model) if backend == "cpu"], before)
