import json
from pathlib import Path

import numpy as np
import pytest

from tests.models import Net
from tflrun.cli import main
from tflrun.devtools import benchmark

X = np.float32([1, -2, 3])


@pytest.fixture(autouse=True)
def two_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    x = net.input((3,))
    negated, size = net.op("NEG", x), net.op("ABS", x)
    negated.name, size.name = "negated", "size"
    Path("model.tflite").write_bytes(net.model(negated, size))
    np.save("x.npy", X)


def run(*arguments):
    return main(["model.tflite", "-b", "reference", "--input", "x.npy", *arguments])


@pytest.mark.parametrize(
    ("arrays", "status"),
    [
        ({"size": abs(X), "negated": -X}, 0),
        ({"size": abs(X)}, 0),
        ({"1": abs(X), "0": -X}, 0),
        ({"arr_0": -X, "arr_1": abs(X)}, 0),
        ({"arr_0": abs(X), "arr_1": -X}, 1),
        ({"size": abs(X)[None]}, 1),
        ({"size": abs(X), "other": -X}, 2),
        ({"other": -X}, 2),
        ({}, 2),
    ],
)
def test_expected_arrays_go_by_name_number_or_order(arrays, status):
    np.savez("y.npz", **arrays)
    assert run("--expect", "y.npz") == status


def test_tolerances_and_the_worst_element(capsys):
    np.savez("y.npz", size=np.float32([1, 2.02, 3]))
    assert run("--expect", "y.npz", "--json") == 1
    (found,) = json.loads(capsys.readouterr().out)["expect"]["mismatches"]
    assert (found["output"], found["differing"], found["worst"]["index"]) == ("size", 1, [1])
    assert run("--expect", "y.npz", "--atol", "0.03") == 0
    assert run("--expect", "y.npz", "--rtol", "0.011") == 0
    assert run("--atol", "0.03") == 2


def test_the_expected_file_is_read_before_the_output_replaces_it():
    np.savez("y.npz", size=X)
    assert run("--expect", "y.npz", "--output", "y.npz") == 1
    assert run("--expect", "y.npz") == 0


@pytest.fixture
def bench(monkeypatch, capsys):
    """With the runs taking the given milliseconds."""

    def bench(times, *arguments):
        monkeypatch.setattr(benchmark, "time_runs", lambda *_, runs=None: times[:runs])
        command = ["bench", "model.tflite", "-b", "reference", "--seconds", "0", *arguments]
        return main(command), *capsys.readouterr()

    return bench


@pytest.mark.parametrize(
    ("before", "now", "options", "status"),
    [
        ([10] * 9, [5] * 9, [], 0),
        ([10] * 9, [10.9] * 9, [], 0),
        ([10] * 9, [11.2] * 9, [], 1),
        ([10] * 9, [11.2] * 9, ["--margin", "15"], 0),
        ([10] * 6 + [13] * 3, [13] * 9, [], 0),
        ([10] * 9, [10] * 3 + [13] * 6, [], 0),
        ([10] * 9, [20] * 6 + [90] * 3, [], 1),
    ],
)
def test_a_slowdown_must_pass_the_margin_and_the_noise(bench, before, now, options, status):
    Path("saved.json").write_text(bench(before, "--json")[1])
    result, out, err = bench(now, "--baseline", "saved.json", *options)
    assert (result, err) == (status, "")
    assert out.splitlines()[-1].startswith("Slowdown" if status else "No slowdown")


def test_a_baseline_from_other_conditions_is_pointed_out(bench):
    Path("saved.json").write_text(bench([1] * 5, "--json", "--threads", "1")[1])
    assert "the baseline's threads: 1" in bench([1] * 5, "--baseline", "saved.json")[2]


@pytest.mark.parametrize("content", ["", "[]", '{"latency_ms": {"p50": 0, "p90": 0}}'])
def test_a_bad_baseline(bench, content):
    Path("saved.json").write_text(content)
    status, _, err = bench([1] * 5, "--baseline", "saved.json")
    assert status == 2
    assert "saved.json" in err


def test_a_baseline_records_winograd_and_an_older_one_need_not(shell):
    bench = "bench digits.tflite --runs 2 --margin 1e9 --json"
    saved = shell(bench).json
    Path("new.json").write_text(json.dumps(saved))
    assert saved.pop("winograd") is True
    Path("old.json").write_text(json.dumps(saved))
    for file, differences in [("new.json", {"winograd": True}), ("old.json", {})]:
        verdict = shell(f"{bench} --no-winograd --baseline {file}").json["baseline"]
        assert verdict["differences"] == differences
