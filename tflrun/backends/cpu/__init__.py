"""The CPU backend: compiles each segment to native code with LLVM, and runs it on a thread pool."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tflrun.backends.base import Backend, Settings

_MOST_THREADS = 256


def open_backend(settings: Settings) -> Backend:
    from tflrun.backends.cpu.backend import CpuBackend
    from tflrun.backends.cpu.host import host_target
    from tflrun.cores import usable_cores

    threads = min(settings.threads or usable_cores(), _MOST_THREADS)
    return CpuBackend(host_target(), threads, settings.winograd)
