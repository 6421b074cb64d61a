"""Prints a profile: the time by operator type and, on request, each step."""

from collections.abc import Sequence

from tflrun.cli.terminal import say, table
from tflrun.cli.units import counted, duration
from tflrun.devtools.inspection import shape_text
from tflrun.devtools.profile import ProfiledStep, ProfiledType


def show_profile(types: Sequence[ProfiledType], steps: Sequence[ProfiledStep], long: bool) -> None:
    total, mixed = sum(step.ms for step in steps), len({step.backend for step in steps}) > 1

    def timing(row: ProfiledType | ProfiledStep) -> tuple[str, str, str]:
        return duration(row.ms), f"{row.ms / (total or 1):.1%}", _rate(row.gflops_per_second)

    def label(backend: str, text: str) -> str:
        return f"{backend} {text}" if mixed else text

    totals = [(*timing(row), row.steps, label(row.backend, row.op)) for row in types]
    table(totals, ("time", "share", "GFLOP/s", "steps", "operator"), range(4), summary=True)
    transfers = sum(step.ms for step in steps if step.transfer)
    computing = counted(sum(not step.transfer for step in steps), "step")
    moving = f", {duration(transfers)} in transfers" if transfers else ""
    hint = "" if long else "; --long lists them"
    say(f"{duration(total - transfers)} computing in {computing}{moving}{hint}")
    say()
    if long:
        rows = [
            (
                *timing(step),
                _rate(step.gigabytes_per_second),
                label(step.backend, step.label) + (f" x{step.calls}" if step.calls > 1 else ""),
                "" if step.shape is None else shape_text(step.shape),
                ", ".join(step.operators),
            )
            for step in steps
        ]
        table(rows, ("time", "share", "GFLOP/s", "GB/s", "step", "shape", "operators"), range(4))
        say()


def _rate(billions: float | None) -> str:
    return "" if billions is None else f"{billions:.1f}"
