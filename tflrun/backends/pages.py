"""Gets memory from the operating system, and gives it back."""

import mmap
from contextlib import suppress

import numpy as np

from tflrun.errors import BackendError
from tflrun.ir.types import Array

ALIGNMENT = 64
_HUGE_PAGE = 1 << 21


def allocate(size: int) -> Array:
    """Return aligned bytes with slack after them, since a dot product may overread its operand."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else ALIGNMENT
    try:
        if alignment == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            mapping = mmap.mmap(-1, size + 3 * alignment, mmap.MAP_PRIVATE)
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(mapping, np.uint8)
        else:
            block = np.zeros(size + alignment + ALIGNMENT, np.uint8)
    except (MemoryError, OSError, OverflowError) as error:
        raise BackendError(f"there is not enough memory for {size:,} bytes") from error
    return block[-block.ctypes.data % alignment :][:size]


def aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype)
    copy[:] = array
    return copy


def release(array: Array) -> None:
    """If the array is part of a mapped file, drop its pages. They come back when it is read."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        whole = np.frombuffer(owner, np.uint8)
        if not whole.flags.writeable:  # else the pages may hold changes that the file lacks
            start = array.ctypes.data - whole.ctypes.data
            skew = start % mmap.PAGESIZE
            with suppress(OSError):
                owner.madvise(mmap.MADV_DONTNEED, start - skew, array.nbytes + skew)
