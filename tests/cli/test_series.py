"""Streams of files that hold several samples: sounds, animations and pages."""

import wave
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests.models import Net

FRAMES = [np.full((6, 8, 3), 40 * n + 10, "uint8") for n in range(5)]


def identity(shape, dtype="float32", **fields):
    net = Net()
    return net.model(net.input(shape, dtype, **fields))


def save_frames(name, frames, **options):
    first, *others = map(Image.fromarray, frames)
    first.save(name, save_all=True, append_images=others, **options)


def save_sound(name, samples):
    with wave.open(name, "wb") as file:
        file.setparams((1, 2, 8, 0, "NONE", ""))
        file.writeframes(np.array(samples, "<i2").tobytes())


def values(records, output=0):
    return [record["outputs"][output]["values"] for record in records]


@pytest.fixture(autouse=True)
def folder(workspace):
    Path("in").mkdir()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_folder_of_sounds_gives_every_window(batch, shell):
    save_sound("in/a.wav", range(1, 11))
    save_sound("in/b.wav", [7, 7])
    save_sound("in/c.wav", range(8))
    line = f"m.tflite -i in --stream --rate 8 --batch {batch}"
    records = shell(f"{line} --json", identity((1, 4), "int16", free_axes=(0,))).json
    windows = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0], [7, 7, 0, 0], [0, 1, 2, 3], [4, 5, 6, 7]]
    assert values(records) == [[window] for window in windows]
    assert [record["sample"] for record in records] == list(range(6))
    assert [record["file"][3] for record in records] == list("aaabcc")
    assert [record["time"] for record in records] == [0, 0.5, 1, 0, 0, 0.5]
    assert shell(line).rows[1].startswith("in/a.wav at 0.500 s")
    alone = shell("m.tflite -i in/a.wav --stream --rate 8 --json").json
    assert [record["time"] for record in alone] == [0, 0.5, 1]


def test_a_single_file_serves_every_window_and_series_must_agree(shell):
    net = Net()
    model = net.model(*(net.input((1, 4), "int16", name=name) for name in "ab"))
    save_sound("in/a.wav", range(8))
    np.save("b.npy", np.full((1, 4), 9, "int16"))
    records = shell("m.tflite -i a=in b=b.npy --stream --rate 8 --json", model).json
    assert values(records, 1) == [[[9] * 4]] * 2
    save_sound("long.wav", range(12))
    ending = shell("m.tflite -i a=in b=long.wav --stream --rate 8")
    assert (ending.status, "a.wav has 2, long.wav has 3" in ending.err) == (2, True)


@pytest.mark.parametrize("given", ["in", "'in/x.*'", "in/x.SUFFIX"])
@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tiff"])
def test_every_frame_is_a_sample(suffix, given, shell):
    save_frames(f"in/x.{suffix}", FRAMES, lossless=True)
    line = f"m.tflite -i {given.replace('SUFFIX', suffix)} --stream --batch 2 --json"
    records = shell(line, identity((1, 6, 8, 3), "uint8", free_axes=(0,))).json
    assert_array_equal(values(records), np.array(FRAMES)[:, None])
    assert [record["frame"] for record in records] == list(range(5))


def test_previews_are_not_frames(shell):
    save_frames("in/a.jpg", FRAMES[:2], format="MPO")
    save_frames("in/b.png", FRAMES[2:], default_image=True)
    records = shell("m.tflite -i in --stream --json", identity((1, 6, 8, 3), "uint8")).json
    assert_array_equal(values(records), np.array([FRAMES[0], *FRAMES[3:]])[:, None])


def test_pages_may_differ_in_size(shell):
    save_frames("x.tif", [FRAMES[0], FRAMES[1][:4]])
    model = identity((1, 1, 1, 3), "uint8", free_axes=(1, 2))
    records = shell("m.tflite -i x.tif --stream --json", model).json
    assert [np.shape(value) for value in values(records)] == [(1, 6, 8, 3), (1, 4, 8, 3)]
