"""The corners of the file format that the conformance cases leave out."""

import os
from unittest import mock

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tflrun
from tests.editing import pack, unpack
from tests.models import Net, constant, litert, tensor
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.loader.flexbuffer import read_custom_options
from tflrun.loader.module import read_module

WEIGHTS = np.array([1, 2, 3, 4], "float32")


def product(**options):
    """Tensor 1 is the constant, in buffer 1."""
    net = Net()
    return unpack(net.model(net.op("MUL", net.input((4,)), WEIGHTS, **options)))


def run(source):
    return tflrun.load(source, backend="reference").run(-np.ones(4, "float32"))[0].tolist()


def stored_constant(stored_as, payload, shape):
    model = product()
    weights = model.subgraphs[0].tensors[1]
    weights.type, weights.shape = getattr(schema.TensorType, stored_as), shape
    model.buffers[1].data = np.frombuffer(payload, "uint8")
    return read_module(pack(model)).graphs[0].tensors[1].data


@pytest.mark.parametrize(
    ("stored_as", "payload", "expected"),
    [
        ("INT4", b"\x8f\x07", [-1, -8, 7]),
        ("UINT4", b"\x8f\x07", [15, 8, 7]),
        ("INT2", b"\xe4\x02", [0, 1, -2, -1, -2]),
        ("BFLOAT16", b"\xc0\x3f\x80\xff", [1.5, -np.inf]),
        ("FLOAT8_E4M3FN", b"\x38\x7e\x01\xff\xb0", [1, 448, 2**-9, np.nan, -0.5]),
        ("FLOAT8_E5M2", b"\x3c\x7b\x01\xfc", [1, 57344, 2**-16, -np.inf]),
    ],
)
def test_narrow_types_widen_exactly(stored_as, payload, expected):
    np.testing.assert_array_equal(stored_constant(stored_as, payload, [len(expected)]), expected)


def test_any_byte_but_zero_is_true():
    assert stored_constant("BOOL", b"\0\1\xff", [3]).view("uint8").tolist() == [0, 1, 1]


def test_a_computed_float8_is_refused_by_name():
    net = Net()
    model = net.model(net.op("CAST", net.input((2,)), out=tensor((2,), storage="FLOAT8_E5M2")))
    with pytest.raises(tflrun.ModelError, match="FLOAT8_E5M2"):
        tflrun.load(model)


def quantized_by(kind, details, scales, zero_points=None):
    net = Net()
    holders = [constant(numbers) for numbers in (scales, zero_points) if numbers is not None]
    model = unpack(net.model(constant(np.ones((2, 4), "int8")), *holders))
    quantization = schema.QuantizationParametersT()
    quantization.detailsType = getattr(schema.QuantizationDetails, kind)
    quantization.details = getattr(schema, f"{kind}T")(**details)
    model.subgraphs[0].tensors[0].quantization = quantization
    return read_module(pack(model)).graphs[0].tensors[0].quantization


SCALES = np.array([[1, 2], [3, 4]], "float16")


def test_blockwise_scales_have_the_rank_of_their_tensor():
    details = {"scales": 1, "zeroPoints": 2, "blockSize": 2}
    found = quantized_by("BlockwiseQuantization", details, SCALES.ravel(), [5, 6, 7, 8])
    assert (found.block_size, found.scales.dtype) == (2, np.float16)  # read in place
    assert found.scales.tolist() == [[1, 2], [3, 4]]
    assert found.zero_points.tolist() == [[5, 6], [7, 8]]


def test_multi_axis_quantization_along_one_axis_is_per_channel():
    details = {"scales": 1, "zeroPoints": -1, "quantizedDimensions": [1]}
    found = quantized_by("MultiAxisQuantization", details, SCALES)
    assert (found.axis, found.scales.tolist(), found.zero_point) == (1, [1, 2, 3, 4], 0)


