"""An input of unknown rank takes its shape from each array."""

import numpy as np
import pytest

import tflrun
from tests.editing import pack, unpack
from tests.models import Net, litert

SHAPES = [(2, 3), (), (5,), (2, 1, 3, 4), (0, 2), (2, 3)]


def without_ranks(net, x, y):
    """The model as the converter writes it when only its constants have a rank."""
    model = unpack(net.model(y, signatures={"f": net.signature({"x": x}, {"y": y})}))
    for tensor in model.subgraphs[0].tensors:
        tensor.hasRank = bool(tensor.buffer)
    return pack(model)


def doubled_relu():
    net = Net()
    x = net.input(())
    return without_ranks(net, x, net.op("MUL", net.op("RELU", x), 2.0))


def ramp(shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape) - np.ones(shape, "float32")


def test_any_shape_runs(backend):
    model = tflrun.load(doubled_relu(), backend)
    assert not model.inputs[0].has_rank and str(model.inputs[0]) == "float32[...]"
    for x in map(ramp, SHAPES):
        for runner in (model, model.signature("f")):
            np.testing.assert_array_equal(runner.run(x=x)[0], 2 * np.maximum(x, 0), strict=True)


def test_the_interpreter_and_its_runner_resize_to_any_rank():
    interpreter, x = tflrun.Interpreter(model_content=doubled_relu()), ramp((2, 3))
    interpreter.resize_tensor_input(0, x.shape)
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [2, 3]
    y = interpreter.get_signature_runner()(x=x[0])["y"]
    np.testing.assert_array_equal(y, *litert(doubled_relu(), x[0]), strict=True)


def test_an_operator_that_needs_a_rank_gets_it_from_the_array(backend):
    net = Net()
    x = net.input(())
    pool = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    content = without_ranks(net, x, net.op("MAX_POOL_2D", x, **pool))
    model, image = tflrun.load(content, backend, strict=True), ramp((1, 4, 6, 3))
    np.testing.assert_array_equal(model.run(image)[0], *litert(content, image), strict=True)
    with pytest.raises(tflrun.InputError, match=r"4 axes.*has shape \[5\].*declares no rank"):
        model.run(ramp((5,)))


def test_a_declared_scalar_takes_only_a_scalar():
    net = Net()
    model = tflrun.load(net.model(net.op("NEG", net.input(()))))
    with pytest.raises(tflrun.InputError, match=r"must be float32\[\]"):
        model.run(ramp((2,)))
