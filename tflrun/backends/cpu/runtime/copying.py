"""Copies memory on the pool's threads, since one core cannot keep a GPU's bus busy.

Python's own threads would not do: waking one and passing it the GIL takes as long as copying a
picture. The routines are in copying.ll and narrowing.ll.
"""

import ctypes

from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.runtime.pool import load_library, read_source, run_phases
from tflrun.backends.cpu.target import CACHE_LINE
from tflrun.cores import usable_cores
from tflrun.ir.types import Array

_MOST_THREADS = 12
_Cells = ctypes.c_void_p * 5  # the routine, the target, the source, the size, and FLOAT_MODE


class Copier:
    """Making one raises BackendError where the CPU backend cannot run."""

    def __init__(self) -> None:
        self.narrows = host_target().family != "plain"  # float32 to float16
        names = ["copying.ll", "narrowing.ll"] if self.narrows else ["copying.ll"]
        library = load_library("".join(map(read_source, names)))
        self._copy, self._stream = library.address("copy_share"), library.address("stream_share")
        self._narrow = library.address("narrow_share") if self.narrows else 0
        self._threads = tasks = min(usable_cores(), _MOST_THREADS)
        # One phase, with one call in each task. executable.py has the format.
        pointers = [word for cell in (1, 2, 3) for word in (cell, 0, 0)]
        length = 6 + len(pointers)
        words = [tasks, *(tasks + 2 + length * task for task in range(tasks + 1))]
        for task in range(tasks):
            words += [length, 0, task, tasks, 0, 0, *pointers]
        self._table = (ctypes.c_int64 * len(words))(*words)
        first = ctypes.addressof(self._table)
        self._phase = first, first + ctypes.sizeof(self._table)

    def copy(self, target: Array, source: Array, for_device: bool) -> None:
        """Copy between contiguous arrays of one size. Their types may differ only if it `narrows`.

        A target `for_device` bypasses the caches, from which a device reads more slowly.
        """
        to, size = _address(target), min(target.size, source.size) * target.itemsize
        if target.itemsize < source.itemsize:
            routine = self._narrow
        else:
            routine = self._stream if for_device and to % CACHE_LINE == 0 else self._copy
        cells = _Cells(routine, to, _address(source), size)
        run_phases(self._threads, ctypes.addressof(cells), *self._phase)


def _address(array: Array) -> int:
    """Read an array's first field, as bound_call.ll does. `array.ctypes` takes a microsecond."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value
