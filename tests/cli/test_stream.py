import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import programs
from tests.models import Net
from tflrun.io.decode.reading import FileOrPipe
from tflrun.runtime.executor import Executor

X = np.arange(30, dtype="float32").reshape(10, 1, 3)


def negating(shape=(1, 3), **fields):
    net = Net()
    return net.model(net.op("NEG", net.input(shape, **fields)))


def summing():
    """Gives the sum of all that it has been given."""
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=programs.initializer(total=np.zeros((1, 3))))
    total = net.op("ADD", programs.read(net, "total", (1, 3)), net.input((1, 3)))
    programs.assign(net, "total", total)
    return net.model(total)


def as_files(folder, samples):
    Path(folder).mkdir()
    for number, sample in enumerate(samples):
        np.save(f"{folder}/frame{number + 5}.npy", sample)  # frame10 must follow frame9


@pytest.fixture
def runs(monkeypatch):
    """The shape of the first input of each run."""
    shapes, run = [], Executor.run

    def recorded(executor, x, *named):
        shapes.append(x[0].shape)
        return run(executor, x, *named)

    monkeypatch.setattr(Executor, "run", recorded)
    return shapes


@pytest.fixture(autouse=True)
def arrays(workspace, monkeypatch):
    monkeypatch.setattr("tflrun.io.blocks._BLOCK_SAMPLES", 4)
    np.save("x.npy", X)


@pytest.mark.parametrize(
    "given",
    ["x.npy", "rows.npy", "fortran.npy", "x.npz", "x.bin", "frames", "'frames/*.npy'", "EXPANDED"],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_every_source_gives_results_in_order(given, batch, shell):
    np.save("rows.npy", X[:, 0].astype(">f8"))
    np.save("fortran.npy", np.asfortranarray(X))
    np.savez_compressed("x.npz", X)
    X.tofile("x.bin")
    as_files("frames", X)
    Path("frames/.DS_Store").touch()
    Path("frames/notes.txt").touch()
    given = given.replace("EXPANDED", " ".join(f"frames/frame{n}.npy" for n in range(5, 15)))
    line = f"m.tflite --input {given} --stream --batch {batch} --output y.npy"
    assert "10 samples in" in shell(line, negating(free_axes=(0,))).err
    assert_array_equal(np.load("y.npy"), -X, strict=True)


@pytest.mark.parametrize("given", ["x.npy", "x.bin", "x.npz", "cut.npy"])
def test_large_samples_which_are_mapped_where_they_can_be(given, shell, rng, monkeypatch):
    monkeypatch.setattr("tflrun.io.decode.arrays._LEAST_MAPPED", 1)
    samples = rng.standard_normal((9, 1, 20_001), "float32")
    np.save("x.npy", samples)
    np.savez("x.npz", samples)
    samples.tofile("x.bin")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-90_000])
    ending = shell(f"m.tflite -i {given} --stream -o y.npy", negating(samples.shape[1:]))
    assert ("cut short, after 7" in ending.err) == (given == "cut.npy")
    assert_array_equal(np.load("y.npy"), -samples[: 7 if given == "cut.npy" else 9])


def test_state_is_kept_unless_reset(shell, backend):
    shell(f"m.tflite -i x.npy --stream -o y.npy -b {backend}", summing())
    assert_array_equal(np.load("y.npy"), X.cumsum(axis=0))
    shell(f"m.tflite -i x.npy --stream -o y.npy -b {backend} --reset-each")
    assert_array_equal(np.load("y.npy"), X)


def test_several_inputs_go_in_step(shell):
    net = Net()
    a, b = net.input((1, 3), name="a"), net.input((1, 3), name="b")
    model = net.model(net.op("SUB", a, b), b)
    np.savez("ab.npz", b=X, a=3 * X)
    as_files("as", 3 * X)
    as_files("bs", X)
    for given in ("ab.npz", "b=bs a=as"):
        shell(f"m.tflite -i {given} --stream -o y.npz", model)
        assert_array_equal(list(np.load("y.npz").values()), [2 * X, X])
    np.save("short.npy", X[:9])
    assert "x.npy has 10, short.npy has 9" in shell("m.tflite -i x.npy short.npy --stream").err


def test_every_form_of_result(shell):
    os.mkdir("digits")
    for name in ("a.png", "b.PNG"):
        os.link("seven.png", f"digits/{name}")
    line = "digits.tflite -i digits --stream"
    assert shell(line).rows == ["digits/a.png seven 1.000", "digits/b.PNG seven 1.000"]
    records = shell(f"{line} --json").json
    assert [(r["sample"], r["file"]) for r in records] == [(0, "digits/a.png"), (1, "digits/b.PNG")]
    assert list(map(json.loads, shell(f"{line} -o -").out.splitlines())) == records
    assert shell(f"{line} -o y.jsonl --json").json["samples"] == 2
    assert list(map(json.loads, Path("y.jsonl").read_text().splitlines())) == records


@pytest.mark.parametrize("batch", [1, 3])
def test_samples_may_change_shape_on_every_backend(batch, backend, shell):
    samples = [np.full((1, width), n, "float32") for n, width in enumerate([3] * 7 + [2, 3, 3])]
    as_files("frames", samples)
    line = f"m.tflite -i frames --stream --batch {batch} -b {backend} --json"
    records = shell(line, negating(free_axes=(0, 1))).json
    assert [r["outputs"][0]["values"] for r in records] == [(-x).tolist() for x in samples]
    assert [r["file"] for r in records] == [f"frames/frame{n}.npy" for n in range(5, 15)]


