"""Shows a spinner during slow work. Quick work never imports rich."""

import sys
from collections.abc import Iterator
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
