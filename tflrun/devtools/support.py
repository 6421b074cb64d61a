"""Lists the operators in the registry, and the backends that can run each."""

from __future__ import annotations

from dataclasses import dataclass

from tflrun.backends.table import BACKENDS, REFERENCE
from tflrun.loader.schema import enum_names
from tflrun.ops import operations
from tflrun.ops.registry import Operation

_NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}

_PAGE = """\
# Operators

<!-- Written by `tflrun ops --markdown > docs/operators.md`. -->

Every operator here has a NumPy reference. Those marked for `acl_cl` and `cpu` also lower to
kernels. One that cannot be lowered, as on strings, falls back to the next backend with a warning.
`tflrun inspect MODEL` gives each operator's backend and the reason.

| Operator | {backends} | Note |
|---|---|---|---|---|
{rows}

## Not supported

A model with any of these builtins is refused when it loads:

{missing}.
"""


@dataclass(frozen=True)
class Support:
    op: str
    backends: tuple[str, ...]
    note: str


def supported() -> list[Support]:
    listed = sorted(operations().values(), key=lambda op: (op.custom, op.name))
    return [Support(op.name, _backends(op), _note(op)) for op in listed]


def unsupported() -> list[str]:
    """List the schema's builtins that the registry lacks."""
    return sorted(
        set(enum_names("BuiltinOperator").values()) - operations().keys() - _NOT_OPERATORS
    )


def as_markdown() -> str:
    rows = [
        [
            f"`{entry.op}`",
            *("yes" if name in entry.backends else "" for name in BACKENDS),
            entry.note,
        ]
        for entry in supported()
    ]
    return _PAGE.format(
        backends=" | ".join(f"`{name}`" for name in BACKENDS),
        rows="\n".join(f"| {' | '.join(row)} |" for row in rows),
        missing=", ".join(f"`{name}`" for name in unsupported()),
    )


def _backends(operation: Operation) -> tuple[str, ...]:
    if operation.lowering is None:
        return (REFERENCE,)
    return ("cpu", REFERENCE) if operation.cpu_only else BACKENDS


def _note(operation: Operation) -> str:
    traits = {
        "custom": operation.custom,
        "keeps state": operation.updates,
        "known from shapes alone": operation.shapes_only,
        "its subgraphs run on any backend": operation.forwards is not None,
        "run by the executor itself": operation.steers and operation.forwards is None,
    }
    return "; ".join(trait for trait, present in traits.items() if present)
