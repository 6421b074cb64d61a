import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.layers import Layer, drawn, fed, weights
from tests.models import constant, litert, tensor
from tests.one_operator import One
from tflrun import ModelError


@pytest.mark.parametrize(
    ("x_type", "w_type", "bias_type", "out_type", "scale", "fields"),
    [
        ("int8", "int8", "int32", "int8", 0.06, {}),
        ("int8", "int8", "int32", "int8", 0.0001, {}),
        ("int8", "int8", "int32", "int8", 0.06, {"sparse_block": 16}),
        ("uint8", "uint8", "int32", "int16", 0.0006, {"zero_point": 120}),
        ("int16", "int8", "int64", "int16", 0.06, {}),
        ("int16", "int16", "int64", "int16", 30, {}),
    ],
)
def test_fully_connected_rounds_as_litert_does(
    rng, x_type, w_type, bias_type, out_type, scale, fields
):
    x = fed(rng, (200, 32), x_type, scale=0.01, zero_point=0 if x_type == "int16" else 100)
    w = weights(rng, (24, 32), w_type, scale=0.01, **fields)
    bias = weights(rng, (24,), bias_type, 999, scale=0.0001)
    options = {"quantized_bias_type": schema.TensorType.INT64} if bias_type == "int64" else {}
    out = tensor((), out_type, scale=scale)
    Layer("FULLY_CONNECTED", x, w, bias, out=[out], **options).matches_litert()


def test_shuffled_weights(rng):
    x = fed(rng, (1, 32), "uint8", scale=0.01, zero_point=128)
    w = weights(rng, (8, 32), "uint8", scale=0.01, zero_point=128)
    out = [tensor((), "int16", scale=0.001), tensor((1, 32), "uint8", scale=0.01)]
    bias = weights(rng, (8,), "int32", 999, scale=0.0001)
    layer = Layer("FULLY_CONNECTED", x, w, bias, out=out, weights_format=1)
    layer.gives(litert(layer.model, x.value)[0], x.value)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_rows_of_zeros_or_of_one_sign(rng, asymmetric):
    x = fed(rng, (4, 20))
    x.value[1:] = np.abs(x.value[1:]) * np.float32([[0], [1], [-1]])
    w = weights(rng, (6, 20), "int8", scale=0.003)
    options = {"asymmetric_quantize_inputs": asymmetric, "fused_activation_function": "TANH"}
    Layer("FULLY_CONNECTED", x, w, weights(rng, (6,)), **options).matches_litert(atol=1e-5)


@pytest.mark.parametrize("rows", [2, 40])
def test_blockwise_weights(rng, rows):
    x, w = fed(rng, (rows, 96)), weights(rng, (8, 96), "int8", 7, scale=1, storage="INT4")
    scales = constant(rng.uniform(0.01, 0.1, (8, 3)).astype("float16"))
    layer = Layer("FULLY_CONNECTED", x, w, scales)
    model = schema.ModelT.InitFromPackedBuf(layer.model)
    (graph,), builder = model.subgraphs, flatbuffers.Builder()
    *inputs, scales_index = graph.operators[0].inputs
    graph.operators[0].inputs = inputs
    graph.tensors[inputs[1]].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales=scales_index, zeroPoints=-1, blockSize=32),
    )
    builder.Finish(model.Pack(builder), b"TFL3")
    layer.model = bytes(builder.Output())
    # Multiples of 1/32 that span 255 steps lose nothing when they are quantized.
    x.value[:] = drawn(rng, x.shape, "int8") / 32
    x.value[:, :2] = -128 / 32, 127 / 32
    layer.gives(x.value @ (w.value * np.repeat(scales.value.astype("float32"), 32, 1)).T, atol=1e-4)


@pytest.mark.parametrize("adj_y", [False, True])
def test_hybrid_batch_matmul_with_a_scale_for_each_output(rng, adj_y):
    shape, axis = ((5, 7), 0) if adj_y else ((7, 5), 1)
    y = weights(rng, shape, "int8", scale=rng.uniform(0.001, 0.01, 5), axis=axis)
    options = {"adj_y": adj_y, "asymmetric_quantize_inputs": True}
    Layer("BATCH_MATMUL", fed(rng, (3, 7)), y, **options).matches_litert(atol=1e-5)


@pytest.mark.parametrize(("dtype", "out", "scale"), [("int8", "int32", 1), ("int16", "int16", 900)])
def test_batch_matmul_of_mixed_widths(rng, dtype, out, scale):
    x, y = fed(rng, (2, 3, 7), dtype, scale=1), fed(rng, (1, 1, 7, 5), "int8", scale=1)
    Layer("BATCH_MATMUL", x, y, out=[tensor((), out, scale=scale)]).matches_litert()


def test_no_depth_leaves_the_bias(rng):
    bias = weights(rng, (3,))
    Layer("FULLY_CONNECTED", fed(rng, (2, 0)), fed(rng, (3, 0)), bias).gives([bias.value] * 2)


@pytest.mark.parametrize(("shape", "keep"), [((3, 3), False), ((4, 2), True)])
def test_an_input_that_is_not_whole_rows(rng, shape, keep):
    layer = Layer("FULLY_CONNECTED", fed(rng, shape), weights(rng, (2, 4)), keep_num_dims=keep)
    layer.fails(ModelError, "weights .* do not fit")


def test_the_reference_rounds_a_float_product_once():
    x = np.float32([[2**24, 1, 1, 1, -(2**24)]])
    One("BATCH_MATMUL", x, np.ones((5, 2), "float32")).gives([[3, 3]])
