"""Shows a spinner or a bar during slow work. Neither imports rich until it is shown."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY = 1.0  # seconds before a spinner appears


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a spinner if standard error is a terminal and the block takes long."""
    if not sys.stderr.isatty():
        yield
        return
    import threading

    done = threading.Event()

    def spin() -> None:
        if not done.wait(_DELAY):
            from tflrun.cli.progress import spinner

            with spinner(description):
                done.wait()

    spinning = threading.Thread(target=spin, daemon=True)
    spinning.start()
    try:
        yield
    finally:
        done.set()
        spinning.join()


@contextmanager
def counting(
    description: str, total: int | None, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar if standard error is a terminal, and yield the function that advances it."""
    if hidden or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tflrun.cli.progress import bar

    with bar(description, total) as advance:
        yield advance
