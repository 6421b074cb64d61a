"""Collects a segment's routines, and compiles them while Python is still emitting the next ones.

LLVM takes about as long as the Python that feeds it. So routines are compiled in batches, each a
module of its own, on background threads that do not hold the GIL. Batches are cut by size alone,
so the resulting code does not depend on timing or on the number of threads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from tflrun.backends.cpu.executable import routine_name
from tflrun.backends.cpu.host import import_jit
from tflrun.backends.cpu.llvm.routine import PARAMETERS
from tflrun.backends.cpu.runtime.pool import load_dispatcher
from tflrun.backends.cpu.target import Target

_BATCH_CHARACTERS = 60_000  # about 25 ms of compiling, against 2 ms to set up a module
_MOST_WORKERS = 3  # more would only wait for Python


class ModuleBuilder:
    """Use it in a `with` block, which ends its threads. `threads` includes the caller's."""

    def __init__(self, target: Target, threads: int = 1) -> None:
        self._target, self._jit = target, import_jit()
        self._numbers: dict[str, int] = {}  # of each distinct function, by its body
        self._declarations: dict[str, None] = {}
        self._batch: dict[str, int] = {}
        self._objects: list[bytes] = []
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._failures: list[Exception] = []
        self._workers: list[threading.Thread] = []
        self._most_workers = min(threads - 1, _MOST_WORKERS)
        self._cleanup = ExitStack()

    def __enter__(self) -> ModuleBuilder:
        self._cleanup.enter_context(self._jit.compiling())
        self._cleanup.callback(self._stop_workers)
        if self._most_workers:
            # A first start must compile the thread pool too, and the workers have nothing yet.
            self._in_background(load_dispatcher)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def source(self) -> str:
        """All functions so far, as one module of LLVM IR."""
        return self._source_of(self._numbers)

    def add(self, body: str, declarations: Iterable[str]) -> int:
        """Add a function unless it is there already, and return its number for `routine_name`."""
        if body not in self._numbers:
            self._numbers[body] = self._batch[body] = len(self._numbers)
            self._declarations.update(dict.fromkeys(declarations))
            # The first batches are small, so that LLVM has work at once.
            if sum(map(len, self._batch)) >= _BATCH_CHARACTERS * min(len(self._objects), 4) // 4:
                self._in_background(self._close_batch())
        return self._numbers[body]

    def _in_background(self, job: Callable[[], object]) -> None:
        """Queue a job. `finish` waits for it, and raises its exception if it has one."""
        self._jobs.put(job)
        if len(self._workers) < self._most_workers:
            worker = threading.Thread(target=self._serve, name="tflrun-llvm", daemon=True)
            with suppress(RuntimeError):  # without threads, `finish` does all the work
                worker.start()
                self._workers.append(worker)

    def finish(self) -> bytes:
        """Help with the remaining batches, and return the code in the form that `Library` loads."""
        if self._batch:
            self._jobs.put(self._close_batch())
        while job := self._take_job():
            job()
        self._stop_workers()
        if self._failures:
            raise self._failures[0]
        return bytes(self._jit.link(self._objects, self._target))

    def _close_batch(self) -> Callable[[], None]:
        """Start a new batch, and return the job that compiles the current one."""
        source, place = self._source_of(self._batch), len(self._objects)
        self._batch = {}
        self._objects.append(b"")

        def job() -> None:
            self._objects[place] = self._jit.assemble(source, self._target)

        return job

    def _source_of(self, numbers: Mapping[str, int]) -> str:
        bits = 8 * self._target.vector_bytes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        functions = [
            f"define void @{routine_name(number)}({PARAMETERS}) nounwind {widths} {{\n{body}\n}}"
            for body, number in numbers.items()
        ]
        return "\n".join([*self._declarations, *functions])

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:
                self._failures.append(error)

    def _take_job(self) -> Callable[[], object] | None:
        try:
            return self._jobs.get_nowait()
        except Empty:
            return None

    def _stop_workers(self) -> None:
        """Drop the jobs that have not started, and wait for those that have."""
        while self._take_job():
            pass
        # One more than needed, for a worker whose start Ctrl-C interrupted before it was listed.
        for _ in range(len(self._workers) + 1):
            self._jobs.put(None)
        while self._workers:
            self._workers[-1].join()
            self._workers.pop()
