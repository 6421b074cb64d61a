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
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate, pairwise
from queue import SimpleQueue
from typing import IO, Any, Generic, TypeVar, cast

from tflrun.limits import limit, set_limits
from tflrun.log import listening, warn

T = TypeVar("T")
R = TypeVar("R")

# Two requests may be with a worker at once, so it has the next while its answer is being read.
REQUESTS_PER_WORKER = 2
_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; import {{}}, {__name__} as w; w.serve()"
_PIPE_BYTES = 1 << 20  # Linux's default of 64 KiB would take ten reads for one picture
_NICENESS = 10
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or NumPy starts one for each core
    # glibc would return each picture's memory to the system, and fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class _Process:
    """A worker, which imports `module` and then waits for requests."""

    def __init__(self, module: str) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", _SCRIPT.format(module), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,  # out of reach of Ctrl-C
        )
        self._requests = cast("IO[bytes]", process.stdin)
        self._answers = cast("IO[bytes]", process.stdout)
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        if sys.platform != "win32":  # the workers fill every core, and the model must not wait
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + _NICENESS)
        if sys.platform == "linux":
            import fcntl

            with suppress(PermissionError):  # the user's pipes have reached their quota
                fcntl.fcntl(self._answers, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def ask(self, request: object) -> Any:
        with self._sending:
            pickle.dump(request, self._requests)
            self._requests.flush()
            self._receiving.acquire()  # before another thread sends, so each gets its own answer
        try:
            return _read_answer(self._answers)
        finally:
            self._receiving.release()

    def end(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # which closes the pipes and waits
            pass


_spares: list[_Process] = []


@contextmanager
def spares(module: str, count: int) -> Iterator[None]:
    """Start processes for a later `Workers`, so that their imports overlap other work."""
    try:
        with suppress(OSError):  # `Workers` tries again, and warns
            _spares.extend(_Process(module) for _ in range(count))
        yield
    finally:
        end_spares()


def end_spares() -> None:
    while _spares:
        _spares.pop().end()


class Workers(Generic[T, R]):
    """`count` processes that apply a picklable function. Threads may call `apply` at once."""

    def __init__(self, function: Callable[[T], R], count: int) -> None:
        self._function, self._failed = pickle.dumps(function), False
        self._processes = [_spares.pop() for _ in _spares[:count]]
        end_spares()
        try:
            while len(self._processes) < count:
                self._processes.append(_Process(__name__))
        except OSError as error:
            self._fail(error)
        self._free: SimpleQueue[_Process] = SimpleQueue()
        for process in self._processes * REQUESTS_PER_WORKER:
            self._free.put(process)

    def apply(self, items: Sequence[T]) -> Sequence[R | None]:
        """Return each item's result, or None where the caller must compute it."""
        if not self._failed:
            process = self._free.get()
            try:
                return list(process.ask((self._function, limit("input_bytes"), items)))
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self._fail(error)
            finally:
                self._free.put(process)
        return [None] * len(items)

    def close(self) -> None:
        """End the processes. No thread may be in `apply`."""
        for process in self._processes:
            process.end()

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            warn(f"decoding goes on in this process, since a worker failed ({error})")


def serve() -> None:
    """Answer requests. When the parent is gone, the closed pipe raises and ends this process."""
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a codec may print
    unpickled = cache(pickle.loads)
    while True:
        function, input_bytes, items = pickle.load(requests)
        set_limits(input_bytes=input_bytes)
        results = [_quietly(unpickled(function), item) for item in items]
        _write_answer(results, answers)


def _write_answer(answer: object, pipe: IO[bytes]) -> None:
    """Write the ends of the pieces, a pickle, and its arrays' contents, all at once.

    The caller then needs two reads, not two for each array. Each takes the GIL from the model.
    """
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(answer, protocol=5, buffer_callback=arrays.append)
    pieces = [memoryview(pickled), *(array.raw() for array in arrays)]
    pipe.write(b"".join([pickle.dumps(list(accumulate(map(len, pieces)))), *pieces]))
    pipe.flush()


def _read_answer(pipe: IO[bytes]) -> Any:
    ends = pickle.load(pipe)
    if len(content := memoryview(pipe.read(ends[-1]))) < ends[-1]:
        raise EOFError("its answer is cut short")
    return pickle.loads(content[: ends[0]], buffers=[content[a:b] for a, b in pairwise(ends)])


def _quietly(function: Callable[[T], R], item: T) -> R | None:
    """Return the function's result, or None if it raised or had anything to say."""
    messages: list[object] = []
    warnings.showwarning = lambda message, *_, **__: messages.append(message)
    with listening(lambda message, _: messages.append(message)), suppress(Exception):
        result = function(item)
        return None if messages else result
    return None
