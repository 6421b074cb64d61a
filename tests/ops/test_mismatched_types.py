"""Operators whose declared types do not go together."""

import numpy as np
import pytest

import tflrun
from tests.layers import Layer, fed
from tests.models import litert, tensor


def with_float_output(rng, name):
    x, y = (fed(rng, (3, 40), "int8", scale=scale) for scale in (0.1, 0.2))
    return Layer(name, x, y, out=[tensor((3, 40), scale=0.3, zero_point=-5)])


@pytest.mark.parametrize("name", ["ADD", "SUB", "SQUARED_DIFFERENCE", "MAXIMUM"])
def test_a_float_output_with_a_scale_takes_its_operands_type(rng, backend, name):
    layer = with_float_output(rng, name)
    assert tflrun.load(layer.model, backend).outputs[0].dtype == np.int8
    expected = litert(layer.model, *layer.inputs)
    np.testing.assert_array_equal(*layer.run(backend), *expected, strict=True)


def test_shapes_that_do_not_broadcast_are_named(rng):
    layer = Layer("ADD", fed(rng, (2, 3)), fed(rng, (4,)))
    layer.fails(tflrun.ModelError, r"the shapes \[2, 3\] and \[4\] do not broadcast")


def test_a_complex_operand_is_not_cut_to_its_real_part():
    x = tensor((1, 2, 2, 1), "complex64", value=np.full((1, 2, 2, 1), 1j, "complex64"))
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    pool = Layer("AVERAGE_POOL_2D", x, out=[tensor((), "complex64")], **window)
    pool.fails(tflrun.ModelError, "does not take complex64")


def test_any_other_mismatch_names_the_types(rng):
    message = r"^MUL \(operator 0\): it cannot make float32 from int8\[3, 40\], int8\[3, 40\]"
    with_float_output(rng, "MUL").fails(tflrun.ModelError, message)


@pytest.mark.filterwarnings("error")
def test_a_real_transform_refuses_a_complex_operand():
    x = tensor((2, 4), "complex64", value=np.full((2, 4), 1j, "complex64"))
    lengths = tensor((2,), "int32", value=np.array([2, 4], "int32"))
    transform = Layer("RFFT2D", x, lengths, out=[tensor((), "complex64")])
    transform.fails(tflrun.ModelError, "RFFT2D.*does not take complex64")
