"""Keeps the processes that build programs for a GPU.

NVIDIA's driver compiles one program at a time in a process, however many threads ask. A worker ends
by itself when it is idle or this process is gone, and nothing waits for that.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyopencl as cl

from tflrun.backends.acl_cl.runtime.binaries import build_options
from tflrun.backends.acl_cl.runtime.c_api import loader_path
from tflrun.backends.acl_cl.runtime.devices import Device

_MOST_WORKERS = 6
# A worker's context takes up to half a gigabyte of the GPU's memory, and the model needs the rest.
_DEVICE_BYTES_PER_WORKER = 2 << 30


class Worker:
    def __init__(self, device: Device) -> None:
        platform = device.handle.platform
        place = (cl.get_platforms().index(platform), platform.get_devices().index(device.handle))
        command = [sys.executable, "-S", "-m", f"{__package__}.build_worker", loader_path()]
        self.process = subprocess.Popen(
            [*command, *map(str, place)],
            cwd=Path(__file__).parents[4],  # `-m` imports from the folder that it starts in
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._device, self._pipes_in_use = device, threading.Lock()
        threading.Thread(target=self._reap, daemon=True).start()

    def build(self, source: str) -> bytes | None:
        """Return the program's binary, or None if the worker has ended."""
        assert self.process.stdin
        assert self.process.stdout
        # With pyopencl's additions, since a driver's own cache may be keyed by the options.
        ours = build_options(self._device)
        options, _ = cl.Program._process_build_options(self._device.context, ours)
        with self._pipes_in_use, suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            pickle.dump((source.encode(), options), self.process.stdin)
            self.process.stdin.flush()
            return bytes(pickle.load(self.process.stdout))
        return None

    def _reap(self) -> None:
        self.process.wait()
        with self._pipes_in_use, suppress(OSError), self.process:  # which closes the pipes
            pass


_idle: defaultdict[Device, list[Worker]] = defaultdict(list)
_idle_lock = threading.Lock()


def start_workers(device: Device) -> None:
    """Start workers now, so that they are ready when the sources are."""
    with borrowed_workers(device, _MOST_WORKERS):
        pass


@contextmanager
def borrowed_workers(device: Device, least: int) -> Iterator[list[Worker]]:
    """Lend the idle workers, and start more until there are `least`, if the machine has room."""
    with _idle_lock:
        workers = [worker for worker in _idle.pop(device, ()) if worker.process.poll() is None]
    with suppress(OSError, RuntimeError, ValueError):
        while len(workers) < min(least, room_for_workers(device)):
            workers.append(Worker(device))
    try:
        yield workers
    except BaseException:
        for worker in workers:
            worker.process.kill()
        raise
    give_back(device, workers)


def give_back(device: Device, workers: list[Worker]) -> None:
    with _idle_lock:
        _idle[device] += workers


def room_for_workers(device: Device) -> int:
    if not (device.traits.is_gpu and sys.executable) or getattr(sys, "frozen", False):
        return 0
    by_memory = device.handle.global_mem_size // _DEVICE_BYTES_PER_WORKER
    return min(_MOST_WORKERS, (os.cpu_count() or 1) - 1, by_memory)
