"""Videos as streams, drawing on streams, and events."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from PIL import Image

from tests.clips import read_clip, write_clip
from tests.heads import exported, returning, yolov8
from tests.models import Net

FRAMES = [np.full((32, 48, 3), (40 * n, 100, 200), "uint8") for n in range(5)]
DETECTOR = exported(returning(yolov8([(0.5, 0.5, 0.5, 0.5, 0, 0.9)])), "detect")


def identity(shape, dtype="uint8", **fields):
    net = Net()
    return net.model(net.input(shape, dtype, **fields))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi"])
def test_each_frame_is_a_sample_with_its_time(suffix, shell):
    name = write_clip(f"x.{suffix}", FRAMES)
    records = shell(f"m.tflite -i {name} --stream --json", identity((1, 4, 4, 3))).json
    assert [(r["frame"], r["time"]) for r in records] == [(n, n / 10) for n in range(5)]
    colours = [record["outputs"][0]["values"][0][0][0] for record in records]
    assert_allclose(colours, [frame[0, 0] for frame in FRAMES], atol=6)
    assert shell("m.tflite -i 'x.*' --stream").rows[1].startswith(f"{name} frame 1 at 0.100 s")
    assert "took the first" in shell(f"m.tflite -i {name}").err


def test_a_phones_video_is_turned_upright(shell):
    frame = np.zeros((32, 48, 3), "uint8")
    frame[:16, :16] = 255
    write_clip("x.mp4", [frame], rotation=-90)
    shell("m.tflite -i x.mp4 -o y.npy", identity((1, 1, 1, 3), free_axes=(1, 2)))
    assert_allclose(np.load("y.npy")[0], np.rot90(frame, -1), atol=30)


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_a_drawn_video_keeps_uneven_times(suffix, shell):
    write_clip("x.mkv", FRAMES, [500, 540, 700, 710, 1500])
    assert shell(f"m.tflite -i x.mkv --stream --draw y.{suffix}", DETECTOR).status == 0
    frames, times = read_clip(f"y.{suffix}")
    assert_allclose(times, [0, 0.04, 0.2, 0.21, 1], atol=1e-3)
    assert frames.shape == (5, 256, 384, 3)
    assert (frames[:, 128, 96, 1] > 170).all()  # the box's left edge
    assert_allclose(frames[:, 128, 192], [frame[0, 0] for frame in FRAMES], atol=12)


def test_drawing_to_a_folder_loses_no_picture(shell):
    Path("in").mkdir()
    for name in ("a.png", "a.jpg", "b.png"):
        Image.new("RGB", (1001, 801) if name == "a.jpg" else (9, 9)).save(f"in/{name}")
    assert shell("m.tflite -i in --stream --draw out", DETECTOR).status == 0
    assert sorted(os.listdir("out")) == ["a (2).jpg", "a.jpg", "b.jpg"]
    assert Image.open("out/a.jpg").size == (1001, 801)  # though the model's copy was reduced
    assert shell("m.tflite -i in --stream --draw all.mp4").status == 0
    assert read_clip("all.mp4")[0].shape == (3, 800, 1000, 3)
    for line in ("in --draw in", "'in/*.jpg' --draw in/", "all.mp4 --draw all.mp4"):
        assert shell(f"m.tflite --stream -i {line}").status == 2
    assert shell("m.tflite -i all.mp4 --stream --draw frames/").status == 0
    assert sorted(os.listdir("frames"))[2] == "frame-000002.jpg"


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_damaged_video_is_a_bad_input(suffix, shell, rng):
    name = write_clip(f"x.{suffix}", rng.integers(256, size=(30, 32, 48, 3), dtype="uint8"))
    os.truncate(name, os.path.getsize(name) // 2)
    ending = shell(f"m.tflite -i {name} --stream", identity((1, 4, 4, 3)))
    assert (ending.status, f"error: {name}: " in ending.err) == (2, True)


def test_a_missing_extra_is_named(shell, monkeypatch):
    write_clip("x.mp4", FRAMES)
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "tflrun.io.decode.videos", raising=False)
    ending = shell("m.tflite -i x.mp4 --stream", DETECTOR)
    assert (ending.status, "tflrun[video]" in ending.err) == (2, True)


def test_events_of_a_sound(shell):
    """The model's four scores are the samples of a window, which lasts a second."""
    scores = [[0.75, 0, 0, 0], [0.875, 0.5, 0, 0], [0.75, 0, 0, 0], [0, 0.625, 0, 0]]
    for name in ("a.wav", "b.wav"):
        soundfile.write(name, np.ravel(scores), 4)
    Path("l.txt").write_text("dog\n=bell\nc\nd")
    line = "m.tflite --rate 4 --stream --events --labels l.txt -i"
    events = shell(f"{line} a.wav --json", identity((1, 4), "float32")).json
    spans = [(0, 3, 0, "dog", 0.875), (1, 2, 1, "=bell", 0.5), (3, 4, 1, "=bell", 0.625)]
    assert [tuple(event.values()) for event in events] == spans
    assert shell(f"{line} '*.wav'").rows[2:4] == [
        "a.wav 3.000 to 4.000 s =bell 0.625",
        "b.wav 0.000 to 3.000 s dog 0.875",
    ]
    shell(f"{line} a.wav -o e.csv")
    assert Path("e.csv").read_text("utf-8-sig").splitlines()[2] == "1.0,2.0,1,'=bell,0.5,"
    assert shell(f"{line} a.wav --threshold 0.9 --json").json == []
    shell(f"{line} a.wav --threshold 0.9 -o e.csv")
    assert Path("e.csv").read_text("utf-8-sig") == "start,end,class,label,score,file\n"
    # Class 0 is absent from the windows in between, but those that have it touch.
    overlapping = shell(f"{line} a.wav --hop 0.5 --json").json
    assert [(e["start"], e["end"]) for e in overlapping if e["index"] == 0] == [(0, 3)]


def test_events_of_a_video_and_of_what_has_no_time(shell):
    write_clip("x.mp4", FRAMES)
    (event,) = map(json.loads, shell("m.tflite -i x.mp4 --stream --events -o -", DETECTOR).rows)
    assert (event["label"], event["start"], event["end"]) == ("cat", 0, pytest.approx(0.5))
    assert shell("m.tflite -i seven.png --stream --events").status == 2
