"""Checks one run against saved outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tflrun.devtools.testing.cases import read_npz
from tflrun.devtools.tolerance import Mismatch, Tolerance, check_outputs
from tflrun.errors import InputError
from tflrun.ir.types import Array
from tflrun.runtime.ports import Port, position_of


@dataclass(frozen=True)
class Expectation:
    """The result of --expect. `checked` names the outputs that the file holds."""

    passed: bool
    checked: Sequence[str]
    mismatches: Sequence[Mismatch]


def read_expected(path: str, outputs: Sequence[Port]) -> dict[int, Array]:
    """Read expected arrays, keyed by output position. They match by name, number or order."""
    arrays = read_npz(path)
    named = {name: at for name in arrays if (at := position_of(name, outputs)) is not None}
    if arrays and len(set(named.values())) == len(arrays):
        return {named[name]: array for name, array in arrays.items()}
    if len(arrays) == len(outputs):
        if set(arrays) == set(map(str, range(len(arrays)))):
            return {int(name): array for name, array in arrays.items()}
        if all(named.get(name, position) == position for position, name in enumerate(arrays)):
            return dict(enumerate(arrays.values()))
    held, known = ", ".join(arrays) or "nothing", ", ".join(port.name for port in outputs)
    raise InputError(f"{path} holds {held}, but the model's outputs are: {known}")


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
