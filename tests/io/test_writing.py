import io
import os
import resource
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tflrun import InputError
from tflrun.io.write.files import replacing, write_arrays
from tflrun.io.write.streams import ArraysFile, RecordsFile


def test_an_npz_keeps_order_and_names_and_needs_no_pickle():
    strings = np.array([b"a", b"bc"], object)
    write_arrays(Path("y.NPZ"), {"z": np.ones(2), "file": strings, "a/b:0": np.int8(3)})
    with np.load("y.NPZ") as saved:
        found = [(name, array.tolist()) for name, array in saved.items()]
    assert found == [("z", [1, 1]), ("file", [b"a", b"bc"]), ("a/b:0", 3)]


def test_names_from_a_model_cannot_become_paths():
    names = ["../../x", "/etc/x", "_etc/x", "a\\..\\b", "C:/x", "nul\0l"]
    write_arrays(Path("y.npz"), dict.fromkeys(names, np.ones(1)))
    with np.load("y.npz") as saved:
        assert saved.files == ["_/_/x", "_etc/x", "_etc/x_2", "a_.._b", "_/x", "nul_l"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("y.npy").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(Path("y.npy")) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert os.listdir() == ["y.npy"]
    assert Path("y.npy").read_text() == "old"


def test_a_pipe_or_an_open_file_is_written_to_and_not_replaced():
    os.mkfifo("pipe.npy")
    with open(os.open("pipe.npy", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_arrays(Path("pipe.npy"), {"y": np.int8([7])})
        assert np.load(io.BytesIO(pipe.read())).tolist() == [7]
    assert Path("pipe.npy").is_fifo()
    with open("log", "wb") as log, replacing(Path(f"/dev/fd/{log.fileno()}")) as file:
        file.write(b"text")
    assert Path("log").read_text() == "text"


@pytest.mark.parametrize("size", [1000, 100_000])
def test_a_full_disk_keeps_the_results_before_it(size):
    samples = np.arange(12 * size).astype("u1").reshape(12, 1, size)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (11 * size, limits[1]))
    try:
        with closing(ArraysFile(Path("y.npy"), ["y"])) as stacks:
            stacks.extend(samples[:10])
            with pytest.raises(InputError, match=r"cannot write y\.npy"):
                stacks.extend(samples[10:])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert np.array_equal(np.load("y.npy"), samples[:10, 0])
    assert os.path.getsize("y.npy") == 128 + 10 * size


@pytest.mark.parametrize(
    ("name", "message"),
    [("y.npy", "one array, not 2"), ("y.txt", r"end in \.npz"), ("no/y.npz", "no folder no")],
)
def test_a_destination_that_cannot_work(name, message):
    with pytest.raises(InputError, match=message):
        write_arrays(Path(name), {"a": np.ones(1), "b": np.ones(1)})


def test_stacks_keep_the_samples_before_a_change_of_shape():
    samples = [[np.int8(n), np.ones(1 + n // 3)] for n in range(5)]
    with closing(ArraysFile(Path("y.npz"), ["n", "ones"])) as stacks:
        stacks.extend(samples[:2])
        assert not os.listdir()
        with pytest.raises(InputError, match="change shape at sample 3"):
            stacks.extend(samples[2:])
    with np.load("y.npz") as saved:
        assert saved["n"].tolist() == [0, 1, 2]
        assert saved["ones"].shape == (3, 1)


def test_a_stream_with_no_results_leaves_the_old_file():
    Path("y.npy").write_text("old")
    ArraysFile(Path("y.npy"), ["y"]).close()
    RecordsFile(Path("y.npy")).close()
    assert Path("y.npy").read_text() == "old"