@pytest.mark.parametrize(
    ("kind", "details", "message"),
    [
        ("BlockwiseQuantization", {"blockSize": 3}, "blocks of 3"),
        ("BlockwiseQuantization", {"blockSize": 4}, "4 scales do not fit"),
        ("BlockwiseQuantization", {"blockSize": 2, "scales": 7}, "tensor 7"),
        ("BlockwiseQuantization", {"blockSize": 2, "blockShape": [2, 2]}, "block_shape"),
        ("MultiAxisQuantization", {"quantizedDimensions": [0, 1]}, "multi-axis"),
    ],
)
def test_quantization_that_is_not_understood(kind, details, message):
    with pytest.raises(tflrun.ModelError, match=message):
        quantized_by(kind, {"scales": 1, "zeroPoints": -1, **details}, SCALES)


def test_options_of_another_operator_count_as_absent():
    model = product(fused_activation_function="RELU")
    assert run(pack(model)) == [0, 0, 0, 0]
    model.subgraphs[0].operators[0].builtinOptionsType = schema.BuiltinOptions.AddOptions
    (expected,) = litert(pack(model), -np.ones(4, "float32"))
    assert run(pack(model)) == expected.tolist() == [-1, -2, -3, -4]


def test_absent_options_are_zeros_and_not_the_schemas_defaults():
    net = Net()
    model = unpack(net.model(net.op("ADD", x := net.input((1,)), x)))
    model.subgraphs[0].operators[0].builtinOptions = None
    options = read_module(pack(model)).graphs[0].nodes[0].options
    assert options == {"fused_activation_function": 0, "pot_scale_int16": False}


def test_a_newer_option_is_refused_by_name():
    net = Net()
    x = net.input((1, 4))
    model = net.model(net.op("FULLY_CONNECTED", x, WEIGHTS[None], None, quant_spec=[1]))
    with pytest.raises(tflrun.ModelError, match=r"FullyConnectedOptions\.quant_spec"):
        tflrun.load(model)


@pytest.mark.parametrize("offset", [1001, 2**32 + 3])
def test_a_misaligned_buffer_past_the_flatbuffer(tmp_path, offset):
    model = product()
    model.buffers[1] = schema.BufferT(offset=offset, size=WEIGHTS.nbytes)
    with open(tmp_path / "m.tflite", "wb") as file:
        file.write(pack(model))
        file.seek(offset)  # the hole takes no space
        file.write(WEIGHTS.tobytes())
    assert run(tmp_path / "m.tflite") == [-1, -2, -3, -4]
    os.truncate(tmp_path / "m.tflite", offset + 1)
    with pytest.raises(tflrun.ModelError, match="truncated"):
        run(tmp_path / "m.tflite")


@pytest.fixture
def external(tmp_path):
    """Writes a model whose weights are in the named file. Both folders have a good w.bin."""
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path, folder):
        (place / "w.bin").write_bytes(b"..." + WEIGHTS.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")

    def write(name, **fields):
        model = product()
        model.subgraphs[0].tensors[1].buffer, model.subgraphs[0].tensors[1].externalBuffer = 0, 77
        model.externalBufferGroups = [schema.ExternalBufferGroupT(name.format(tmp_path))]
        entry = {"id": 77, "offset": 3, "length": WEIGHTS.nbytes, **fields}
        model.externalBuffers = [schema.ExternalBufferT(**entry)]
        (folder / "m.tflite").write_bytes(pack(model))
        return folder / "m.tflite"

    return write


def test_an_external_buffer(external):
    assert run(external("w.bin")) == [-1, -2, -3, -4]
    with pytest.raises(tflrun.ModelError, match="loaded by its path"):
        run(external("w.bin").read_bytes())


@pytest.mark.parametrize("name", ["../w.bin", "{}/w.bin", "link.bin", "up/w.bin"])
def test_an_external_buffer_cannot_leave_the_folder(external, name):
    with pytest.raises(tflrun.ModelError, match="outside the model's folder"):
        run(external(name))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("absent.bin", {}, "not beside the model"),
        ("pipe", {}, "not beside the model"),
        ("a\0b", {}, "cannot be read"),
        ("w.bin", {"offset": 4}, "truncated"),
        ("w.bin", {"packing": "tiled"}, "'tiled'"),
        ("w.bin", {"id": 1}, "77 does not exist"),
    ],
)
def test_a_bad_external_buffer(external, name, fields, message):
    with pytest.raises(tflrun.ModelError, match=message):
        run(external(name, **fields))


