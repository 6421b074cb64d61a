from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tflrun import InputError
from tflrun.io.fit.target import FitOptions
from tflrun.io.inputs import targets_of
from tflrun.io.samples import open_samples

SHAPE = (1, 16, 16, 3)
NOISE = np.random.default_rng(0).random((8, *SHAPE))
PIXELS = {
    "noise": NOISE * 256,
    "dark": NOISE * 30,
    "mid-grey": 58 + NOISE * 8,
    "white": np.full_like(NOISE, 255),
    "flat": np.full_like(NOISE, 128),
    "black at first": np.concatenate([0 * NOISE[:4], 256 * NOISE[4:]]),
}
FLOATS = {
    "unit": NOISE,
    "pixels": np.rint(NOISE * 255),
    "scaled pixels": np.rint(NOISE * 255) / 255,
    "small": NOISE * 1e-8,
    "large": NOISE * 1e9,
    "zeros": 0 * NOISE,
    "constant": np.full_like(NOISE, 0.3),
    "probabilities": np.exp(-100 * NOISE),
    **{
        f"masked with {mark}": np.where(NOISE < 0.5, mark, NOISE)
        for mark in (np.nan, -np.inf, -1e30, np.finfo("float32").min)
    },
}


def streamed(model, array, **reading):
    array.tofile("x.bin")
    with ExitStack() as stack:
        samples = open_samples(targets_of(model, FitOptions(**reading)), ["x.bin"], 1, stack)
        return np.concatenate([block.columns[0] for block in samples.blocks])


@pytest.fixture(autouse=True)
def one_sample_a_block(monkeypatch):
    monkeypatch.setattr("tflrun.io.blocks._BLOCK_SAMPLES", 1)


def test_dtype_says_what_the_bytes_are(taking, read):
    model, frames = taking(SHAPE), PIXELS["noise"].astype("uint8")
    assert_allclose(streamed(model, frames, dtype="uint8", std=(255,)), frames / 255, rtol=1e-6)
    NOISE[0].tofile("x.bin")
    assert_array_equal(read(model, "x.bin", dtype="float64"), NOISE[0].astype("float32"))
    with pytest.raises(InputError, match="--dtype"):
        read(model, "x.bin")
    with pytest.raises(InputError, match="--dtype must be one of"):
        read(model, "x.bin", dtype="object")


@pytest.mark.parametrize("kind", PIXELS)
def test_pixels_are_not_taken_for_floats_in_silence(kind, taking, caplog):
    model, frames = taking(SHAPE), PIXELS[kind].astype("uint8")
    streamed(model, frames, dtype="float32")
    assert not caplog.text
    streamed(model, frames)
    assert "do not look like float32" in caplog.text
    with pytest.raises(InputError, match="add --dtype uint8"):
        streamed(model, frames, std=(255,))


@pytest.mark.parametrize("kind", FLOATS)
def test_real_floats_raise_no_doubt(kind, taking, caplog):
    floats = FLOATS[kind].astype("float32")
    assert_array_equal(streamed(taking(SHAPE), floats), floats)
    assert not caplog.text


def test_normalizing_raw_int8_names_the_type(taking, caplog):
    streamed(taking(SHAPE, "int8", scale=1 / 127), PIXELS["noise"].astype("uint8"), std=(255,))
    assert "as int8 values. If they are 8-bit pixels, add --dtype uint8" in caplog.text
