"""Builds OpenCL programs in parallel: on threads, and for a GPU in worker processes too.

Whatever a worker fails to build is built in this process, which also reports any error.
"""

import os
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from threading import Thread

import pyopencl as cl

from tflrun.backends.acl_cl.runtime.binaries import binary_key, from_binary, from_source
from tflrun.backends.acl_cl.runtime.devices import Device, driver_errors
from tflrun.backends.acl_cl.runtime.workers import Worker, borrowed_workers, give_back
from tflrun.cache import DiskCache

_LEAST_FOR_NEW_WORKERS = 4  # programs; starting a worker takes as long as building a few small ones


def build_all(device: Device, sources: Sequence[str]) -> dict[str, cl.Program]:
    cache = DiskCache("opencl")
    with driver_errors("building kernels"), warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers always say something
        programs = {
            source: program
            for source in sources
            if (program := from_binary(device, cache.get(binary_key(device, source))))
        }
        programs |= _build_with_workers(device, [s for s in sources if s not in programs])
        missing = [source for source in sources if source not in programs]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            built = pool.map(lambda source: from_source(device, source), missing)
            return programs | dict(zip(missing, built, strict=True))


def build_ahead(device: Device, sources: Sequence[str]) -> list[Thread]:
    """Give each idle worker one source, longest first, and return the threads that wait on them.

    They put the binaries in the cache, where `build_all` finds them.
    """
    cache = DiskCache("opencl")

    def delegate(worker: Worker, source: str) -> None:
        if binary := worker.build(source):
            cache.put(binary_key(device, source), binary)
        give_back(device, [worker])

    missing = [source for source in sources if not cache.get(binary_key(device, source))]
    with borrowed_workers(device, 0) as idle:
        tasks = [(idle.pop(), each) for each in sorted(missing, key=len)[::-1][: len(idle)]]
    threads = [Thread(target=delegate, args=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    return threads


def _build_with_workers(device: Device, sources: Sequence[str]) -> dict[str, cl.Program]:
    """Give each process one source, and the rest to whichever is free first.

    This process takes the first, since the workers may still be opening the device. A network's
    first layers have the largest tiles, which take longest to compile.
    """
    pending = deque(sources)
    programs: dict[str, cl.Program] = {}

    def remaining() -> Iterator[str]:
        with suppress(IndexError):
            while True:
                yield pending.popleft()

    def delegate(worker: Worker, source: str | None) -> None:
        while source and (binary := worker.build(source)):
            if program := from_binary(device, binary):
                DiskCache("opencl").put(binary_key(device, source), binary)
                programs[source] = program
            source = next(remaining(), None)

    least = len(sources) - 1 if len(sources) >= _LEAST_FOR_NEW_WORKERS else 0
    # An exception, such as Ctrl-C, kills the workers before the pool waits for its threads.
    with ThreadPoolExecutor(os.cpu_count()) as pool, borrowed_workers(device, least) as workers:
        if workers and pending:
            own = pending.popleft()
            firsts = list(zip(workers, remaining(), strict=False))
            delegated = [pool.submit(delegate, *first) for first in firsts]
            for source in chain([own], remaining()):
                programs[source] = from_source(device, source)
            for future in delegated:
                future.result()
    return programs
