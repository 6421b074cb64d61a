"""Uses a second core while Python parses, lowers and fuses a model that has no stored plan."""

import threading
from collections.abc import Callable
from contextlib import suppress

from tflrun.backends.cpu.host import import_jit
from tflrun.backends.cpu.runtime.pool import load_dispatcher
from tflrun.backends.weights import prefault_main_block
from tflrun.cores import usable_cores
from tflrun.forking import postponing_forks
from tflrun.model_file import ModelFile


def warm_up(file: ModelFile, threads: int | None) -> Callable[[], None]:
    """Start loading LLVM and faulting in memory, and return a function that waits for LLVM.

    Compiling changes settings of the whole process, so wait before returning to the user's code.
    """
    if min(threads or 2, usable_cores()) > 1:
        prefault_main_block(file)
        if not load_dispatcher.cache_info().currsize:
            thread = threading.Thread(target=_load_llvm, name="tflrun-warm-up")
            with suppress(RuntimeError):  # no thread can start
                thread.start()
                return thread.join
    return lambda: None


@postponing_forks()
def _load_llvm() -> None:
    with suppress(Exception):  # the thread that needs LLVM will meet the same error, and report it
        import_jit()
        load_dispatcher()
