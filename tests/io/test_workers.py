"""A list of pictures gives the same samples and messages with any number of cores."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tflrun
from tflrun.errors import InputError
from tflrun.io.file_lists import starting_decoders
from tflrun.io.workers import Workers


@pytest.fixture
def started(monkeypatch):
    """The processes that the test starts. Two cores are enough for them, and a task is 4 files."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1]
    )
    limits = {"MOST_THREADS": 1, "_THUMBNAILS_PER_WORKER": 1, "_MOST_TASK_FILES": 4}
    for name, value in limits.items():
        monkeypatch.setattr(f"tflrun.io.picture_lists.{name}", value)
    return processes


def test_workers_change_no_sample_and_no_message(taking, started, rng, monkeypatch, caplog):
    def picture(channels=3):
        return Image.fromarray(rng.integers(0, 256, (*rng.integers(9, 70, 2), channels), np.uint8))

    for number in range(30):
        picture().save(f"{number}.jpg")
    picture(4).save("13.png")
    picture().resize((9, 9)).save(
        "17.webp", save_all=True, append_images=[picture().resize((9, 9))]
    )
    Path("26.jpg").write_bytes(Path("26.jpg").read_bytes()[:-60])
    model = taking((1, 8, 12, 3))

    def stream(cores):
        monkeypatch.setattr("tflrun.io.picture_lists.usable_cores", lambda: cores)
        caplog.clear()
        samples, taken = tflrun.read_stream(model, ".", resize="letterbox", std=255), []
        with pytest.raises(InputError, match=r"26\.jpg: the picture cannot be decoded"):
            taken.extend((sample._origin, sample[0].tobytes()) for sample in samples)
        return taken, caplog.messages

    samples, messages = stream(1)
    assert (len(samples), len(messages), started) == (29, 1, [])
    with monkeypatch.context() as on_threads:
        on_threads.setattr("tflrun.io.picture_lists._THUMBNAIL_BYTES", 0)
        assert stream(1) == (samples, messages)
    assert stream(2) == (samples, messages)
    assert [process.poll() is not None for process in started] == [True, True]


@pytest.mark.parametrize(("content", "complaint"), [(b"", "empty"), (b"<html>", "not a picture")])
def test_a_listed_file_that_is_no_picture_is_named(content, complaint, taking):
    Image.new("RGB", (8, 8)).save("a.png")
    Path("b.jpg").write_bytes(content)
    samples = tflrun.read_stream(taking((1, 8, 8, 3)), ".", std=1)
    next(samples)
    with pytest.raises(InputError, match=rf"b\.jpg: it is {complaint}"):
        next(samples)


@pytest.mark.parametrize(("free_axes", "uses_them"), [((), True), ((1, 2), False)])
def test_workers_that_start_early_are_used_or_ended(
    free_axes, uses_them, taking, started, monkeypatch
):
    monkeypatch.setattr("tflrun.io.picture_lists.usable_cores", lambda: 2)
    for number in range(20):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"{number}.png")
    with starting_decoders([".", "missing", "[0.5]"]):
        assert len(started) == 2
        samples = tflrun.read_stream(taking((1, 8, 8, 3), free_axes=free_axes), ".", std=1)
        next(samples)
        assert [process.poll() is None for process in started] == [uses_them] * 2
        assert [sample[0].max() for sample in samples] == list(range(1, 20))
    assert [process.poll() is None for process in started] == [False] * 2


def test_threads_that_share_a_worker_each_get_their_own_answer():
    with closing(Workers(int, 1)) as workers, ThreadPoolExecutor(4) as pool:
        answers = pool.map(workers.apply, [[str(number)] for number in range(500)])
        assert list(answers) == [[number] for number in range(500)]


def test_a_worker_answers_only_what_succeeds(started):
    with closing(Workers(int, 1)) as workers:
        assert workers.apply(["1", "x"]) == [1, None]
        assert workers.apply(["3"]) == [3]
    assert len(started) == 1


def test_a_lost_worker_leaves_its_files_to_the_caller_with_a_warning(caplog):
    with closing(Workers(os._exit, 1)) as workers:
        assert workers.apply([1, 1]) == [None, None]
        assert workers.apply([1]) == [None]
    assert caplog.text.count("a worker failed") == 1
