"""Progress bars and spinners. Import this late: rich takes longer to load than many runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from tflrun.cli.terminal import printable


@contextmanager
def spinner(description: str) -> Iterator[None]:
    with _display(progress.SpinnerColumn(), _description(), progress.TimeElapsedColumn()) as shown:
        shown.add_task(printable(description), total=None)
        yield


@contextmanager
def bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar, and yield the function that advances it by a count."""
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with _display(_description(), *columns) as shown:
        task = shown.add_task(printable(description), total=total)
        yield lambda count: shown.advance(task, count)


def _description() -> progress.TextColumn:
    return progress.TextColumn("{task.description}", markup=False)


def _display(*columns: progress.ProgressColumn) -> progress.Progress:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    return progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
