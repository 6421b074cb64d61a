import numpy as np
import pytest

import tflrun
from tests.models import constant, litert
from tests.one_operator import One, ints

MFCC = {
    "upper_frequency_limit": 4000,
    "lower_frequency_limit": 20,
    "filterbank_channel_count": 40,
    "dct_coefficient_count": 13,
}


def assert_matches_litert(one):
    (expected,) = litert(one.model, *one.inputs)
    for backend in ("reference", "lowered", "cpu"):
        (actual,) = one.run(backend)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, err_msg=backend)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("samples", "channels", "size", "stride"),
    [(16000, 1, 480, 160), (1000, 2, 256, 100), (257, 3, 257, 1), (99, 1, 5, 11), (9, 1, 2, 1)],
)
def test_spectrogram(rng, samples, channels, size, stride, squared):
    sound = rng.uniform(-1, 1, (samples, channels)).astype("float32")
    options = {"window_size": size, "stride": stride, "magnitude_squared": squared}
    assert_matches_litert(One("AudioSpectrogram", sound, **options))


@pytest.mark.opencl
def test_speech_features_run_on_a_gpu(rng):
    sound, power = rng.random((900, 2), "float32"), rng.random((2, 3, 129), "float32")
    spectrogram = One("AudioSpectrogram", sound, window_size=200, stride=80)
    for one in (spectrogram, One("Mfcc", power, constant(8000), **MFCC)):
        (expected,) = litert(one.model, *one.inputs)
        np.testing.assert_allclose(one.run("acl_cl")[0], expected, rtol=1e-6, atol=1e-9)


def test_a_sound_shorter_than_the_window_has_no_frames():
    one = One("AudioSpectrogram", np.ones((10, 2), "float32"), window_size=30, stride=4)
    one.gives(np.empty((2, 0, 17)))


@pytest.mark.parametrize(
    ("shape", "size", "stride", "message"),
    [((9, 1), 1, 1, "window_size >= 2"), ((9, 1), 4, 0, "stride >= 1"), ((9,), 4, 1, "channels")],
)
def test_a_malformed_spectrogram_is_refused(shape, size, stride, message):
    one = One("AudioSpectrogram", np.ones(shape, "float32"), window_size=size, stride=stride)
    one.fails(tflrun.ModelError, message)


@pytest.mark.parametrize(
    ("shape", "rate", "changes"),
    [
        ((1, 49, 257), 16000, {}),
        ((2, 3, 513), 44100, {"upper_frequency_limit": 22050, "lower_frequency_limit": 0}),
        ((1, 3, 129), 8000, {"dct_coefficient_count": 40}),
        ((1, 3, 129), 8000, {"filterbank_channel_count": 1, "dct_coefficient_count": 1}),
        ((1, 3, 17), 16000, {}),  # most bands hold no bin
        ((1, 3, 257), 16000, {"upper_frequency_limit": 7600.75, "lower_frequency_limit": 125.5}),
    ],
)
def test_mfcc(rng, shape, rate, changes):
    power = (10 ** rng.uniform(-6, 3, shape)).astype("float32")
    power[0, 0] = 0  # silence
    assert_matches_litert(One("Mfcc", power, ints(rate), **MFCC | changes))
    assert_matches_litert(One("Mfcc", power, constant(rate), **MFCC | changes))


@pytest.mark.parametrize(
    ("rate", "changes", "error", "message"),
    [
        (0, {}, tflrun.InputError, "one positive number"),
        (6000, {}, tflrun.InputError, "over half the sample rate"),
        (8000, {"dct_coefficient_count": 41}, tflrun.ModelError, "41 coefficients from 40"),
        (8000, {"lower_frequency_limit": 4000}, tflrun.ModelError, "not a range"),
    ],
)
def test_an_impossible_mfcc_is_refused(rate, changes, error, message):
    One("Mfcc", np.ones((1, 2, 129), "float32"), ints(rate), **MFCC | changes).fails(error, message)
