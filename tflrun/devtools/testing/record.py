"""Turns runs of a model into a case."""

from __future__ import annotations

from pathlib import Path

from tflrun.backends.table import REFERENCE
from tflrun.devtools.testing.cases import Case, Steps, default_tolerances
from tflrun.errors import InputError, ModelError
from tflrun.loader.module import read_module
from tflrun.model import Model, introspect


def record(
    model: Model,
    inputs: Steps,
    signature: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    shared: Path | None = None,
) -> Case:
    """Reset the model and run each step. Its outputs become the case's expected values.

    With `shared`, the path of the model's file, the case refers to that instead of holding a copy.
    """
    inspector = introspect(model)
    try:
        if shared is None:
            read_module(inspector.content)
    except ModelError as error:
        problem = "a case cannot hold a model whose weights are in other files"
        raise InputError(f"{problem}: add --share-model") from error
    model.reset()
    expected = [list(model.run(*arrays)) for arrays in inputs]
    defaults = default_tolerances(expected, inspector.settings.precision)
    facts = {
        "oracle": oracle_of(model),
        "ops": sorted({placement.op for placement in model.placement}),
        **({} if signature is None else {"signature": signature}),
    }
    tolerances = [tolerance.overridden(rtol, atol) for tolerance in defaults]
    return Case(shared or inspector.content, inputs, expected, tolerances, facts)


def oracle_of(model: Model) -> str:
    """Name the backend that gave the model's last outputs, for case.json."""
    used = {placement.backend for placement in model.placement} - {None, REFERENCE}
    return f"tflrun:{introspect(model).preferred_backend if used else REFERENCE}"
