import json
import os
import random
import subprocess
import sys
from pathlib import Path

from test_models.opcases import families  # noqa: F401  (registers the recipes)
from test_models.opcases.catalog import SPECS
from test_models.opcases.core import core
from tflrun.devtools.testing.cases import find_cases
from tflrun.devtools.testing.suite import Checker
from tflrun.ops import operations

ROOT = Path(__file__).parents[2]
CASES = ROOT / "test_models" / "cases"
SAMPLE = 40


def test_the_reference_passes_cases_that_nobody_has_seen(tmp_path):
    seed = os.environ.get("OPCASES_SEED") or str(random.randrange(2**32))
    # In a process of its own: the generator forks, and by now this one has threads.
    options = ["--seed", seed, "--sample", str(SAMPLE), "--out", tmp_path]
    subprocess.run([sys.executable, "-m", "test_models.opcases", *options], cwd=ROOT, check=True)
    results = list(
        map(Checker(tmp_path, {"backend": "reference"}, exact=True), find_cases(tmp_path))
    )
    failures = {result.name: result.message for result in results if result.status != "passed"}
    assert not failures, f"OPCASES_SEED={seed} repeats this"
    assert len(results) > SAMPLE * 0.9


def test_the_committed_cases_are_the_core():
    assert set(find_cases(CASES)) == {spec.path for spec in core(SPECS.values())}, (
        "run `make cases`"
    )


def test_the_committed_cases_have_every_builtin():
    covered = {
        op for path in CASES.rglob("case.json") for op in json.loads(path.read_text())["ops"]
    }
    assert {name for name, op in operations().items() if not op.custom} - covered == set()
