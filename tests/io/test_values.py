import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from test_models.metadata import picture
from tests.models import Net, litert, tensor
from tflrun import InputError

PIXELS = (np.arange(48) * 5).astype("uint8").reshape(1, 4, 4, 3)
INT8 = {"dtype": "int8", "scale": 0.5, "zero_point": -3}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("int64", "int32"), ("int64", "uint8"), ("float64", "int16"), ("int64", "bool"),
     ("bool", "int32"), ("int64", "float32"), ("float32", "complex64")],
)  # fmt: skip
def test_values_that_fit_are_converted(given, wanted, taking, read, caplog):
    assert read(taking((3,), wanted), np.array([1, 0, 1], given)).tolist() == [1, 0, 1]
    assert f"converted {given} to {wanted}" in caplog.text


@pytest.mark.parametrize(
    ("given", "wanted", "cause"),
    [
        (np.int64([0, 2**31]), "int32", "cannot hold"),
        (np.int64([0, -1]), "uint32", "cannot hold"),
        (np.uint64([0, 2**63]), "int64", "cannot hold"),
        (np.int64([0, 2**24 + 1]), "float32", "cannot hold"),
        (np.float32([0, 0.5]), "uint8", "cannot hold"),
        (np.float32([0, np.nan]), "int32", "cannot hold"),
        (np.int64([0, 2]), "bool", "cannot hold"),
        (np.float64([0, 1e300]), "float32", "too large"),
        (np.uint8([0, 1]), "int8", "subtract 128"),
        (np.int8([0, 1]), "uint8", "add 128"),
        (np.uint8([0, 1]), "float32", "--mean 0 --std 255"),
        (np.int16([0, 1]), "float32", "quantized or raw"),
        (np.complex64([0, 1]), "float32", "cannot be converted"),
        (np.array(["0", "1"]), "float32", "cannot be converted"),
    ],
)
def test_other_values_are_refused(given, wanted, cause, taking, read):
    with pytest.raises(InputError, match=cause):
        read(taking((2,), wanted), given)


def test_floats_are_quantized_as_the_operator_does(taking, read, caplog):
    real = np.arange(-200, 200, dtype="float32") / 4  # every other one is a tie
    net = Net()
    oracle = net.model(net.op("QUANTIZE", net.input(real.shape), out=tensor(real.shape, **INT8)))
    assert_array_equal(read(taking(real.shape, **INT8), real), litert(oracle, real)[0])
    assert "quantized float32 to int8" in caplog.text
    assert "clipped" not in caplog.text


def test_each_channel_is_quantized_by_its_own_scale(taking, read):
    model = taking((2, 2), "int8", scale=[1, 0.5], axis=0)
    assert read(model, np.full((2, 2), 3.0)).tolist() == [[3, 3], [6, 6]]


def test_much_clipping_is_a_warning(taking, read, caplog):
    assert read(taking((4,), **INT8), [0, 1, 1000, -np.inf]).tolist() == [-3, -1, 127, -128]
    assert "50% of the values were clipped: it holds -62.5 to 65" in caplog.text


def test_nan_cannot_be_quantized(taking, read):
    with pytest.raises(InputError, match="NaN"):
        read(taking((1,), **INT8), [np.nan])


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_pixels_need_a_normalization(dtype, taking, read):
    pixels = PIXELS.astype(dtype)
    with pytest.raises(InputError, match="raw pixels"):
        read(taking(PIXELS.shape), pixels)
    described = taking(PIXELS.shape, about=picture("x", [10], [2]))
    assert_allclose(read(described, pixels), (PIXELS - 10.0) / 2)
    assert_allclose(read(described, pixels, mean=(1, 2, 3)), PIXELS - np.array([1.0, 2, 3]))


def test_each_channel_is_normalized_in_either_layout(taking, read):
    expected, reading = PIXELS / np.array([1, 2, 4]), {"std": (1, 2, 4)}
    nchw = PIXELS.transpose(0, 3, 1, 2)
    assert_allclose(read(taking(PIXELS.shape), nchw, layout="nchw", **reading), expected)
    native = read(taking((1, 3, 4, 8)), np.tile(nchw, 2), **reading)
    assert_allclose(native[..., :4], expected.transpose(0, 3, 1, 2))
    with pytest.raises(InputError, match="one number, or 3"):
        read(taking(PIXELS.shape), PIXELS, mean=(1, 2))


def test_normalizing_comes_before_quantizing(taking, read):
    stored = read(taking(PIXELS.shape, **INT8), PIXELS, mean=(100,), std=(10,))
    assert_array_equal(stored, (PIXELS.astype(int) - 100) // 5 - 3)


def test_an_array_of_the_stored_type_is_not_normalized_again(taking, read):
    model = taking(PIXELS.shape, "uint8", about=picture("x", [10], [2]), scale=0.1)
    assert_array_equal(read(model, PIXELS), PIXELS)


def test_floats_that_look_like_pixels_get_a_warning(taking, read, caplog):
    model = taking(PIXELS.shape, about=picture("x", [127.5], [127.5]))
    read(model, PIXELS / np.float32(255))
    assert not caplog.text
    assert_array_equal(read(model, PIXELS.astype("float32")), PIXELS)
    assert "--mean 127.5 --std 127.5" in caplog.text


@pytest.mark.filterwarnings("error")
def test_odd_numbers_give_a_result_or_an_error_and_no_warning(taking, read):
    assert read(taking((2,), "complex64"), np.int16([1, 2])).tolist() == [1, 2]
    signalling_nan = np.uint64([0x7FF0000000000001]).view("float64")
    assert np.isnan(read(taking((1,)), signalling_nan))
    with pytest.raises(InputError, match="too large"):
        read(taking((1,)), np.array([1e300]), std=(2,))
