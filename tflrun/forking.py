"""Keeps tflrun usable in the child of a fork, which has only the thread that forked.

A lock that another thread held stays locked for ever in the child. So a fork waits for threads
that are importing, planning or compiling, and the child resets the locks of models that were
running. A run is not waited for, since it may last long or call the user's code.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

_changed = threading.Condition()
_busy_threads: list[int] = []
_run_locks: WeakSet[Any] = WeakSet()


@contextmanager
def postponing_forks() -> Iterator[None]:
    """Make other threads' forks wait until this block has ended. It must not run users' code."""
    thread = threading.get_ident()
    with _changed:
        _busy_threads.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(thread)
            _changed.notify_all()


def run_lock() -> Any:
    """Make a reentrant lock that a forked child finds free, unless the forking thread holds it."""
    lock = threading.RLock()
    with _changed:
        _run_locks.add(lock)
    return lock


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy_threads) <= {threading.get_ident()})


def _in_child() -> None:
    _changed.release()
    locks: list[Any] = [_changed, *_run_locks]
    for lock in locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the standard library does for its own locks


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_changed.release, after_in_child=_in_child
    )
