"""Checks one run against saved outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tflrun.devtools.tolerance import Mismatch, Tolerance, check_outputs
from tflrun.ir.types import Array


@dataclass(frozen=True)
class Expectation:
    """The result of --expect. `checked` names the outputs that the file holds."""

    passed: bool
    checked: Sequence[str]
    mismatches: Sequence[Mismatch]


def check_expected(
    outputs: Mapping[str, Array],
    expected: Mapping[int, Array],
    precision: str,
    rtol: float | None,
    atol: float | None,
) -> Expectation:
    names = [list(outputs)[position] for position in expected]
    wanted = list(expected.values())
    limits = [Tolerance.default(array, precision).overridden(rtol, atol) for array in wanted]
    found = check_outputs(names, [outputs[name] for name in names], wanted, limits)
    return Expectation(not found, names, found)
