"""PyTorch's converter leaves channels-first operators between transposes, which must cancel."""

import numpy as np
import pytest

import tflrun
from tests.layers import STRIDE_1, drawn
from tests.models import Net, litert, tensor
from tflrun.model import introspect

CHANNELS = 16
MARGINS = [[0, 0], [0, 0], [2, 3]]


def normalized(net, x, axes):
    centred = net.op("SUB", x, net.op("MEAN", x, axes, keep_dims=True))
    variance = net.op("MEAN", net.op("MUL", centred, centred), axes, keep_dims=True)
    return net.op("MUL", centred, net.op("RSQRT", variance))


def gated(net, x):
    doubled = net.op("CONCATENATION", x, net.op("NEG", x), axis=1)
    a, b = net.op("SPLIT", np.int32(1), doubled, out=[tensor(), tensor()], num_splits=2)
    return net.op("MUL", a, net.op("LOGISTIC", b))


def with_largest(net, x):
    largest = net.op("REDUCE_MAX", x, [2], keep_dims=True)
    shape = net.op("SHAPE", x, out=tensor((3,), "int32"), out_type=2)
    return net.op("CONCATENATION", x, net.op("BROADCAST_TO", largest, shape), axis=2)


BETWEEN = {  # each takes and gives [batch, channels, length]
    "an activation": lambda net, x: net.op("TANH", x),
    "a scale by channel": lambda net, x: net.op("MUL", x, np.float32(range(CHANNELS))[:, None]),
    "padding": lambda net, x: net.op("PAD", x, MARGINS),
    "mirror padding": lambda net, x: net.op("MIRROR_PAD", x, MARGINS),
    "a concatenation": lambda net, x: net.op("CONCATENATION", x, net.op("ABS", x), axis=2),
    "a broadcast": with_largest,
    "a gate": gated,
    "a softmax over time": lambda net, x: net.op("MUL", net.op("SOFTMAX", x, beta=1.0), x),
    "an instance norm": lambda net, x: normalized(net, x, [2]),
    "a global norm": lambda net, x: normalized(net, x, [1, 2]),
}


def between_layers(between, rng, batch, length):
    def layer(x):
        w = drawn(rng, (CHANNELS, 1, 1, CHANNELS)) / 4
        return net.op("CONV_2D", x, w, drawn(rng, (CHANNELS,)), **STRIDE_1)

    net = Net()
    x = layer(net.input((batch, 1, length, CHANNELS), free_axes=(2,)))
    x = net.op("RESHAPE", net.op("TRANSPOSE", x, [0, 3, 1, 2]), [batch, CHANNELS, -1])
    x = net.op("RESHAPE", between(net, x), [batch, CHANNELS, 1, -1])
    return net.model(layer(net.op("TRANSPOSE", x, [0, 2, 3, 1])))


@pytest.mark.parametrize("name", BETWEEN)
def test_the_channels_stay_last_in_memory(rng, backend, name):
    content, x = between_layers(BETWEEN[name], rng, 2, 37), drawn(rng, (2, 1, 37, CHANNELS))
    model = tflrun.load(content, backend)
    np.testing.assert_allclose(*model.run(x), *litert(content, x), atol=1e-4)
    for step in introspect(model).steps if backend != "reference" else ():
        assert all(k.shape[-1] % CHANNELS == 0 for k in step.call.kernels if k.kind != "reduce")


@pytest.mark.parametrize("name", BETWEEN)
def test_a_free_length_stays_one_step(rng, name):
    content = between_layers(BETWEEN[name], rng, 1, 40)
    model = tflrun.load(content, "cpu")
    for length in (40, 50, 61, 23, 200):
        x = drawn(rng, (1, 1, length, CHANNELS))
        np.testing.assert_allclose(*model.run(x), *litert(content, x), atol=1e-4)
    (step,) = introspect(model).steps
    assert step.guards.free


def test_a_global_norm_is_not_repeated_for_each_band_or_thread(rng):
    content = between_layers(BETWEEN["a global norm"], rng, 1, 100_000)
    model, x = tflrun.load(content, "cpu", threads=3), drawn(rng, (1, 1, 100_000, CHANNELS))
    np.testing.assert_allclose(*model.run(x), *tflrun.load(content, "reference").run(x), atol=1e-4)
    (step,) = introspect(model).steps
    assert all(np.prod(k.shape) == 1 for k in step.call.kernels if k.kind == "reduce")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_the_cpu_transposes_a_result_in_tiles(rng, name, threads):
    net, w = Net(), drawn(rng, (21, 1, 1, 21) if name == "CONV_2D" else (1, 1, 1, 21))
    x = net.op(name, net.input((2, 1, 1, 21), free_axes=(2,)), w, drawn(rng, (21,)), **STRIDE_1)
    content = net.model(net.op("LOGISTIC", net.op("TRANSPOSE", x, [0, 3, 1, 2])))
    model = tflrun.load(content, "cpu", threads=threads)
    for length in (9001, 300, 411, 57, 500):
        x = drawn(rng, (2, 1, length, 21))
        np.testing.assert_allclose(*model.run(x), *litert(content, x), atol=1e-5)
    assert any("transpose" in phase.timing.label for phase in introspect(model).profile([x]))
