"""Convolutions that skip the zeros in their input."""

import re

import numpy as np
import pytest

import tflrun
from tests.backends.cpu.sketches import layer
from tests.models import Net
from tests.segments import Sketch
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.link import Linker
from tflrun.backends.cpu.schedule import Call
from tflrun.model import introspect

needs_avx = pytest.mark.skipif(not host_target().is_avx, reason="only AVX skips zeros")

LAYERS = {  # the input's shape, the outputs, the filter's size and its stride
    "one chunk, in several bands": ((1, 33, 35, 32), 128, (1, 1), 1),
    "ragged chunks and vectors": ((2, 13, 11, 150), 250, (1, 1), 1),
    "taps": ((2, 23, 19, 70), 128, (3, 3), 2),
    "few outputs, for many pixels": ((1, 23, 23, 256), 64, (1, 1), 1),
    "a split depth": ((1, 11, 11, 3000), 128, (1, 1), 1),
}


def rectified_layer(shape, outputs, size, stride, sparse):
    sketch = Sketch()
    sketch.node.sparse_input = sparse
    x = np.maximum(sketch.values(shape), 0)
    x[:, 0], x[:, 1] = 0, 1
    x[:, 2, ::2] = -0.0
    x[0, 4, 0, -1], x[0, 4, 4, 0] = np.nan, np.inf
    return sketch.returning(layer(sketch, sketch.given(x), outputs, size, stride))


@pytest.mark.parametrize("name", LAYERS)
def test_skipping_zeros_changes_no_bit(target, name):
    if not target.is_avx:
        pytest.skip("only AVX skips zeros")
    results = []
    for sparse, threads in ((False, 1), (True, 1), (True, 3)):
        sketch = rectified_layer(*LAYERS[name], sparse)
        program = sketch.compiled(CpuBackend(target, threads))
        assert any("sparse" in phase.label for phase in program.program.phases) == sparse
        results += program.run(list(sketch.arrays.values()))
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


def test_neighbours_share_their_loads_of_weights(target):
    if not target.is_avx:
        pytest.skip("only AVX skips zeros")
    sketch = rectified_layer((1, 14, 14, 512), 512, (1, 1), 1, sparse=True)
    (phase,) = sketch.compiled(CpuBackend(target, 1)).program.phases
    assert "sparse 2x" in phase.label


@pytest.mark.skipif(host_target().family != "avx512", reason="narrower vectors are compute-bound")
@pytest.mark.parametrize(("side", "channels", "label"), [(7, 512, "sparse"), (28, 64, "winograd")])
def test_only_a_small_image_prefers_skipping_zeros_to_winograd(side, channels, label):
    sketch = rectified_layer((1, side, side, channels), 512, (3, 3), 1, sparse=True)
    program = sketch.compiled(CpuBackend(host_target(), 1)).program
    assert any(label in phase.label for phase in program.phases)


@needs_avx
def test_each_thread_of_a_cascade_has_its_own_totals(monkeypatch):
    sketch = Sketch()
    sketch.node.sparse_input = True
    sketch.returning(layer(sketch, layer(sketch, sketch.input((1, 90, 90, 32)), 128), size=(3, 3)))
    strides, link = set(), Linker._call

    def recorded(linker, call):
        if isinstance(call, Call):
            strides.update(linker._place(buffer)[2] for buffer in call.routine.scratch)
        return link(linker, call)

    monkeypatch.setattr(Linker, "_call", recorded)
    program = sketch.compiled(CpuBackend(host_target(), 2))
    assert re.search("sparse .* window", program.program.phases[0].label)
    assert min(strides) > 0
    sketch.check(program)


@needs_avx
def test_threads_that_would_have_too_few_pixels_keep_dense_products():
    sketch = rectified_layer((1, 7, 7, 960), 96, (1, 1), 1, sparse=True)
    for threads in (1, 16):
        (phase,) = sketch.compiled(CpuBackend(host_target(), threads)).program.phases
        assert ("sparse" in phase.label) == (threads == 1)


def convolved(before, weights, threads=1):
    net = Net()
    x = before(net, net.input((1, 16, 16, 128), dynamic=True))
    bias = np.zeros(len(weights), "f4")
    y = net.op("CONV_2D", x, weights, bias, padding="SAME", stride_w=1, stride_h=1)
    return tflrun.load(net.model(y), backend="cpu", threads=threads)


def skips_zeros(model, x):
    return any("sparse" in phase.timing.label for phase in introspect(model).profile([x]))


def relu(net, x):
    return net.op("RELU", x)


BEFORE = {
    "a ReLU": (relu, True),
    "a moved ReLU": (
        lambda net, x: net.op("TRANSPOSE", relu(net, x), [0, 2, 1, 3]),
        True,
    ),
    "a fused ReLU": (lambda net, x: net.op("MUL", x, x, fused_activation_function="RELU6"), True),
    "a residual": (lambda net, x: net.op("ADD", x, x, fused_activation_function="RELU"), True),
    "no ReLU": (lambda net, x: net.op("TANH", x), False),
}


@needs_avx
@pytest.mark.parametrize("name", BEFORE)
def test_only_a_relu_is_expected_to_give_zeros(name):
    before, expected = BEFORE[name]
    model = convolved(before, np.ones((128, 1, 1, 128), "f4"))
    assert skips_zeros(model, np.ones((1, 16, 16, 128), "f4")) == expected


@needs_avx
@pytest.mark.parametrize("threads", [1, 3])
def test_free_sizes_skip_zeros_too(threads):
    rng = np.random.default_rng(0)
    weights = rng.uniform(-1, 1, (128, 1, 1, 128)).astype("f4")
    model = convolved(relu, weights, threads)
    for width in (16, 17, 19, 200, 3):
        x = rng.uniform(-1, 1, (1, 16, width, 128)).astype("f4")
        np.testing.assert_allclose(*model.run(x), x.clip(0) @ weights[:, 0, 0].T, atol=1e-5)
    assert skips_zeros(model, x)


def test_groups_each_meet_their_own_zeros():
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(-1, 1, s).astype("f4") for s in [(1, 24, 24, 128), (256, 1, 1, 64)])
    expected = np.einsum("yxgc,goc->yxgo", x.clip(0).reshape(24, 24, 2, 64), w.reshape(2, 128, 64))
    (y,) = convolved(relu, w).run(x)
    np.testing.assert_allclose(y.reshape(expected.shape), expected, atol=1e-5)


def test_zero_times_an_infinite_weight_is_nan():
    weights = np.ones((128, 1, 1, 128), "f4")
    weights[5, 0, 0, 7] = np.inf
    (y,) = convolved(relu, weights).run(np.zeros((1, 16, 16, 128), "f4"))
    assert np.isnan(y[..., 5]).all()
    assert not np.delete(y, 5, axis=-1).any()
