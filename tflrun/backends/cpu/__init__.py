"""The host's vector units and threads: each segment is compiled to native code with llvmlite."""

from tflrun.backends.base import Backend, Settings
from tflrun.backends.cpu.runtime.cores import usable_cores
from tflrun.errors import BackendError

_MOST_THREADS = 256


def open_backend(settings: Settings) -> Backend:
    try:
        from tflrun.backends.cpu.llvm import jit
    except (ImportError, OSError) as error:
        raise BackendError(f"llvmlite cannot be imported: {error}".partition("\n")[0]) from error
    from tflrun.backends.cpu.backend import CpuBackend

    threads = min(settings.threads or usable_cores(), _MOST_THREADS)
    return CpuBackend(jit.host_target(), threads, settings.winograd)
