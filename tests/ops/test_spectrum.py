import numpy as np
import pytest

import tflrun
from tests.models import Net, litert, tensor
from tests.one_operator import One

COMPLEX = ["complex64"]


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ((96, 1, 512), (1, 512)),
        ((3, 1, 400), (1, 512)),  # padded
        ((1, 5000), (1, 4096)),  # cropped
        ((2, 3, 1, 2), (1, 2)),
        ((1, 4), (1, 4)),
        ((2, 1, 32), (1, 32)),
        ((2, 5, 9), (8, 8)),
        ((70, 128), (64, 128)),
    ],
)
def test_a_transform_is_as_precise_as_litert_s(rng, shape, lengths):
    x = rng.normal(size=shape).astype("float32") + 1000  # float32 sums would drown the other bins
    one = One("RFFT2D", x, list(lengths), out=COMPLEX)
    (expected,) = litert(one.model, x)
    for (actual,) in (one.run("lowered"), tflrun.load(one.model, "cpu", strict=True).run(x)):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-7)


def test_other_lengths_fall_back_and_say_why(rng):
    x = rng.normal(size=(1, 12)).astype("float32")
    model = tflrun.load(One("RFFT2D", x, [1, 12], out=COMPLEX).model, "cpu")
    np.testing.assert_allclose(model.run(x)[0], np.fft.rfft(x), atol=1e-5)
    assert "powers of two" in model.placement[0].reason


@pytest.mark.parametrize(
    ("name", "function"), [("REAL", np.real), ("IMAG", np.imag), ("COMPLEX_ABS", np.abs)]
)
def test_parts_and_magnitudes_of_extreme_values(backend, name, function):
    parts = np.float32([0, -0.0, 3, -4, 1e30, 1e-30, np.inf, -np.inf, np.nan])
    x = np.stack(np.meshgrid(parts, parts), -1).view("complex64")[..., 0]
    (actual,) = One(name, x, out=["float32"]).run(backend)
    np.testing.assert_allclose(actual, function(x), rtol=2e-7)


def test_a_spectrum_may_be_rearranged_on_any_backend(backend, rng):
    net = Net()
    spectrum = net.op("RFFT2D", net.input((6, 1, 64)), [1, 64], out=tensor((6, 1, 33), "complex64"))
    rows = net.op("RESHAPE", spectrum, [6, 33], out=tensor((6, 33), "complex64"))
    columns = net.op("TRANSPOSE", rows, [1, 0], out=tensor((33, 6), "complex64"))
    file = net.model(columns, net.op("COMPLEX_ABS", columns, out=tensor((33, 6))))
    x = rng.normal(size=(6, 1, 64)).astype("float32")
    model, expected = tflrun.load(file, backend), np.fft.rfft(x[:, 0].astype(float)).T
    for actual, wanted in zip(model.run(x), (expected, abs(expected)), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=2e-7, atol=1e-9)
    assert {p.backend for p in model.placement} == {
        "reference" if backend == "reference" else "cpu"
    }
