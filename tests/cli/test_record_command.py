import json
from pathlib import Path

import numpy as np
import pytest

from tests.models import Net
from tflrun.cli import main
from tflrun.devtools.testing.cases import read_case
from tflrun.devtools.testing.suite import Checker

CASES = Path(__file__).parents[2] / "test_models" / "cases"


@pytest.fixture(autouse=True)
def subtraction(tmp_path, monkeypatch):
    """model.tflite gives a - b; its signature "negate" gives -x."""
    monkeypatch.chdir(tmp_path)
    net, second = Net(), Net()
    y = net.op("SUB", net.input((3,), name="a"), net.input((3,), name="b"))
    x = second.input((2,))
    negate = second.signature({"x": x}, {"y": second.op("NEG", x)})
    Path("model.tflite").write_bytes(net.model(y, signatures={"negate": negate}))
    np.save("a.npy", np.float32([1, 2, 3]))


def record(*arguments, model="model.tflite"):
    return main(["record", str(model), "--to", "case", *arguments])


def passes():
    return Checker(Path("case"), {"backend": "reference"})(".").status == "passed"


def test_files_feed_every_step_and_random_inputs_change():
    assert record("--input", "a=a.npy", "--random", "--steps", "2") == 0
    inputs, expected = np.load("case/inputs.npz"), np.load("case/expected.npz")
    assert inputs["0"].tolist() == [[1, 2, 3]] * 2
    assert not np.array_equal(*inputs["1"])
    assert np.array_equal(expected["0"], inputs["0"] - inputs["1"])
    settings = json.loads(Path("case/case.json").read_text())
    assert (settings["format_version"], settings["steps"]) == (1, 2)
    assert passes()


@pytest.mark.parametrize("pattern", ["rnn/*_f32", "assign_variable/*"])
def test_a_stateful_model_gets_several_steps(pattern):
    assert record(model=min(CASES.glob(pattern)) / "model.tflite") == 0
    assert len(read_case(Path("case")).inputs) == 3
    assert passes()


def test_a_stream_gives_a_step_for_each_sample():
    np.save("many.npy", np.arange(12, dtype="float32").reshape(4, 3))
    np.save("same.npy", np.float32([[1, 2, 3]] * 4))
    assert record("--input", "a=many.npy", "b=same.npy", "--stream") == 0
    assert np.load("case/expected.npz")["0"].tolist() == [[n] * 3 for n in (-1, 2, 5, 8)]


def test_the_case_remembers_its_signature():
    assert record("--signature", "negate") == 0
    assert passes()


def test_overwrites_only_when_told_and_only_its_own_files(capsys):
    assert record() == 0
    first = Path("case/inputs.npz").read_bytes()
    Path("case/notes.txt").write_text("mine")
    assert record("--seed", "1") == 2
    assert "--force" in capsys.readouterr().err
    assert Path("case/inputs.npz").read_bytes() == first

    assert record("--seed", "1", "--force", model="case/model.tflite") == 0
    assert Path("case/inputs.npz").read_bytes() != first
    assert Path("case/notes.txt").read_text() == "mine"
    assert passes()


def test_a_bad_input_leaves_nothing_behind():
    assert record("--input", "a.npy") == 2
    assert not Path("case").exists()
