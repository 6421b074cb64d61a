from pathlib import Path

import pytest

from tests.bundling import MODEL, litertlm, task


@pytest.fixture(autouse=True)
def bundles(workspace):
    digits = Path("digits.tflite").read_bytes()
    Path("two.task").write_bytes(task({"a.tflite": digits, "b.tflite": digits, "notes": b"abc"}))
    Path("one.litertlm").write_bytes(litertlm((MODEL, digits, "vision_encoder")))


def test_a_member_runs_as_its_own_file_would(shell):
    plain = shell("digits.tflite --input seven.png --json").json["outputs"]
    assert shell("two.task:b --input seven.png --json").json["outputs"] == plain
    assert shell("run --input seven.png one.litertlm --json").json["outputs"] == plain
    assert shell("record two.task:a --input seven.png --to case").status == 0
    assert Path("case/model.tflite").read_bytes() == Path("digits.tflite").read_bytes()


def test_inspect_lists_the_members(shell):
    ending = shell("inspect two.task")
    assert ending.status == 0
    assert ending.rows[0] == "two.task: a MediaPipe task bundle"
    assert ending.rows[-2:] == [
        "notes data 3 B",
        "Name a model to inspect or run it: two.task:a.tflite",
    ]
    members = shell("inspect two.task --json").json["bundle"]["members"]
    assert [member["name"] for member in members] == ["a.tflite", "b.tflite", "notes"]
    assert shell("inspect two.task --max-activation-bytes 1").status == 2


def test_inspect_goes_on_to_the_model_that_is_meant(shell):
    plain, inside = (
        shell(f"inspect {name} --json").json for name in ("digits.tflite", "two.task:b")
    )
    assert inside.pop("bundle")["model"] == "b.tflite"
    assert inside == plain | {"model": "two.task:b"}
    assert "Inputs" in shell("inspect one.litertlm").rows
