"""Notes and warnings for the user. They go to the logger `tflrun` unless something listens.

The command line listens, so it never imports `logging`, which takes longer than many runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

Level: TypeAlias = Literal["note", "warning"]
Listener: TypeAlias = Callable[[str, Level], None]

_listeners: list[Listener] = []


def note(message: str) -> None:
    log(message, "note")


def warn(message: str) -> None:
    log(message, "warning")


def log(message: str, level: Level) -> None:
    listeners = list(_listeners)  # another thread may add or remove one
    for listener in listeners:
        listener(message, level)
    if not listeners:
        import logging

        severity = logging.WARNING if level == "warning" else logging.INFO
        logging.getLogger("tflrun").log(severity, "%s", message, stacklevel=3)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send every thread's messages to `listener` instead of the logger."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