def test_a_bias_may_have_the_axis_of_its_weights():
    bias = constant([1, 2], scale=[0.5, 0.25], axis=3)
    assert read_module(Net().model(bias)).graphs[0].tensors[0].quantization.axis == 0


def test_custom_options_that_refer_to_themselves():
    vector_type, map_type = 10 << 2, 9 << 2
    keys = b"k\0" + bytes([1, 3])
    endless = bytes([2, 0, 1, vector_type, vector_type])  # both items are the vector itself
    entries = bytes([6, 1, 1, 7, vector_type])
    assert read_custom_options(keys + endless + entries + bytes([2, map_type, 1])) == {}


def test_a_file_that_names_one_part_over_and_over():
    builder = flatbuffers.Builder()

    def repeated(table):
        builder.StartVector(4, 1000, 4)
        for _ in range(1000):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    tensors = repeated(schema.TensorT().Pack(builder))
    schema.SubGraphStart(builder)
    schema.SubGraphAddTensors(builder, tensors)
    subgraphs = repeated(schema.SubGraphEnd(builder))
    schema.ModelStart(builder)
    schema.ModelAddVersion(builder, 3)
    schema.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(schema.ModelEnd(builder), b"TFL3")
    with pytest.raises(tflrun.ModelError, match="over and over"):
        read_module(builder.Output())


def test_a_sparse_constant_cannot_walk_more_than_it_stores():
    model = product()
    level = schema.DimensionMetadataT(denseSize=2**29)
    model.subgraphs[0].tensors[1].shape = [2**29]
    model.subgraphs[0].tensors[1].sparsity = schema.SparsityParametersT([0], None, [level])
    with pytest.raises(tflrun.ModelError, match="larger than what is stored"):
        read_module(pack(model))


def test_external_weights_count_towards_the_models_size(external):
    path = external("w.bin")
    assert read_module(path).stored_bytes == path.stat().st_size + 3 + WEIGHTS.nbytes


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        ("model", "version", 4, "schema version 4"),
        ("model", "subgraphs", [], "no subgraph"),
        ("graph", "inputs", [3], "names tensor 3"),
        ("graph", "outputs", [-1], "names tensor -1"),
        ("operator", "opcodeIndex", 1, "names operator code 1"),
        ("operator", "inputs", [0, -2], "names tensor -2"),
        ("operator", "inputs", [0], "MUL"),
        ("options", "fusedActivationFunction", 9, "9 is not a valid Activation"),
        ("weights", "buffer", 9, "names buffer 9"),
        ("weights", "type", 99, "type 99"),
        ("weights", "type", schema.TensorType.INT32, "MUL"),
        ("weights", "shape", [-4], "negative extent"),
        ("weights", "shape", [5], "too few"),
        ("weights", "shape", [3], "MUL"),
        ("weights", "quantization", schema.QuantizationParametersT(scale=[1, 2]), "2 scales"),
    ],
)
def test_a_wrong_number_is_refused_before_anything_is_compiled(part, field, value, message):
    model = product()
    (graph,) = model.subgraphs
    (operator,) = graph.operators
    parts = {"model": model, "graph": graph, "operator": operator, "weights": graph.tensors[1]}
    setattr(parts.get(part, operator.builtinOptions), field, value)
    compiling = mock.patch.object(CpuBackend, "compile", side_effect=AssertionError)
    with compiling, pytest.raises(tflrun.ModelError, match=message):
        tflrun.load(pack(model), "cpu").run(WEIGHTS)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -(2**31)), ("int32", 2**31)])
def test_a_zero_point_far_outside_its_type(dtype, zero_point):
    with pytest.raises(tflrun.ModelError, match="zero point"):
        read_module(Net().model(constant([1], dtype, scale=1, zero_point=zero_point)))
