import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from junitparser import Failure, JUnitXml, Skipped

from tflrun.cli import main

CASES = Path(__file__).parents[2] / "test_models" / "cases"


@pytest.fixture
def root(tmp_path):
    """good/a and good/b pass; bad/c has one wrong expected value."""
    root = tmp_path / "my cases"
    for name in ("good/a", "good/b", "bad/c"):
        shutil.copytree(min(CASES.glob("rsqrt/*_f32")), root / name)
    expected = np.load(root / "bad/c/expected.npz")["0"]
    expected.flat[0] = -7
    np.savez(root / "bad/c/expected.npz", **{"0": expected})
    return root


@pytest.fixture
def run(root, capsys):
    def run(*arguments, listed=None):
        if listed:
            (root / "list.txt").write_text(listed)
            arguments += ("--list", root / "list.txt")
        status = main(["test", str(root), "-b", "reference", "-j", "1", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_one_changed_value_is_one_junit_failure_and_its_command_repeats_it(run, tmp_path, capsys):
    status, out, _ = run("--junit", tmp_path / "new" / "report.xml")
    assert status == 1
    assert out.endswith("\n2 passed, 1 failed\n")
    (suite,) = JUnitXml.fromfile(str(tmp_path / "new" / "report.xml"))
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (3, 1, 0, 0)
    (case,) = (case for case in suite if not case.is_passed)
    (failure,) = case.result
    assert (case.name, type(failure)) == ("bad/c", Failure)
    assert "1 of" in failure.message
    assert "expected -7" in failure.message
    assert failure.message in out

    assert main(shlex.split(failure.text.partition("repeat: tflrun")[2])) == 1
    assert capsys.readouterr().out.endswith("\n0 passed, 1 failed\n")


def test_known_failures_and_skips_pass_the_run(run, tmp_path):
    listed = "good\ngood/b skip: <slow> \x07\nbad xfail: rounding\n"
    status, out, _ = run("--tap", "--junit", tmp_path / "report.xml", listed=listed)
    assert status == 0
    assert out.splitlines() == [
        "TAP version 13",
        "1..3",
        "not ok 1 - bad/c # TODO rounding",
        "ok 2 - good/a",
        "ok 3 - good/b # SKIP <slow> \\x07",
    ]
    (suite,) = JUnitXml.fromfile(str(tmp_path / "report.xml"))
    assert [[type(result) for result in case.result] for case in suite] == [
        [Skipped],
        [],
        [Skipped],
    ]


def test_a_stale_list_fails_the_run(run):
    status, out, _ = run("--json", listed="good/a xfail: once wrong\ngone\n")
    passing, unmatched = json.loads(out)["cases"]
    assert status == 1
    assert passing["status"] == unmatched["status"] == "failed"
    assert "list.txt:1 marks it as a known failure" in passing["message"]
    assert unmatched["name"].endswith("list.txt:2")


def test_only_a_listed_case_may_not_fall_back(run, root):
    shutil.copytree(min(CASES.glob("segment_sum/runtime_ids_*")), root / "host")
    assert run("-b", "cpu", "--only", "host")[0] == 0
    status, out, _ = run("-b", "cpu", listed="host")
    assert status == 1
    assert "SEGMENT_SUM (operator 0) fell back to reference" in out


def test_a_marked_fallback_is_allowed_and_its_values_are_checked(run, root):
    shutil.copytree(min(CASES.glob("segment_sum/runtime_ids_*")), root / "host")
    assert "add to the list: host  fallback: REASON" in run("-b", "cpu", listed="host")[1]
    status, _, err = run("-b", "cpu", listed="host xfail: no kernel")
    assert (status, "write `fallback:`" in err) == (0, True)
    status, out, _ = run("-b", "cpu", listed="host fallback: no kernel\ngood/a fallback: unused")
    assert (status, out.splitlines()[-1]) == (0, "2 passed, 0 failed")

    np.savez(root / "host/expected.npz", **{"0": np.load(root / "host/expected.npz")["0"] + 1})
    status, out, _ = run("-b", "cpu", listed="host fallback: no kernel")
    assert (status, "differ" in out) == (1, True)


def test_update_rewrites_only_what_differs(run, root):
    def files():
        return {p.relative_to(root).as_posix(): p.read_bytes() for p in root.glob("*/*/*")}

    before = files()
    assert run("--update", listed="good\nbad xfail: rounding")[0] == 0
    assert files() == before

    (root / "good/b/expected.npz").unlink()
    status, out, _ = run("--update")
    assert (status, out.splitlines()[-1]) == (0, "3 passed, 0 failed, 2 updated")
    changed = {name for name, content in files().items() if content != before[name]}
    assert changed <= {
        f"{c}/{f}" for c in ("bad/c", "good/b") for f in ("case.json", "expected.npz")
    }
    settings = json.loads(before["bad/c/case.json"]) | {"oracle": "tflrun:reference"}
    assert json.loads(files()["bad/c/case.json"]) == settings
    right = np.load(root / "good/a/expected.npz")["0"]
    np.testing.assert_allclose(np.load(root / "bad/c/expected.npz")["0"], right, rtol=1e-6)
    assert run()[0] == 0


@pytest.mark.parametrize("steps", [1, 3])
def test_update_keeps_the_axis_of_steps(run, root, steps):
    x = np.load(root / "bad/c/inputs.npz")["0"]
    np.savez(root / "bad/c/inputs.npz", **{"0": np.stack([x] * steps)})
    (root / "bad/c/case.json").write_text(json.dumps({"steps": steps, "atol": [1e-5, 1e-5]}))
    assert run("--update")[0] == run()[0] == 0
    assert np.load(root / "bad/c/expected.npz")["0"].shape == (steps, *x.shape)


def test_shards_share_out_the_cases(run):
    reports = [json.loads(run("--json", "--shard", f"{k}/2")[1]) for k in (1, 2)]
    names = [[case["name"] for case in report["cases"]] for report in reports]
    assert names == [["bad/c", "good/b"], ["good/a"]]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "none"], "matches 'none'"),
        (["--shard", "3/2"], "K from 1 to N"),
        (["--shard", "4/4"], "is empty"),
        (["--backend", "tpu"], "no backend 'tpu'"),
        (["--list", "absent.txt"], "cannot read the list"),
        (["--tap", "--json"], "--tap or --json"),
    ],
)
def test_wrong_usage_runs_nothing(run, arguments, complaint):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert complaint in err


def test_finding_no_case_is_an_error(tmp_path, capsys):
    assert main(["test", str(tmp_path)]) == 2
    assert "there is no case" in capsys.readouterr().err
