"""Hybrid layers must quantize their input to LiteRT's very steps, ties included."""

import numpy as np
import pytest

import tflrun
from tests.layers import STRIDE_1, Layer, fed, weights
from tests.models import Net, constant, litert, tensor


def on_ties(rng, rows, depth, asymmetric):
    """Rows whose values lie halfway between two steps, or a few bits from there."""
    # Ranges on a grid put the zero point next to a tie too.
    low, high = (rng.integers(1, 12, (2, rows, 1)) / 255).astype("float32")
    low[::3], high[::3] = rng.uniform(0.1, 9, (2, len(low[::3]), 1))
    low[1::5] = 0
    if not asymmetric:
        low = high
    scale = (low.astype("float64") + high) / (255 if asymmetric else 254)
    steps = np.floor(rng.uniform(-low, high, (rows, depth)) / scale) + 0.5
    steps[:, 2], steps[:, 3], steps[:, -1] = 0.5, -0.5, 0.5
    x = np.clip(steps * scale, -low, high).astype("float32")
    x[:, :1], x[:, 1:2] = -low, high
    return x


def identity_layer(name, x, asymmetric):
    """A layer whose output is its own input, quantized and dequantized."""
    (rows, depth), eye = x.shape, np.eye(x.shape[1], dtype="int8")
    scales, bias = np.linspace(1, 2, depth), np.zeros(depth, "float32")
    option = {"asymmetric_quantize_inputs": asymmetric}
    flat = tensor(x.shape, value=x)
    image = tensor((rows, 1, 1, depth), value=x[:, None, None])
    filters = constant(eye[:, None, None], scale=scales if asymmetric else 1)
    match name:
        case "FULLY_CONNECTED" | "BATCH_MATMUL":
            return Layer(name, flat, constant(eye, scale=1), **option)
        case "RNN":
            w, state = constant(eye, scale=1), tensor(x.shape, variable=True)
            return Layer(name, flat, w, w, constant(bias), state, **option)
        case "CONV_2D":
            return Layer(name, image, filters, constant(bias), **STRIDE_1)
        case "TRANSPOSE_CONV":
            return Layer(name, image.shape, filters, image, **STRIDE_1)
    ones = constant(np.ones((1, 1, 1, depth), "int8"), scale=scales, axis=3)
    return Layer(name, image, ones, constant(bias), depth_multiplier=1, **STRIDE_1)


@pytest.mark.parametrize("depth", [32, 21])
@pytest.mark.parametrize(
    ("name", "asymmetric"),
    [
        *((n, a) for n in ("FULLY_CONNECTED", "BATCH_MATMUL", "RNN", "CONV_2D") for a in (0, 1)),
        ("DEPTHWISE_CONV_2D", 1),
        ("TRANSPOSE_CONV", 1),
    ],
)
def test_ties_round_as_in_litert(rng, backend, name, asymmetric, depth):
    layer = identity_layer(name, on_ties(rng, 200, depth, asymmetric), bool(asymmetric))
    np.testing.assert_allclose(*layer.run(backend), *litert(layer.model, *layer.inputs), 1e-6)


def test_a_depthwise_filter_with_one_scale_uses_it_for_every_channel(rng, backend):
    """LiteRT reads a scale for each channel, past the end of the only one."""
    x = rng.normal(size=(1, 5, 5, 8)).astype("float32")
    w, bias = weights(rng, (1, 3, 3, 8), "int8").value, constant(np.zeros(8, "float32"))
    one, each = (
        Layer("DEPTHWISE_CONV_2D", tensor(x.shape, value=x), filters, bias, **STRIDE_1)
        for filters in (constant(w, scale=0.01), constant(w, scale=[0.01] * 8, axis=3))
    )
    np.testing.assert_allclose(*one.run(backend), *litert(each.model, x), atol=1e-5)


PADDED = {  # the operator, the input's channels, the filter's shape, and options
    "a convolution": ("CONV_2D", 8, (6, 3, 3, 8), {}),
    "strides": ("CONV_2D", 8, (6, 5, 2, 8), {"stride_h": 2, "stride_w": 3}),
    "groups": ("CONV_2D", 8, (6, 3, 3, 4), {}),
    "a wide dilation": ("CONV_2D", 8, (6, 3, 3, 8), {"dilation_w_factor": 300}),
    "a depthwise filter on one channel": ("DEPTHWISE_CONV_2D", 1, (1, 3, 3, 6), {}),
    "a transposed convolution": ("TRANSPOSE_CONV", 8, (6, 3, 3, 8), {}),
}


@pytest.mark.parametrize("case", PADDED)
def test_each_image_is_padded_with_its_own_zero_point(rng, backend, case):
    name, channels, shape, options = PADDED[case]
    x = fed(rng, (2, 9, 10, channels))
    x.value += np.float32([2, -3])[:, None, None, None]
    axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    w = weights(rng, shape, "int8", scale=rng.uniform(0.001, 0.01, 6), axis=axis)
    operands = [(2, 9, 10, 6), w, x] if name == "TRANSPOSE_CONV" else [x, w]
    layer = Layer(name, *operands, weights(rng, (6,)), padding="SAME", **STRIDE_1 | options)
    result = tflrun.load(layer.model, backend).run(*layer.inputs)
    np.testing.assert_allclose(*result, *litert(layer.model, *layer.inputs), atol=1e-4)


@pytest.mark.parametrize("elsewhere", [{}, {0: "reference"}, {1: "reference"}], ids=str)
def test_layers_that_share_an_input_each_quantize_it_their_own_way(rng, backend, elsewhere):
    net, x = Net(), rng.uniform(-1, 3, (5, 32)).astype("float32")
    given, outputs = net.input(x.shape), []
    for asymmetric in (True, True, False, True, False):
        w = constant(rng.integers(-99, 99, (16, 32), "int8"), scale=0.01)
        option = {"asymmetric_quantize_inputs": asymmetric}
        outputs.append(net.op("FULLY_CONNECTED", given, w, None, out=(5, 16), **option))
    content = net.model(*outputs)
    results = tflrun.load(content, backend, elsewhere).run(x)
    np.testing.assert_allclose(list(results), litert(content, x), 1e-6)
