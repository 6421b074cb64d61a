"""Every command in docs/recipes.md runs, and does its job.

Each `## Heading` there has one test here. The test makes the files that the commands name in the
current folder, calls `recipe("Heading")`, and checks what they printed or wrote.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from test_models import demo
from tflrun.cli import main

DEMO = Path(demo.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))


@pytest.fixture
def recipe(tmp_path, monkeypatch, capsys):
    """Run a recipe's `sh` blocks, and return each command's standard output.

    Each command must end with status 0, unless `statuses` lists one for each.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BACKENDS", "reference")

    def run(heading, statuses=None):
        script = "".join(re.findall(r"```sh\n(.*?)```", RECIPES[heading], re.S))
        commands = [shlex.split(line, True) for line in script.replace("\\\n", " ").splitlines()]
        printed = []
        statuses = statuses or [0] * len(commands)
        for (program, *words), wanted in zip(commands, statuses, strict=True):
            assert program == "tflrun"
            status, (out, err) = main(words), capsys.readouterr()
            assert status == wanted, err
            printed.append(out)
        return printed

    return run


def test_every_recipe_has_a_test():
    tested = re.findall(r' recipe\(\s*"(.+?)"', Path(__file__).read_text("utf-8"))
    assert set(tested) == RECIPES.keys()


def test_classifying_a_folder(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    Path("photos").mkdir()
    shutil.copy(DEMO / "seven.png", "photos")
    brief, _ = recipe("Classify a folder of pictures")
    assert brief.split()[:2] == [str(Path("photos/seven.png")), "seven"]
    assert json.loads(Path("results.jsonl").read_text())["outputs"][0]["top"][0]["index"] == 7


def test_sizing_for_a_microcontroller(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    (report,) = recipe("Will it fit my microcontroller?")
    assert "12,288 bytes, peaking at CONV_2D 1" in report


def test_profiling(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    (report,) = recipe("Find where the time goes")
    assert re.search(r"% +2  CONV_2D\n", report)


def test_checking_a_devices_dump(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    shutil.copy(DEMO / "seven.npy", "sample.npy")
    main("compare classifier.tflite -i sample.npy --dump all.npz".split())
    Path("dump").mkdir()
    for name, array in np.load("all.npz").items():
        (array * 2 if name == "pooled" else array).tofile(f"dump/{name}.bin")
    (report,) = recipe("Where does my device go wrong?", [1])
    assert "First wrong: MAX_POOL_2D (operator 2)" in report
