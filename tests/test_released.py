"""Programs and files made for the release keep working. See tests/released/README.md.

These tests use only the public API and the command line, so that internal modules are free to move.
"""

import json
import shutil
from pathlib import Path

import pytest

import tflrun
from tests.released import surface
from tests.released.surface import HERE, command_line

RELEASED = json.loads((HERE / "interface.json").read_text())
# The detector fell back on `cpu` in the release. Today it does so only on `acl_cl`.
FALLING_BACK = "test cases --list list.txt -b cpu -j 1 --only detector"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    surface.prepare(tmp_path)
    monkeypatch.chdir(tmp_path)


def positional(parameters):
    return [p for p in parameters if p.split()[1].startswith("positional")]


def test_python_names_keep_their_parameters():
    today = surface.python_names()
    assert RELEASED["python"].keys() - today.keys() == set()
    for name, old in RELEASED["python"].items():
        if old is not None:
            new = today[name]
            assert set(old) <= set(new), name
            assert positional(new)[: len(positional(old))] == positional(old), name
            added = [p.split() for p in new if p not in old]
            assert all(len(words) > 2 or words[1].startswith("var_") for words in added), name


def test_errors_keep_their_base_and_exit_status():
    kinds = [tflrun.InputError, tflrun.ModelError, tflrun.BackendError]
    assert [kind.exit_status for kind in kinds if issubclass(kind, tflrun.Error)] == [2, 3, 4]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command):
    assert set(RELEASED["flags"][command]) - set(surface.flags(command)) == set()


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(
            line, marks=[pytest.mark.opencl] * line.startswith(("tune", "devices", FALLING_BACK))
        )
        for line in RELEASED["json"]
    ],
)
def test_commands_keep_their_json_keys(line):
    today = line.replace("-b cpu", "-b acl_cl") if line == FALLING_BACK else line
    assert set(RELEASED["json"][line]) - set(surface.json_keys(today)) == set()


def test_cases_pass(backend):
    status, out, _ = command_line("test", "cases", "-b", backend, "-j", 1, "--exact", "--json")
    assert (status, json.loads(out)["passed"]) == (0, 3)


@pytest.mark.opencl
def test_a_list_gives_the_same_verdicts():
    status, out, _ = command_line(*"test cases --list list.txt -b acl_cl -j 1 --json".split())
    verdicts = {case["name"]: case["status"] for case in json.loads(out)["cases"]}
    assert (status, verdicts) == (0, {"conv": "passed", "detector": "xfailed", "rnn": "skipped"})


def test_a_baseline_is_read():
    line = "bench cases/conv/model.tflite -b cpu --threads 1 --runs 3 --baseline baseline.json"
    verdict = json.loads(command_line(*line.split(), "--json")[1])["baseline"]
    assert verdict["p50_ms"] == json.loads(Path("baseline.json").read_text())["latency_ms"]["p50"]
    assert verdict["differences"].keys() <= {"devices"}


@pytest.mark.opencl
def test_a_tuning_file_is_read_and_kept(tmp_path, monkeypatch):
    def tune():
        status, out, err = command_line("tune", "cases/rnn/model.tflite", "--rounds", 2, "--json")
        assert (status, "tuning file" in err) == (0, False)
        return Path(json.loads(out)["file"])

    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copy(HERE / "tuning.json", tune())
    expect = "-i cases/conv/inputs.npz --expect cases/conv/expected.npz"
    status, _, err = command_line(*f"conv.tflite -b acl_cl {expect}".split())
    assert (status, "tuning file" in err) == (0, False)
    released, kept = (json.loads(p.read_text())["tilings"] for p in (HERE / "tuning.json", tune()))
    assert released.items() <= kept.items()
