"""Float products by Winograd's inner product, on any processor with AVX-512."""

import re

import numpy as np
import pytest

import tflrun
from tests.backends.cpu import sketches
from tests.models import Net
from tests.segments import Sketch
from tflrun.backends.cpu import cascades
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.microkernels import contract
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms import paired
from tflrun.model import introspect

pytestmark = pytest.mark.skipif(host_target().family != "avx512", reason="it needs AVX-512")

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def adders(monkeypatch):
    monkeypatch.setattr(paired, "_LEAST_GAIN", 0.9)  # whatever this processor's caches are
    monkeypatch.setattr(Target, "has_adders", property(lambda target: target.family == "avx512"))


def normal(*shape):
    return RNG.normal(size=shape).astype("f4")


def layer(shape, weights, stride=1, bias=None, **options):
    net = Net()
    bias = np.zeros(len(weights), "f4") if bias is None else bias
    operands = net.input(shape), weights[:, None, None], bias
    y = net.op("CONV_2D", *operands, padding="SAME", stride_w=stride, stride_h=stride)
    return tflrun.load(net.model(y), backend="cpu", **{"threads": 1} | options)


def is_paired(model, x):
    return any("paired" in phase.timing.label for phase in introspect(model).profile([x]))


def worst_error(y, x, weights):
    """The largest error, relative to the norm of the terms in its sum."""
    x, weights = x.astype("f8"), weights.astype("f8")
    return np.max(np.abs(y - x @ weights.T) / np.sqrt(x**2 @ weights.T**2))


LAYERS = {  # the input's shape, the outputs and the stride
    "whole triples": ((1, 8, 16, 384), 384, 1),
    "one channel over, and ragged tiles": ((1, 9, 13, 301), 500, 1),
    "two channels over": ((3, 7, 7, 302), 400, 1),
    "strided": ((2, 16, 17, 256), 512, 2),
    "a split depth": ((1, 1, 100, 3100), 384, 1),
    "a cascade": ((1, 50, 51, 200), 384, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_results_are_accurate_and_the_same_on_any_threads(name):
    shape, outputs, stride = LAYERS[name]
    x, weights, bias = normal(*shape), normal(outputs, shape[-1]), normal(outputs)
    one, three = (layer(shape, weights, stride, bias, threads=n) for n in (1, 3))
    assert is_paired(one, x)
    (y,) = one.run(x)
    assert worst_error(y - bias, x[:, ::stride, ::stride], weights) < 6e-6
    np.testing.assert_array_equal(*three.run(x), y)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("pixels", [64, 127, 128, 129])
def test_a_narrow_last_tile_serves_a_cascade(pixels, threads, monkeypatch):
    sketch, grids = Sketch(), []
    sketch.node.dense_weights = True
    x = sketch.input((1, 1, pixels, 600))
    sketch.returning(sketches.layer(sketch, sketches.layer(sketch, x, 768), 600))

    def remainder_grid(*args, original=contract._remainder_grid):
        grids.append(original(*args))
        return grids[-1]

    monkeypatch.setattr(contract, "_remainder_grid", remainder_grid)
    monkeypatch.setattr(cascades, "spill_cycles", lambda size, target: 1e9)
    program = sketch.compiled(CpuBackend(host_target(), threads))
    assert any(grids)
    assert any(re.search(r"paired \S+ \+", phase.label) for phase in program.program.phases)
    sketch.check(program)


def spread(*shape):
    return (10 ** RNG.uniform(-6, 6, shape)).astype("f4")


CHANNELS = spread(384)
UNEVEN = {  # factors for x and for the weights
    "pixels": (spread(128, 1), 1),
    "outputs": (1, spread(384, 1)),
    "channels": (CHANNELS, 1 / CHANNELS),
    "dead channels": (np.arange(384) % 2, np.where(np.arange(384) % 2, 1, 1e6)),
    "tiny inputs": (1e-20, 1),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_magnitudes_lose_no_digits(name):
    x, weights = np.abs(normal(1, 1, 128, 384)), normal(384, 384)
    x, weights = (x * UNEVEN[name][0]).astype("f4"), (weights * UNEVEN[name][1]).astype("f4")
    model = layer(x.shape, weights)
    assert is_paired(model, x)
    assert worst_error(*model.run(x), x, weights) < 6e-6


def test_zeros_give_exactly_the_bias():
    x, weights, bias = normal(1, 1, 128, 384), normal(384, 384), normal(384)
    x[..., 5, :] = weights[7] = 0
    model = layer(x.shape, weights, bias=bias)
    assert is_paired(model, x)
    (y,) = model.run(x)
    np.testing.assert_array_equal(y[0, 0, 5], bias)
    np.testing.assert_array_equal(y[..., 7], bias[7])


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30, 1e-26])
def test_a_row_out_of_range_gives_the_direct_result(value):
    x, weights = normal(1, 1, 128, 384), normal(384, 384)
    x[0, 0, 100] = 0
    x[0, 0, 100, :2] = value
    direct = layer(x.shape, weights, winograd=False)
    assert not is_paired(direct, x)
    np.testing.assert_array_equal(*layer(x.shape, weights).run(x), *direct.run(x))


def test_an_infinite_weight_spoils_only_its_own_output():
    x, weights = normal(1, 1, 128, 384), normal(384, 384)
    weights[5, 300] = np.inf
    (y,) = layer(x.shape, weights).run(x)
    assert np.isinf(y[..., 5]).all()
    assert np.isfinite(np.delete(y, 5, axis=-1)).all()


NOT_DENSE = {
    "a filter bank": np.exp(-((np.arange(384)[:, None] - np.arange(384)) ** 2) / 9),
    "a selection": np.eye(384) * 0.1,
    "whole numbers": RNG.integers(-5, 6, (384, 384)),
}


@pytest.mark.parametrize("name", NOT_DENSE)
def test_weights_that_are_not_dense_are_multiplied_directly(name):
    x = normal(1, 1, 128, 384)
    assert not is_paired(layer(x.shape, NOT_DENSE[name].astype("f4")), x)


def test_free_sizes_share_the_weights_and_retry_each_length():
    net, weights = Net(), normal(600, 500)
    y = net.op("FULLY_CONNECTED", net.input((1, 500), free_axes=(0,)), weights, None, out=(1, 600))
    model, x = tflrun.load(net.model(y), backend="cpu", threads=2), normal(300, 500)
    (whole,) = model.run(x)
    assert worst_error(whole, x, weights) < 6e-6
    for rows in (1, 40, 41, 200, 17, 3):
        np.testing.assert_array_equal(*model.run(x[:rows]), whole[:rows])
    assert is_paired(model, x[:45])
    x[10, 0] = np.inf
    for rows in (42, 43, 43, 42):
        (y,) = model.run(x[:rows])
        np.testing.assert_array_equal(y[10], weights[:, 0] * np.inf)
        np.testing.assert_allclose(y[11:], whole[11:rows], atol=1e-3)
