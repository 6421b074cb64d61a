import numpy as np
import pytest

from tests.layers import STRIDE_1, Layer, fed, weights
from tests.models import constant, litert, tensor
from tflrun import ModelError


def quantized(rng, name, dtype, w_shape, scales=(0.0131, 0.0172, 0.07), size=9, **options):
    x_scale, w_scale, scale = scales
    zero = {"uint8": 120, "int8": -7, "int16": 0}[dtype]
    outputs = w_shape[3 if name == "DEPTHWISE_CONV_2D" else 0]
    x = fed(rng, (2, size, size, 4), dtype, scale=x_scale, zero_point=zero)
    if dtype == "uint8":
        w = weights(rng, w_shape, dtype, scale=w_scale, zero_point=131)
    else:
        w = weights(rng, w_shape, "int8", scale=w_scale)
    bias_type = "int64" if dtype == "int16" else "int32"
    bias = weights(rng, (outputs,), bias_type, 999, scale=x_scale * w_scale)
    operands = [x, w, bias]
    options = STRIDE_1 | options
    if name == "TRANSPOSE_CONV":
        shape = [2, size * options["stride_h"], size * options["stride_w"], outputs]
        operands = [shape, w, x, bias]
    return Layer(name, *operands, out=[tensor((), dtype, scale=scale, zero_point=zero)], **options)


FILTERS = [
    ("CONV_2D", (8, 3, 2, 4)),
    ("DEPTHWISE_CONV_2D", (1, 3, 2, 8)),
    ("TRANSPOSE_CONV", (8, 3, 2, 4)),
]


@pytest.mark.parametrize(("name", "w_shape"), FILTERS)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("scale", [0.07, 0.0003, 0.00005])
def test_multipliers_below_and_above_one(rng, name, w_shape, dtype, scale):
    scales = (0.0131, 0.0172, scale)
    quantized(rng, name, dtype, w_shape, scales, stride_h=2, stride_w=3).matches_litert()


def test_uint8_scales_are_multiplied_in_float64():
    """With their float32 product, some of these sums would round the other way."""
    x_scale, w_scale, scale = np.float32([0.0131, 0.0172, 0.07])
    exact = float(x_scale) * float(w_scale) / float(scale)
    sums = np.rint((np.arange(1, 255) + 0.5) / (exact / 4096)).astype("int32")
    sums = (sums[:, None] + np.arange(-2, 3, dtype="int32")).ravel()
    Layer(
        "CONV_2D",
        tensor((1, 1, 1, 1), "uint8", scale=x_scale / 4096, value=np.zeros((1, 1, 1, 1), "uint8")),
        constant(np.zeros((sums.size, 1, 1, 1), "uint8"), scale=w_scale),
        constant(sums, scale=x_scale * w_scale / 4096),
        out=[tensor((), "uint8", scale=scale)],
        **STRIDE_1,
    ).matches_litert()


def test_int16_sums_beyond_int32():
    x = tensor((1, 1, 1, 1024), "int16", scale=1, value=np.full((1, 1, 1, 1024), 32767, "int16"))
    w, out = (
        constant(np.full((1, 1, 1, 1024), 127, "int8"), scale=1),
        tensor((), "int16", scale=2**20),
    )
    Layer("CONV_2D", x, w, None, out=[out], **STRIDE_1).gives([[[[4064]]]])


@pytest.mark.parametrize(("name", "w_shape"), [*FILTERS[:2], ("CONV_2D", (8, 1, 1, 4))])
def test_a_hybrid_layer_scales_each_sample_alone(rng, name, w_shape):
    x = fed(rng, (3, 5, 5, 4))
    x.value *= np.float32([1, 0, 30])[:, None, None, None]
    axis = 0 if name == "CONV_2D" else 3
    w = weights(rng, w_shape, "int8", scale=rng.uniform(0.001, 0.01, 8), axis=axis)
    Layer(name, x, w, weights(rng, (8,)), **STRIDE_1).matches_litert(atol=1e-4)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_3d_with_strides_and_dilations_together(rng, padding):
    options = {"stride_d": 2, "stride_h": 3, "stride_w": 2, "padding": padding}
    options |= {"dilation_d_factor": 3, "dilation_h_factor": 2, "dilation_w_factor": 1}
    w = weights(rng, (2, 3, 3, 2, 5))
    forward = Layer("CONV_3D", fed(rng, (2, 9, 8, 7, 2)), w, **options)
    forward.matches_litert(atol=1e-4)
    x = fed(rng, forward.run("reference")[0].shape)
    Layer("CONV_3D_TRANSPOSE", [2, 9, 8, 7, 2], w, x, **options).matches_litert(atol=1e-4)


def test_a_stride_past_the_image_costs_no_more_than_one_across_it(rng):
    x, w = fed(rng, (1, 1, 1, 1, 2)), weights(rng, (2, 3, 3, 4, 2))

    def layer(stride):
        strides = {f"stride_{axis}": stride for axis in "dhw"}
        return Layer("CONV_3D_TRANSPOSE", [1, 3, 4, 5, 4], w, x, padding="VALID", **strides)

    layer(2**30).gives(*litert(layer(5).model, x.value), atol=1e-5)


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_a_filter_larger_than_its_input_gives_nothing(rng, name):
    x, w = fed(rng, (1, 2, 5, 1)), weights(rng, (1, 3, 3, 1))
    Layer(name, x, w, padding="VALID", **STRIDE_1).gives(np.zeros((1, 0, 3, 1)))


@pytest.mark.parametrize(
    ("name", "w_shape", "bias", "message"),
    [
        ("CONV_2D", (2, 1, 1, 3), 2, "weights .* do not fit"),
        ("CONV_2D", (2, 4), 2, "weights .* do not fit"),
        ("CONV_2D", (2, 1, 1, 4), 1, "bias of shape .* does not fit"),
        ("DEPTHWISE_CONV_2D", (1, 1, 1, 6), 6, "weights .* do not fit"),
    ],
)
def test_operands_that_do_not_fit(rng, name, w_shape, bias, message):
    operands = fed(rng, (1, 3, 3, 4)), weights(rng, w_shape), weights(rng, (bias,))
    Layer(name, *operands, **STRIDE_1).fails(ModelError, message)


def test_an_output_scale_of_zero_is_an_error(rng):
    layer = quantized(rng, "CONV_2D", "int8", (2, 1, 1, 4), scales=(1, 1, 0))
    layer.fails(ModelError, "scale")