def test_a_batch_has_one_shape_to_the_end(shell, runs):
    shell("m.tflite -i x.npy --stream --batch 4 -o y.npy", negating(free_axes=(0,)))
    assert runs == [(4, 3), (1, 3), (4, 3), (4, 3)]


def test_a_model_with_a_fixed_batch_is_filled(shell, runs):
    shell("m.tflite -i x.npy --stream --batch 4 -o y.npy", negating((4, 3)))
    assert runs == [(4, 3)] * 3
    assert_array_equal(np.load("y.npy"), -X)


def mixing():
    net = Net()
    return net.model(net.op("CUMSUM", net.input((1, 3), free_axes=(0,)), 0))


def reducing():
    net = Net()
    return net.model(net.op("SUM", net.input((1, 3), free_axes=(0,)), [0], keep_dims=True))


@pytest.mark.parametrize(
    ("model", "why", "expected"),
    [
        (negating, "is fixed at float32[1, 3]", -X),
        (summing, "one sample at a time", X.cumsum(axis=0)),
        (mixing, "in a batch differ", X),
        (reducing, "not the batch", X),
    ],
)
def test_a_batch_that_would_change_results_is_not_used(model, why, expected, shell):
    assert why in shell("m.tflite -i x.npy --stream --batch 4 -o y.npy", model()).err
    assert_array_equal(np.load("y.npy"), expected)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("given", ["frames", "x.npy"])
def test_a_bad_file_is_named_and_earlier_results_survive(given, batch, backend, shell):
    as_files("frames", X)
    Path("frames/frame11.npy").write_text("nonsense")
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-40])
    line = f"m.tflite -i {given} --stream --batch {batch} -b {backend} -o y.npy"
    ending = shell(line, negating(free_axes=(0,)))
    assert ending.status == 2
    assert {"frames": "frame11.npy: ", "x.npy": "x.npy: it is cut short"}[given] in ending.err
    assert "y.npy has the results of the first 6 samples" in ending.err
    assert_array_equal(np.load("y.npy"), -X[:6])


@pytest.mark.parametrize("batch", [1, 4])
def test_a_sample_that_fails_to_run_is_named(batch, backend, shell):
    net = Net()
    indices = net.input((1,), "int32", free_axes=(0,))
    model = net.model(net.op("GATHER", np.float32([5, 6]), indices, out=(1,)))
    np.save("x.npy", np.int32([0, 1] * 6 + [0, 9] + [0] * 8))
    ending = shell(f"m.tflite -i x.npy --stream --batch {batch} -b {backend} -o y.npy", model)
    assert "error: sample 13: GATHER" in ending.err
    assert np.load("y.npy").ravel().tolist() == [5, 6] * 6 + [5]


@pytest.mark.parametrize("output", ["-o y.npy", "-o y.jsonl", "--json"])
def test_finished_results_survive_an_interrupt(output, shell, monkeypatch):
    run = Executor.run

    def interrupted(model, x, *named):
        if x[0][0, 0] == X[6, 0, 0]:
            raise KeyboardInterrupt
        return run(model, x, *named)

    monkeypatch.setattr(Executor, "run", interrupted)
    ending = shell(f"m.tflite -i x.npy --stream {output}", negating())
    assert ending.status == 130
    kept = {
        "-o y.npy": lambda: np.load("y.npy"),
        "-o y.jsonl": lambda: Path("y.jsonl").read_text().splitlines(),
        "--json": lambda: json.loads(ending.out),
    }
    assert len(kept[output]()) == 6
    assert not list(Path().glob(".*"))


def test_memory_does_not_grow_with_the_stream(shell):
    def peak(count):
        np.save("x.npy", np.ones((count, 1, 1 << 14), "float32"))
        tracemalloc.start()
        assert shell("m.tflite -i x.npy --stream -o y.npz", negating((1, 1 << 14))).status == 0
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # the first run also imports and compiles
    assert peak(800) < peak(40) + (2 << 20)  # holding the stream would take 50 MB more


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-i 'none/*.png'", "no input files"),
        ("-i none.npy", "holds no samples"),
        ("-i endless.npy", "samples are empty"),
        ("-i one.npy", "leave out --stream"),
        ("-i x.npy --batch 1000000000", "TFLRUN_MAX_INPUT_BYTES"),
        ("--random", "not for --stream"),
        ("-i x.npy -o y.txt", ".jsonl"),
        ("-i x.npy -o - --json", "choose --json"),
    ],
)
def test_refusals(options, message, shell):
    np.save("none.npy", X[:0])
    np.save("endless.npy", np.empty((2**50, 0), "float32"))
    np.save("one.npy", X[0, 0])
    ending = shell(f"m.tflite --stream {options}", negating(free_axes=(0,)))
    assert ending.status == 2
    assert message in ending.err


def test_a_model_with_state_cannot_go_to_a_cluster(shell):
    ending = shell("m.tflite -i x.npy --stream --cluster 127.0.0.1:0", summing())
    assert (ending.status, "--reset-each" in ending.err) == (2, True)


def test_the_input_is_closed_before_the_output_replaces_it(shell, monkeypatch):
    """Windows cannot replace a file that is open."""
    opened, replace = [], os.replace

    def tracking(path):
        opened.append(FileOrPipe(path))
        return opened[-1]

    def replacing(draft, path):
        assert Path(path).name != "x.npy" or [file.closed for file in opened] == [True]
        replace(draft, path)

    monkeypatch.setattr("tflrun.io.decode.files.FileOrPipe", tracking)
    monkeypatch.setattr(os, "replace", replacing)
    np.save("x.npy", X)
    assert shell("m.tflite --stream -i x.npy -o x.npy", negating()).status == 0
    assert_array_equal(np.load("x.npy").ravel(), -X.ravel())
