"""Gets memory from the operating system, and gives it back."""

import ctypes
import mmap
import re
import sys
import threading
from contextlib import suppress

import numpy as np

from tflrun.errors import BackendError
from tflrun.ir.types import Array, round_up

ALIGNMENT = 64
_HUGE_PAGE = 1 << 21
_MADV_COLLAPSE = 25  # since Linux 6.1; the module `mmap` has no name for it
_PREFAULT_STEP = 8 * _HUGE_PAGE  # between two steps, the thread must wait for the GIL


def allocate(size: int, huge_pages: bool = True) -> Array:
    """Return aligned zeros with slack after them, since a dot product may overread its operand."""
    large = size >= _HUGE_PAGE // 2
    alignment = _HUGE_PAGE if large and huge_pages else ALIGNMENT
    try:
        if large and hasattr(mmap, "MADV_HUGEPAGE"):  # NumPy would always ask for huge pages
            block = np.frombuffer(_map(size, huge_pages), np.uint8)
        else:
            block = np.zeros(size + alignment + ALIGNMENT, np.uint8)
    except (MemoryError, OSError, OverflowError) as error:
        raise BackendError(f"there is not enough memory for {size:,} bytes") from error
    return block[-block.ctypes.data % alignment :][:size]


def _map(size: int, huge_pages: bool) -> mmap.mmap:
    mapping = mmap.mmap(-1, size + 3 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return mapping


class Prefaulted:
    """Memory for one later allocation of about `expected` bytes, and at most `capacity`.

    A background thread touches its pages in the meantime. In a virtual machine, the first touch of
    a page can take ten times as long as filling it.
    """

    def __init__(self, expected: int, capacity: int) -> None:
        self._mapping = _map(capacity, huge_pages=True)
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -whole.ctypes.data % _HUGE_PAGE
        self._bytes = whole[self._start :][:capacity]
        self._end = expected
        self._thread = threading.Thread(target=self._touch, name="tflrun-prefault", daemon=True)
        self._thread.start()

    @classmethod
    def start(cls, expected: int, capacity: int) -> "Prefaulted | None":
        """Return None if that is too little to be worth a thread, or the system cannot do it."""
        if expected >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError, RuntimeError):
                return cls(expected, capacity)
        return None

    def allocate(self, size: int) -> Array:
        """Do as the function `allocate` does, and give the pages that are left over back."""
        self.stop()
        self._thread.join()
        if not _HUGE_PAGE // 2 <= size <= self._bytes.size:
            self._discard(0)
            return allocate(size)
        self._discard(self._start + round_up(size, _HUGE_PAGE))
        return self._bytes[:size]

    def stop(self) -> None:
        self._end = 0

    def _discard(self, start: int) -> None:
        with suppress(OSError):  # the process may have locked its memory
            self._mapping.madvise(mmap.MADV_DONTNEED, start)

    def _touch(self) -> None:
        done = 0
        while done < (end := self._end):
            self._bytes[done : min(done + _PREFAULT_STEP, end) : mmap.PAGESIZE] = 0
            done += _PREFAULT_STEP


def aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype)
    copy[:] = array
    return copy


def release(array: Array) -> None:
    """If the array is part of a mapped file, drop its pages. They come back when it is read."""
    if hasattr(mmap, "MADV_DONTNEED"):
        _advise_file(array, mmap.MADV_DONTNEED, mmap.PAGESIZE)


def release_library(name: str) -> None:
    """On Linux, drop the pages of a shared library's code and constants. They come back on use."""
    # A mapping that the loader has relocated is read-only too, but has anonymous pages.
    unchanged = rf"^(\w+)-(\w+) r-.p .*/{re.escape(name)}\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/self/smaps", errors="replace") as file:
            for span in re.findall(unchanged, file.read(), re.MULTILINE):
                start, end = (int(address, 16) for address in span)
                size = ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


def collapse(array: Array) -> None:
    """If the array is part of a mapped file, ask Linux to hold that part in huge pages.

    A stream over small pages misses the TLB every 4 KiB, which in a virtual machine costs a third
    of the bandwidth. The page cache keeps the huge pages, so only the first process waits for them.
    """
    if sys.platform == "linux":
        _advise_file(array, _MADV_COLLAPSE, _HUGE_PAGE)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps what lies between blocks in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _advise_file(array: Array, advice: int, page: int) -> None:
    """Give advice on the pages of a mapped file that an array touches. The system may refuse."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap):
        whole = np.frombuffer(owner, np.uint8)
        if not whole.flags.writeable:  # else the pages may hold changes that the file lacks
            start = array.ctypes.data - whole.ctypes.data
            skew = start % page
            with suppress(OSError):
                owner.madvise(advice, start - skew, round_up(array.nbytes + skew, page))
