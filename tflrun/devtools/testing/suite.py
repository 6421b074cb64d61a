"""Runs case folders and judges them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from tflrun.backends.placement import Placement
from tflrun.devtools.testing.cases import Case, Steps, find_cases, read_case
from tflrun.devtools.testing.lists import Line, read_list, select
from tflrun.devtools.testing.workers import Lost, run_isolated
from tflrun.devtools.tolerance import Mismatch, check_outputs
from tflrun.errors import Error, InputError
from tflrun.ir.graph import Graph, Module
from tflrun.log import listening, warn
from tflrun.model import Model, load
from tflrun.plugins import load_plugin

Status = Literal["passed", "failed", "xfailed", "skipped"]


@dataclass(frozen=True)
class Result:
    """`fallbacks` are the operators that could not run on the preferred backend."""

    name: str
    status: Status
    message: str = ""
    seconds: float = 0.0
    mismatches: Sequence[Mismatch] = ()
    fallbacks: Sequence[Placement] = ()
    repeat: str | None = None  # the command that reproduces a failure
    updated: bool = False  # whether its expected values were recorded again


@dataclass(frozen=True)
class Checker:
    """Runs one case. `keywords` go to `tflrun.load`; `rtol` and `atol` replace a case's own."""

    root: Path
    keywords: Mapping[str, Any] = field(default_factory=dict)
    plugins: Sequence[str] = ()
    exact: bool = False
    rtol: float | None = None
    atol: float | None = None

    def check_settings(self) -> None:
        """Raise now for a wrong option or a missing device, which would fail every case."""
        from tflrun.loader.writer import write_graph  # late: workers have no use for the schema

        for plugin in self.plugins:
            load_plugin(plugin)
        overrides = self.keywords.get("op_backends") or {}
        by_type = {key: name for key, name in overrides.items() if isinstance(key, str)}
        empty = write_graph(Graph("", (), (), [], []), Module([]))
        changes: dict[str, Any] = {"op_backends": by_type, "signature": None}
        load(empty, **{**self.keywords, **changes})

    def __call__(self, name: str) -> Result:
        try:
            with listening(lambda message, level: None):  # the result lists the fallbacks
                return self.check(name)
        except Error as error:
            return Result(name, "failed", str(error))
        except Exception as error:
            return Result(name, "failed", f"unexpected {type(error).__name__}: {error}")

    def check(self, name: str) -> Result:
        case = read_case(self.root / name)
        model, outputs, fallbacks = self.run(case)
        found = self.mismatches(case, model, outputs)
        status: Status = "failed" if found else "passed"
        return Result(name, status, "\n".join(map(str, found)), 0.0, found, fallbacks)

    def run(self, case: Case) -> tuple[Model, Steps, list[Placement]]:
        """Run every step. Return the model, each step's outputs, and what fell back."""
        for plugin in self.plugins:
            load_plugin(plugin)
        signature = self.keywords.get("signature") or case.facts.get("signature")
        model = load(case.model, **{**self.keywords, "signature": signature})
        outputs = []
        fallbacks: dict[Placement, None] = {}
        for inputs in case.inputs:
            outputs.append(model.run(*inputs))
            fallbacks.update(dict.fromkeys(p for p in model.placement if p.reason))
        return model, outputs, list(fallbacks)

    def mismatches(self, case: Case, model: Model, outputs: Steps) -> list[Mismatch]:
        """Return the mismatches of the first wrong step.

        Checking after the last step also catches a run that overwrites an earlier one's outputs.
        """
        given = case.exact_tolerances if self.exact else case.tolerances
        tolerances = [tolerance.overridden(self.rtol, self.atol) for tolerance in given]
        names = [port.name for port in model.outputs]
        for step, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
            shown_step = step if len(outputs) > 1 else None
            if found := check_outputs(names, actual, expected, tolerances, shown_step):
                return found
        return []


@dataclass(frozen=True)
class Selection:
    """The cases to run, each with its line if there is a list, and the lines that match nothing."""

    cases: Mapping[str, Line | None]
    unmatched: Sequence[Line] = ()

    def __len__(self) -> int:
        return len(self.cases) + len(self.unmatched)


def choose(
    root: Path, listing: Path | None, only: Sequence[str] = (), shard: tuple[int, int] = (1, 1)
) -> Selection:
    """Select the cases on the list that match `only`. Shard (k, n) is every nth from the kth."""
    names = find_cases(root)
    cases: Mapping[str, Line | None] = dict.fromkeys(names)
    unmatched: list[Line] = []
    if listing is not None:
        cases, unmatched = select(names, read_list(listing))
    if only:
        wanted, unused = select(list(cases), [Line("", pattern) for pattern in only])
        if unused:
            listed = " on the list" if listing else ""
            raise InputError(f"no case{listed} in {root} matches {unused[0].pattern!r}")
        cases, unmatched = {name: cases[name] for name in wanted}, []
    first, stride = shard
    kept = dict(list(cases.items())[first - 1 :: stride])
    if not kept and not unmatched:
        raise InputError(f"shard {first}/{stride} is empty: there are only {len(cases)} cases")
    return Selection(kept, unmatched)


def run_cases(
    checker: Checker, selection: Selection, jobs: int = 1, limit: float = math.inf
) -> Iterator[Result]:
    """Yield a result for each case and each unmatched line, as they finish."""
    for unused in selection.unmatched:
        yield Result(
            unused.place, "failed", f"{unused.pattern!r} matches no case in {checker.root}"
        )
    pending = []
    for name, line in selection.cases.items():
        if line and line.mark == "skip":
            yield Result(name, "skipped", line.reason)
        else:
            pending.append(name)
    for name, answer, seconds in run_isolated(checker, pending, jobs, limit):
        result = Result(name, "failed", answer.reason) if isinstance(answer, Lost) else answer
        line = selection.cases[name]
        yield replace(_as_listed(result, line) if line else result, seconds=seconds)


def tally(results: Sequence[Result]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in get_args(Status)}


def _as_listed(result: Result, line: Line) -> Result:
    """Apply a list line's mark to a result. Without one, a fallback is a failure."""
    if result.status == "passed" and result.fallbacks and line.mark != "fallback":
        if line.mark == "xfail":
            advice = "To allow only a fallback, write `fallback:`"
            warn(f"{line.place}: xfail also hides wrong values. {advice}")
        notes = [
            f"{p.op} (operator {p.index}) fell back to {p.backend}: {p.reason}"
            for p in result.fallbacks
        ]
        notes.append(f"To allow that, add to the list: {result.name}  fallback: REASON")
        result = replace(result, status="failed", message="\n".join(notes))
    if line.mark != "xfail":
        return result
    if result.status == "failed":
        return replace(result, status="xfailed", message=line.reason)
    message = f"it passes, but {line.place} marks it as a known failure: {line.reason}"
    return replace(result, status="failed", message=message)
