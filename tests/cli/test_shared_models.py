"""Cases that share one model file, and what `test --update` does to them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.models import Net
from tflrun.devtools.testing.cases import read_case
from tflrun.devtools.testing.suite import Checker
from tflrun.devtools.testing.update import Updater


def scaling(factor):
    net = Net()
    return net.model(net.op("MUL", net.input((4,)), factor))


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def root(shell):
    for name in ("a", "deep/b"):
        assert shell(f"record m.tflite --to cases/{name} --share-model", scaling(2.0)).status == 0
    return Path("cases")


def test_they_move_with_their_model(root):
    assert files("cases/a").keys() == {"case.json", "inputs.npz", "expected.npz"}
    assert json.loads(files("cases/deep/b")["case.json"])["model"] == "../../../m.tflite"
    Path("moved").mkdir()
    for name in ("cases", "m.tflite"):
        shutil.move(name, "moved")
    assert Checker(Path("moved/cases"))("deep/b").status == "passed"


def test_a_new_model_fails_them_until_an_update(root):
    settings = json.loads(files("cases/a")["case.json"]) | {"note": "Größe, 猫"}
    Path("cases/a/case.json").write_text(json.dumps(settings, ensure_ascii=False), "utf-8")
    Path("m.tflite").write_bytes(scaling(3.0))
    assert Checker(root)("a").status == "failed"
    assert Updater(root, {"backend": "reference"})("a").updated
    case = read_case(root / "a")
    np.testing.assert_array_equal(case.expected[0][0], 3 * case.inputs[0][0])
    assert json.loads(files("cases/a")["case.json"]) == settings
    assert "Größe, 猫".encode() in files("cases/a")["case.json"]


@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", None])
def test_an_update_keeps_a_file_that_it_cannot_read(root, content):
    np.savez("cases/a/expected.npz", mine=np.arange(4))
    if content:
        Path("cases/a/expected.npz").write_bytes(content)
    before, result = files("cases/a"), Updater(root)("a")
    assert (result.status, "remove it to record it again" in result.message) == ("failed", True)
    assert files("cases/a") == before


def test_a_users_own_key_named_model_is_still_ignored(shell):
    shell("record m.tflite --to c", scaling(2.0))
    Path("c/case.json").write_text('{"format_version": 1, "model": "MobileNet v2"}')
    assert Checker(Path("c"))(".").status == "passed"


def test_sharing_over_an_old_recording_deletes_no_model(shell):
    shell("record m.tflite --to c", scaling(2.0))
    assert shell("record m.tflite --to c --share-model --force", scaling(3.0)).status == 0
    assert (files("c")["model.tflite"], Checker(Path("c"))(".").status) == (scaling(2.0), "passed")


def test_a_missing_model_is_named(root):
    Path("m.tflite").unlink()
    assert "m.tflite: No such file" in Checker(root)("a").message
