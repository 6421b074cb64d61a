"""Decodes files in other processes. Threads stop gaining at about four, since they share the GIL.

A worker reports nothing. If a file gives an error, a note or a warning, the worker answers None and
the caller decodes that file itself, so the user gets the same messages with any number of workers.

`multiprocessing` does not serve: it imports the user's script again in each worker, and sends all
results through one pipe.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

from tflrun.limits import limit, set_limits
from tflrun.log import listening, warn

T = TypeVar("T")
R = TypeVar("R")

_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_PIPE_BYTES = 1 << 20  # Linux's default of 64 KiB would take ten reads for one picture
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or NumPy starts one for each core
    # glibc would return each picture's memory to the system, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Workers(Generic[T, R]):
    """`count` processes that apply a picklable function. As many threads may call `apply`."""

    def __init__(self, function: Callable[[T], R], count: int) -> None:
        self._setup = pickle.dumps((function, limit("input_bytes")))
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()
        for _ in range(count):
            self._idle.put(None)  # which the thread that takes it starts
        self._failed = False

    def apply(self, items: Sequence[T]) -> Sequence[R | None]:
        """Return each item's result, or None where the caller must compute it."""
        process = self._idle.get()
        try:
            if not self._failed:
                request = pickle.dumps(items) if process else self._setup + pickle.dumps(items)
                process = process or self._start()
                return _ask(process, request)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._failed = True
            warn(f"decoding goes on in this process, since a worker failed ({error})")
        finally:
            self._idle.put(process)
        return [None] * len(items)

    def close(self) -> None:
        """End the processes. No thread may be in `apply`."""
        for process in self._started:
            process.kill()
        for process in self._started:
            with suppress(OSError), process:  # which closes the pipes and waits
                pass

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-c", _SCRIPT, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,  # out of reach of Ctrl-C
        )
        self._started.append(process)
        if sys.platform == "linux" and process.stdout:
            import fcntl

            with suppress(PermissionError):  # the user's pipes have reached their quota
                fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return process


def _ask(process: subprocess.Popen[bytes], request: bytes) -> list[R | None]:
    assert process.stdin
    assert process.stdout
    process.stdin.write(request)
    process.stdin.flush()
    return list(pickle.load(process.stdout))


def serve() -> None:
    """Answer requests. When the parent is gone, the closed pipe raises and ends this process."""
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a codec may print
    function, input_bytes = pickle.load(requests)
    set_limits(input_bytes=input_bytes)
    while True:
        results = [_quietly(function, item) for item in pickle.load(requests)]
        pickle.dump(results, answers, protocol=5)  # which sends arrays without a copy
        answers.flush()


def _quietly(function: Callable[[T], R], item: T) -> R | None:
    """Return the function's result, or None if it raised or had anything to say."""
    messages: list[object] = []
    warnings.showwarning = lambda message, *_, **__: messages.append(message)
    with listening(lambda message, _: messages.append(message)), suppress(Exception):
        result = function(item)
        return None if messages else result
    return None
