"""Makes Ctrl-C end the process with status 130 and no traceback, whenever it comes."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SHOW_CURSOR = b"\x1b[?25h"


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt where a command can clean up, and exit at once elsewhere.

    The exception is unsafe in three places. An import may turn it into another error: NumPy reports
    a broken installation. A finalizer prints it and carries on. So does Python's shutdown, which
    is why a handler stays in place after the block.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # a shell starts background jobs with Ctrl-C ignored
        return
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: (
        _exit() if lost.exc_type is KeyboardInterrupt else report(lost)
    )
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, lambda number, frame: _exit())


def _interrupt(number: int, frame: FrameType | None) -> None:
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            _exit()
        frame = frame.f_back
    raise KeyboardInterrupt


def _exit() -> None:
    if "rich.live" in sys.modules and os.isatty(2):
        os.write(2, _SHOW_CURSOR)  # a progress bar hides it
    os._exit(128 + signal.SIGINT)
