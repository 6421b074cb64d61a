import struct
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from test_models.metadata import sound
from tflrun import InputError
from tflrun.io.fit.target import FitOptions
from tflrun.io.inputs import targets_of
from tflrun.io.samples import open_samples

WAVE = np.array([0, 0.5, -0.5, -1, 0.25, 0.75])


def wav(samples=WAVE, coding="int", bits=16, rate=16000, extensible=False, size=None):
    frames = np.reshape(samples, (len(samples), -1))
    if coding == "float":
        data = frames.astype(f"<f{bits // 8}").tobytes()
    else:
        integers = (frames.ravel() * 2 ** (bits - 1) + (128 if bits == 8 else 0)).astype(int)
        data = b"".join(n.to_bytes(bits // 8, "little", signed=bits > 8) for n in integers.tolist())
    code, channels = {"int": 1, "float": 3, "a-law": 6}[coding], frames.shape[1]
    frame = channels * bits // 8
    form = struct.pack("<HHIIHH", 0xFFFE if extensible else code, channels, rate, 0, frame, bits)
    form += struct.pack("<HHIH14x", 22, bits, 0, code) if extensible else b""
    chunks = [b"fmt ", struct.pack("<I", len(form)), form, b"LIST\3\0\0\0odd\0"]
    chunks += [b"data", struct.pack("<I", size or len(data)), data]
    Path("x.WAV").write_bytes(b"".join([b"RIFF\0\0\0\0WAVE", *chunks]))
    return "x.WAV"


@pytest.fixture
def listening(taking):
    return lambda *shape, **fields: taking(shape, about=sound("x", 16000), **fields)


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("coding", "bits"),
    [("int", 8), ("int", 16), ("int", 24), ("int", 32), ("float", 32), ("float", 64)],
)
def test_every_depth_gives_the_same_waveform(coding, bits, extensible, listening, read):
    name = wav(coding=coding, bits=bits, extensible=extensible)
    assert_array_equal(read(listening(6), name), WAVE)


def test_a_sound_written_to_a_pipe_has_no_length(listening, read):
    assert_array_equal(read(listening(6), wav(size=0xFFFFFFFF)), WAVE)


def test_it_is_trimmed_padded_or_taken_whole(listening, read, caplog):
    assert_array_equal(read(listening(1, 4), wav()), [WAVE[:4]])
    assert_array_equal(read(listening(1, 7, 1), wav()).ravel(), [*WAVE, 0])
    assert read(listening(1, 1, free_axes=(0, 1)), wav()).shape == (1, 6)
    assert "took the first" in caplog.text
    assert "silence" in caplog.text


def test_channels_are_mixed_or_kept(listening, read):
    stereo = np.stack([WAVE, 0 * WAVE], axis=1)
    assert_allclose(read(listening(6), wav(stereo)), WAVE / 2)
    assert_allclose(read(listening(1, 6, 2), wav(stereo))[0], stereo)


def test_integer_inputs(listening, read):
    assert_array_equal(read(listening(6, dtype="int16"), wav()), WAVE * 2**15)
    assert_array_equal(read(listening(6, dtype="int8", scale=0.25), wav()), WAVE * 4)


def test_a_stream_is_cut_into_windows(listening):
    with ExitStack() as stack:
        samples = open_samples(targets_of(listening(4), FitOptions()), [wav()], 1, stack)
        (block,) = samples.blocks
    assert samples.total == 2
    assert_array_equal(block.columns[0].ravel(), [*WAVE, 0, 0])


def test_a_model_that_may_take_features_gets_no_waveform_unless_told(taking, read):
    with pytest.raises(InputError, match="--rate"):
        read(taking((1, 4)), wav())
    assert_array_equal(read(taking((1, 4)), wav(), rate=16000), [WAVE[:4]])
    assert_array_equal(read(taking((1, 6)), wav()), [WAVE])
    with pytest.raises(InputError, match="not a waveform"):
        read(taking((1, 49, 10, 1)), wav(), rate=16000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 44100}, "at 16000 Hz, but this is 44100 Hz. Resample"),
        ({"coding": "a-law", "bits": 8}, "neither PCM nor float"),
        ({"size": 100}, "not a whole WAV"),
    ],
)
def test_refusals(options, message, listening, read):
    with pytest.raises(InputError, match=message):
        read(listening(6), wav(**options))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_floats_that_are_no_sound(value, listening, read):
    with pytest.raises(InputError, match="NaN, or values far beyond"):
        read(listening(3, dtype="int16"), wav([0, 0, value], "float", 64))
