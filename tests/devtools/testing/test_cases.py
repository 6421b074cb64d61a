import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tflrun.devtools.testing.cases import read_case
from tflrun.devtools.testing.suite import Checker

CASES = Path(__file__).parents[3] / "test_models" / "cases"


def copied(pattern, to, **changes):
    shutil.copytree(min(CASES.glob(pattern)), to, dirs_exist_ok=True)
    settings = json.loads((to / "case.json").read_text()) | changes
    (to / "case.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    return to


def check(folder, **options):
    return Checker(folder, {"backend": "reference"}, **options)(".")


def test_a_case_needs_no_version_and_no_tolerances(tmp_path):
    copied("rsqrt/*_f32", tmp_path, format_version=None, rtol=None, atol=None)
    assert read_case(tmp_path).tolerances[0].rtol == 1e-4
    assert check(tmp_path).status == "passed"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"format_version": 3}, "needs a newer tflrun"),
        ({"atol": [1, 1]}, "2 entries for 1 outputs"),
        ({"atol": "1"}, "must be numbers"),
        ({"steps": 0}, "whole number"),
        ({"steps": 99}, "leading axis of 99"),
    ],
)
def test_bad_settings_fail_the_case_with_the_cause(tmp_path, changes, complaint):
    assert complaint in check(copied("rsqrt/*_f32", tmp_path, **changes)).message


@pytest.mark.parametrize("name", ["case.json", "inputs.npz", "expected.npz"])
def test_a_truncated_file_is_named(tmp_path, name):
    path = copied("rsqrt/*_f32", tmp_path) / name
    path.write_bytes(path.read_bytes()[:30])
    assert check(tmp_path).message.startswith(f"cannot read {path}")


def test_exact_allows_a_quantized_result_no_step(tmp_path):
    (expected,) = read_case(copied("conv_2d/*_i8pc", tmp_path)).expected[0]
    expected.flat[0] ^= 1
    np.savez(tmp_path / "expected.npz", **{"0": expected})
    assert check(tmp_path).status == "passed"
    assert check(tmp_path, exact=True).mismatches[0].differing == 1


def test_a_failure_names_its_step(tmp_path):
    expected = np.stack([step[0] for step in read_case(copied("rnn/*_f32", tmp_path)).expected])
    expected[-1] += 1
    np.savez(tmp_path / "expected.npz", **{"0": expected})
    assert check(tmp_path).mismatches[0].step == len(expected) - 1
