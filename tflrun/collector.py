"""Pauses Python's garbage collector while tflrun plans or compiles."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock = threading.Lock()
_pauses: list[None] = []  # an item for each one in progress
_restore = ExitStack()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the collector off until the last such block, in any thread, has ended.

    A compiler makes many objects and hardly any cycles, so collecting would only rescan them.
    """
    with _lock:
        if not _pauses and gc.isenabled():
            _restore.callback(gc.enable)
            gc.disable()
        _pauses.append(None)
    try:
        yield
    finally:
        with _lock:
            _pauses.pop()
            if not _pauses:
                _restore.close()
