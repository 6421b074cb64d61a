from tests.processes import ROOT
from tests.test_models.commands import assert_cases_pass

FAULTS = ROOT / "test_models" / "faults"


def test_every_fault_case_passes(backend):
    names = {model.parent.name for model in FAULTS.glob("*/model.tflite")}
    if backend != "cpu":  # it takes a minute there, and count_20000 is the same loop
        names.remove("count_300000")
    assert_cases_pass(FAULTS, backend, len(names), "--only", ",".join(names))
