"""Changes settings of the whole process while tflrun plans or compiles, and restores them."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from tflrun.forking import postponing_forks

_single_run = ContextVar("single_run", default=False)
is_single_run = _single_run.get


class SharedSettings:
    """Decorates a function that changes settings, and pushes their undoing onto an `ExitStack`.

    Calling the result gives a context manager. The first block to start, in any thread, applies the
    settings, and the last to end restores them.
    """

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply, self._restore = apply, ExitStack()
        self._lock, self._blocks = threading.Lock(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._blocks:
                self._apply(self._restore)
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._restore.close()


@SharedSettings
def collector_paused(restore: ExitStack) -> None:
    """A compiler makes many objects and hardly any cycles, so collecting would only rescan them."""
    if gc.isenabled():
        restore.callback(gc.enable)
        gc.disable()


@contextmanager
def compiling() -> Iterator[None]:
    """Enclose the parsing, planning or compiling of a model. It must not run users' code."""
    with postponing_forks(), collector_paused():
        yield


@contextmanager
def single_run(is_single: bool = True) -> Iterator[None]:
    """Enclose a model's only run. A backend may then make slower code that compiles sooner."""
    token = _single_run.set(is_single)
    try:
        yield
    finally:
        _single_run.reset(token)
