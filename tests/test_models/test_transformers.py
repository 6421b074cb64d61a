"""Tiny transformers as today's converter emits them."""

import pytest

from tests.bundling import TRANSFORMERS
from tflrun.cli import main


@pytest.mark.parametrize("case", sorted((TRANSFORMERS / "cases").iterdir()), ids=lambda p: p.name)
def test_each_case_passes_without_a_fallback(case):
    assert main(["test", str(case), "--backend", "cpu", "--strict"]) == 0
