"""Starts the OpenCL drivers on a thread, while the main thread imports NumPy and pyopencl.

A GPU's driver takes tenths of a second to load and to create a context. The thread only saves
time: it ignores failures, which pyopencl then meets again and reports.
"""

import threading
from contextlib import suppress

from tflrun.backends.acl_cl.runtime.c_api import CApi, loader_path
from tflrun.backends.acl_cl.runtime.fork_guard import claim_driver
from tflrun.forking import postponing_forks

_threads: list[threading.Thread] = []
_contexts: list[int] = []


def start_drivers(open_gpu: bool) -> None:
    """Load the drivers, unless that has begun. `open_gpu` also opens the largest GPU."""
    if claim_driver():
        with suppress(OSError, RuntimeError, ValueError):
            thread = threading.Thread(target=_start, args=(CApi(loader_path()), open_gpu))
            thread.start()
            _threads.append(thread)


def wait_for_drivers() -> None:
    """Wait for the thread, since not every driver can be initialized by two threads at once."""
    for thread in _threads:
        thread.join()


def take_context() -> int | None:
    """Return the handle of the context that the thread created, once. The caller then owns it."""
    wait_for_drivers()
    with suppress(IndexError):
        return _contexts.pop()
    return None


def _start(api: CApi, open_gpu: bool) -> None:
    with postponing_forks(), suppress(OSError, AttributeError):
        if (gpu := api.largest_gpu()) and open_gpu:
            _contexts.append(api.create_context(gpu))
