from pathlib import Path

import numpy as np
import pytest

import tflrun
from tests.models import litert
from tflrun.devtools.testing.cases import find_cases, read_case
from tflrun.loader.module import read_module
from tflrun.loader.writer import write_graph

CASES = Path(__file__).parents[2] / "test_models" / "cases"


def rewritten(path):
    module = read_module(path)
    return write_graph(module.graphs[0], module)


def first_run(model, inputs):
    return list(tflrun.load(model, "reference").run(*inputs))


def test_every_core_case_gives_the_same_results_when_written_again():
    # The `tflite` package lacks CASE's options, and no piece that is cut out has control flow.
    for name in (name for name in find_cases(CASES) if not name.startswith("stablehlo_case/")):
        case = read_case(CASES / name)
        before, after = (first_run(m, case.inputs[0]) for m in (case.model, rewritten(case.model)))
        np.testing.assert_equal(after, before, name)


@pytest.mark.parametrize("pattern", ["*/*_i8w4", "broadcast_to/*", "stablehlo_pad/*", "while/*"])
def test_litert_runs_what_is_written(pattern):
    case = read_case(min(CASES.glob(pattern)))
    results = litert(rewritten(case.model), *case.inputs[0])
    np.testing.assert_equal(results, litert(case.model.read_bytes(), *case.inputs[0]))
