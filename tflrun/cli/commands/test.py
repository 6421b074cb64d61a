"""Runs case folders."""

import math
import os
import re
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from tflrun.backends.table import REFERENCE
from tflrun.cli.options import Json, ModelOptions, ToleranceOptions
from tflrun.cli.parameters import Argument, Option
from tflrun.cli.progress import bar
from tflrun.cli.terminal import complain, emit_json, printable, say, table
from tflrun.devtools.testing import reports
from tflrun.devtools.testing.suite import Checker, Result, choose, run_cases, tally
from tflrun.devtools.testing.update import Updater
from tflrun.errors import InputError
from tflrun.io.write.files import check_destination, replacing

EXAMPLES = """
tflrun test cases
tflrun test cases --list lists/acl_cl.txt --backend acl_cl --junit report.xml
tflrun test cases --only 'conv_2d/*_i8pc' --exact --shard 1/4
tflrun test cases --only detector --update
"""
_SECONDS_BETWEEN_NOTES = 30


def command(
    root: Annotated[Path, Argument(metavar="ROOT", help="A case, or a folder that holds cases.")],
    options: ModelOptions,
    limits: ToleranceOptions,
    listing: Annotated[
        Path | None,
        Option(
            "--list", metavar="FILE", help="Run the listed cases, allowing only marked fallbacks."
        ),
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="GLOB,...", help="Run only the cases in matching folders.")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Quantized cases must match LiteRT's reference exactly.")
    ] = False,
    shard: Annotated[str, Option(metavar="K/N", help="Run every Nth case, from the Kth.")] = "1/1",
    jobs: Annotated[
        int | None,
        Option(
            "--jobs", "-j", min=1, metavar="N", help="Worker processes. Default: one for each core."
        ),
    ] = None,
    timeout: Annotated[
        float, Option(min=0, metavar="SECONDS", help="The time limit for each case; 0 is none.")
    ] = 300,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    tap: Annotated[bool, Option("--tap", help="Print TAP instead of text.")] = False,
    update: Annotated[
        bool, Option("--update", help="Record expected values again where they differ.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Run case folders and check their outputs.

    With --update and no --backend, the reference computes the new expected values.
    """
    options.refuse_carry()
    if tap and as_json:
        raise InputError("choose --tap or --json: both go to standard output")
    if update and options.signature:
        raise InputError("--update records each case's own signature: leave out --signature")
    patterns = [pattern for text in only or () for pattern in text.split(",")]
    selection = choose(root, listing, patterns, _shard(shard))
    if update and options.backend == "auto":
        options = options._replace(backend=REFERENCE)
    settings = root, options.keywords, options.plugin or (), exact, limits.rtol, limits.atol
    xfails = {name for name, line in selection.cases.items() if line and line.mark == "xfail"}
    checker = Updater(*settings, known_failures=xfails) if update else Checker(*settings)
    checker.check_settings()
    if junit:
        junit.parent.mkdir(parents=True, exist_ok=True)
        check_destination(junit)
    flags = [*_flags(options), *_flags(limits), *["--exact"] * exact]
    finished = {}
    with _progress(len(selection)) as advance:
        for result in run_cases(checker, selection, jobs or _cores(), timeout or math.inf):
            if result.status == "failed" and result.name in selection.cases:
                where = [root, "--list", listing, "--only", result.name]
                words = ["tflrun", "test", *(where if listing else [root / result.name]), *flags]
                result = replace(result, repeat=shlex.join(map(str, words)))
            name = root.resolve().name if result.name == "." else result.name
            finished[result.name] = replace(result, name=name)
            advance(finished[result.name])
    results = [finished.pop(name) for name in selection.cases] + list(finished.values())
    counts = tally(results)
    if junit:
        with replacing(junit) as file:
            file.write(reports.junit(results, f"tflrun.{options.backend}"))
    if as_json:
        emit_json({"root": root, "backend": options.backend, **counts, "cases": results})
    elif tap:
        print("\n".join(map(printable, reports.tap(results))))
    else:
        _show(results, {line.place for line in selection.unmatched})
    return 1 if counts["failed"] else 0


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Result], None]]:
    """Show a bar on a terminal. Elsewhere print each failure, and a count every 30 seconds."""
    done, due = 0, time.monotonic() + _SECONDS_BETWEEN_NOTES

    def note(result: Result) -> None:
        nonlocal done, due
        done += 1
        advance(1)
        if sys.stderr.isatty():
            return
        if result.status == "failed":
            complain(result.name, "failed")
        if time.monotonic() > due:
            complain(f"{done} of {total} cases", "note")
            due = time.monotonic() + _SECONDS_BETWEEN_NOTES

    with bar("Testing", total) as advance:
        yield note


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d+)/(\d+)", text)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise InputError(f"--shard takes K/N with K from 1 to N, such as 1/4, not {text!r}")
    return int(parts[1]), int(parts[2])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _flags(group: ModelOptions | ToleranceOptions) -> list[str]:
    """Return the command-line words for the options that differ from their defaults."""
    words = []
    for name, value in group._asdict().items():
        if value != group._field_defaults[name]:
            flag = f"--{name.replace('_', '-')}"
            for item in value if isinstance(value, list) else [value]:
                words += [flag] if item is True else [flag, str(item)]
    return words


def _show(results: Sequence[Result], unmatched: Container[str]) -> None:
    folders: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        folders["(list)" if result.name in unmatched else result.name.partition("/")[0]].append(
            result
        )
    rows = [
        (name, *tally(group).values(), sum(bool(r.fallbacks) for r in group), _seconds(group))
        for name, group in folders.items()
    ]
    table(rows, ("folder", *tally(results), "fell back", "seconds"), right=range(1, 7))
    for result in results:
        if result.updated:
            say(f"UPDATED {result.name}", "yellow")
    for result in results:
        if result.status == "failed":
            say()
            say(f"FAILED {result.name}", "red")
            for line in result.message.splitlines():
                say(f"  {line}")
            if result.repeat:
                say(f"  repeat: {result.repeat}", "dim")
    counts = tally(results)
    ending = f"{counts['passed']} passed, {counts['failed']} failed"
    ending += "".join(f", {counts[key]} {key}" for key in ("skipped", "xfailed") if counts[key])
    if updated := sum(result.updated for result in results):
        ending += f", {updated} updated"
    say()
    say(ending, "red" if counts["failed"] else "green")


def _seconds(results: Sequence[Result]) -> str:
    return f"{sum(result.seconds for result in results):.2f}"
