"""The threads that read ahead of a stream and write behind it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tflrun.io.blocks import Block
from tflrun.streaming.batches import Deliver, Finished

_LONGEST_SLEEP = 0.05  # seconds


@contextmanager
def reading_ahead(blocks: Iterable[Block]) -> Iterator[Iterator[Iterator[Block]]]:
    """Read blocks on another thread, and yield them in bursts of those that are ready.

    The runner delivers its results at the end of each burst, so none waits for a slow input. An
    error in reading is raised between two bursts.
    """
    ready: queue.Queue[Block | Exception | None] = queue.Queue(maxsize=1)
    stopped = threading.Event()

    def read() -> None:
        ending = None
        try:
            for block in blocks:
                ready.put(block)
                if stopped.is_set():
                    return
        except Exception as error:
            ending = error
        if not stopped.is_set():
            ready.put(ending)

    def take() -> Block | Exception | None:
        while True:
            with suppress(queue.Empty):  # poll, since Ctrl-C may not interrupt this wait
                return ready.get(timeout=_LONGEST_SLEEP)

    def burst(block: Block) -> Iterator[Block]:
        yield block
        while not ready.empty() and isinstance(following := ready.queue[0], Block):
            ready.get()
            yield following

    def bursts() -> Iterator[Iterator[Block]]:
        while (item := take()) is not None:
            if isinstance(item, Exception):
                raise item
            yield burst(item)

    threading.Thread(target=read, daemon=True).start()  # a silent pipe must not hold up the exit
    try:
        yield bursts()
    finally:
        stopped.set()
        with suppress(queue.Empty):
            ready.get_nowait()


@contextmanager
def writing_behind(write: Deliver) -> Iterator[Deliver]:
    """Yield a function that calls `write` in order on another thread, out of reach of Ctrl-C."""
    last: Future[None] | None = None
    expected = 0

    def write_once(finished: Finished) -> None:
        # Ctrl-C in the middle of a delivery makes the runner deliver again.
        nonlocal expected
        if finished.start == expected:
            write(finished)
            expected += len(finished.outputs)

    def deliver(finished: Finished) -> None:
        nonlocal last
        earlier, last = last, pool.submit(write_once, finished)
        if earlier:
            earlier.result()

    with ThreadPoolExecutor(1) as pool:
        yield deliver
        if last:
            last.result()
