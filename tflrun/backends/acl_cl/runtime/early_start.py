"""Starts the OpenCL drivers on a thread, while the main thread imports NumPy and pyopencl.

A GPU's driver takes tenths of a second to load and to create a context. The thread only saves
time: it ignores failures, which pyopencl then meets again and reports.
"""

import threading
from contextlib import suppress

from tflrun.backends.acl_cl.runtime.c_api import CApi, loader_path
from tflrun.backends.acl_cl.runtime.fork_guard import claim_driver
from tflrun.forking import postponing_forks


class _Starter(threading.Thread):
    def __init__(self, open_gpu: bool, defer: bool) -> None:
        super().__init__(name="tflrun-opencl")
        self._api, self._open_gpu, self.defer = CApi(loader_path()), open_gpu, defer
        self.drivers_loaded = threading.Event()
        self.gpu: int | None = None
        self.context: int | None = None

    def run(self) -> None:
        with postponing_forks(), suppress(OSError, AttributeError):
            try:
                gpu = self._api.best_gpu()
                self.gpu = gpu if self._open_gpu else None
            finally:
                self.drivers_loaded.set()
            if self.gpu:
                self.context = self._api.create_context(self.gpu)


_starter: _Starter | None = None


def start_drivers(open_gpu: bool, defer: bool = False) -> None:
    """Load the drivers, unless that has begun. `open_gpu` also opens the best GPU.

    With `defer`, a model is planned without waiting for that GPU, so a failure to open it is raised
    by the first run. That suits a caller who would report it in the same way from either.
    """
    global _starter
    if claim_driver():
        with suppress(OSError, RuntimeError, ValueError):
            starter = _Starter(open_gpu, defer)
            starter.start()
            _starter = starter


def wait_for_drivers() -> None:
    """Wait until the drivers are loaded, since not every one can be loaded by two threads."""
    if _starter:
        _starter.drivers_loaded.wait()


def is_deferred(device: int) -> bool:
    """Whether the thread opens this device, and planning should not wait for it."""
    return bool(_starter and _starter.defer and _starter.gpu == device)


def take_context() -> int | None:
    """Return the handle of the context that the thread created, once. The caller then owns it."""
    if not _starter:
        return None
    _starter.join()
    context, _starter.context = _starter.context, None
    return context
