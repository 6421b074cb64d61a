"""Calls a function in other processes, so that a crash or a hang loses only one call.

The standard pools cannot do this: one dead worker breaks them, and they cannot stop a call.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from tflrun.errors import BackendError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_EXIT_SECONDS = 5  # for a worker to end by itself, and so finish what it is writing


@dataclass(frozen=True)
class Lost:
    """Takes the place of the result of a call that crashed or timed out."""

    reason: str


def run_isolated(
    function: Callable[[Item], Answer], items: Sequence[Item], jobs: int, limit: float = math.inf
) -> Iterator[tuple[Item, Answer | Lost, float]]:
    """Yield each item, its result and its time as calls finish. `limit` is seconds per call."""
    waiting = deque(items)
    workers = [_Worker(function) for _ in range(min(jobs, len(items)))]
    busy = list(workers)
    try:
        while busy:
            oldest = min(worker.began for worker in busy)
            timeout = min(oldest + limit - time.monotonic(), 60) if oldest < math.inf else None
            ready = wait([worker.pipe for worker in busy], timeout)
            for worker in list(busy):
                seconds = time.monotonic() - worker.began
                if worker.pipe in ready:
                    answer = worker.receive()
                elif seconds >= limit:
                    worker.stop(timeout=0)
                    answer = Lost(f"no result within {limit:g} s")
                else:
                    continue
                if worker.began < math.inf:
                    yield worker.item, answer, seconds
                elif isinstance(answer, Lost):
                    raise BackendError(f"cannot start a worker: {answer.reason}")
                if not waiting:
                    busy.remove(worker)
                    worker.pipe.close()
                elif isinstance(answer, Lost):
                    worker.start()
                else:
                    worker.send(waiting.popleft())
    finally:
        for worker in workers:
            worker.stop(timeout=0 if worker in busy else _EXIT_SECONDS)


class _Worker:
    """A worker process. It reports when it is ready, so imports do not count toward a timeout."""

    item: Any
    began: float

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.start()

    def start(self) -> None:
        # Not forked: neither OpenCL drivers nor thread pools survive that.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._function, far_end), daemon=True)
        with _interrupts_blocked():
            self._process.start()
        far_end.close()
        self.began = math.inf

    def send(self, item: Any) -> None:
        self.item, self.began = item, time.monotonic()
        try:
            self.pipe.send(item)
        except OSError:
            self._process.kill()  # `receive` reports it

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.stop(_EXIT_SECONDS)
        code = self._process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Lost(f"the process crashed ({cause})")

    def stop(self, timeout: float) -> None:
        self.pipe.close()
        self._process.join(timeout)
        self._process.kill()
        self._process.join()


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Block Ctrl-C, so that a worker started meanwhile does not get it while it imports."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting the tracker unblocks the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    os.dup2(2, 1)  # whatever a driver prints must stay out of a report
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        pipe.send(None)
        while True:
            pipe.send(function(pipe.recv()))
    except (EOFError, ConnectionError):
        pass


def _end_with_parent() -> None:
    """Exit when the parent does, since a killed parent cannot stop a hung worker."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
