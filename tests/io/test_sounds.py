import struct
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal

import tflrun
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
    code, channels = {"int": 1, "float": 3}[coding], frames.shape[1]
    frame = channels * bits // 8
    form = struct.pack("<HHIIHH", 0xFFFE if extensible else code, channels, rate, 0, frame, bits)
    form += struct.pack("<HHIH14x", 22, bits, 0, code) if extensible else b""
    chunks = [b"fmt ", struct.pack("<I", len(form)), form, b"LIST\3\0\0\0odd\0"]
    chunks += [b"data", struct.pack("<I", len(data) if size is None else size), data]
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


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_sound_written_to_a_pipe_has_no_length(size, listening, read):
    assert_array_equal(read(listening(6), wav(size=size)), WAVE)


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


def test_a_truncated_file_is_refused(listening, read):
    with pytest.raises(InputError, match="not a whole WAV"):
        read(listening(6), wav(size=100))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_floats_that_are_no_sound(value, listening, read):
    with pytest.raises(InputError, match="NaN, or values far beyond"):
        read(listening(3, dtype="int16"), wav([0, 0, value], "float", 64))


def tone(seconds, rate):
    return np.float32(0.5 * np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 440 / rate))


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg"])
def test_a_long_compressed_sound_is_as_if_read_at_once(suffix, listening, caplog):
    soundfile.write(name := f"x.{suffix}", np.stack([tone(3.3, 44100)] * 2, axis=1), 44100)
    whole = soxr.resample(soundfile.read(name, dtype="float32")[0].mean(axis=1), 44100, 16000)
    samples = list(tflrun.read_stream(listening(16000), name))
    assert [sample.time for sample in samples] == [0, 1, 2, 3]
    joined = np.concatenate([array for (array,) in samples])
    assert_allclose(joined, np.pad(whole, (0, 64000 - 52800)), atol=1e-5)
    assert "from 44100 Hz to 16000 Hz" in caplog.text


@pytest.mark.parametrize("frames", [1, 4, 5, 10, 11, 12])
@pytest.mark.parametrize("hop", [1, 3, 4, 7])
def test_windows_are_one_hop_apart(hop, frames, listening, monkeypatch):
    monkeypatch.setattr("tflrun.io.decode.sounds._BLOCK_VALUES", 3)
    wave, starts = np.arange(1, frames + 1) / 16, [0]
    while starts[-1] + 4 < frames and starts[-1] + hop < frames:
        starts.append(starts[-1] + hop)
    with ExitStack() as stack:
        targets = targets_of(listening(4), FitOptions(hop=hop / 16000))
        samples = open_samples(targets, [wav(wave)], 1, stack)
        (block,) = samples.blocks
    assert samples.total == len(starts)
    assert [origin.time for origin in block.origins] == [start / 16000 for start in starts]
    assert_array_equal(block.columns[0], [np.pad(wave, (0, 4))[at : at + 4] for at in starts])


@pytest.mark.parametrize("kept", [0.001, 0.5])
def test_a_damaged_flac_is_named(kept, listening):
    soundfile.write("x.flac", tone(2, 16000), 16000)
    content = Path("x.flac").read_bytes()
    Path("x.flac").write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InputError, match=r"x\.flac: (the sound cannot be decoded|it is cut short)"):
        list(tflrun.read_stream(listening(16000), "x.flac"))


def test_samples_may_use_fewer_bits_than_they_take(listening, read):
    content = bytearray(Path(wav(bits=32)).read_bytes())
    content[34] = 24
    Path("x.WAV").write_bytes(content)
    assert_array_equal(read(listening(6), "x.WAV"), WAVE)


def test_an_mp3_whose_decoding_ends_early_gets_a_warning(listening, rng, caplog):
    wave = np.concatenate([rng.uniform(-0.5, 0.5, 8000), np.zeros(800_000)])
    soundfile.write("x.mp3", wave, 16000)
    assert len(list(tflrun.read_stream(listening(16000), "x.mp3"))) == 51
    assert "more data" not in caplog.text
    content = Path("x.mp3").read_bytes()
    Path("x.mp3").write_bytes(content[content.index(content[:2], 100) :])  # without the header
    windows = len(list(tflrun.read_stream(listening(16000), "x.mp3")))
    assert (windows < 51) == ("more data" in caplog.text)
