from tests.processes import ROOT
from tests.test_models.commands import assert_cases_pass

FAULTS = ROOT / "test_models" / "faults"


def test_every_fault_case_passes(backend):
    assert_cases_pass(FAULTS, backend, len(list(FAULTS.glob("*/model.tflite"))))
