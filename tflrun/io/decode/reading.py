"""Reads bytes from files, pipes and archives, within the limit on an input's size."""

from __future__ import annotations

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO

from tflrun.errors import InputError
from tflrun.limits import check_limit, limit

_LARGEST_READ = 64 << 20


class FileOrPipe(io.FileIO):
    """A file that seeks only if it is a regular one. On Windows a pipe claims that it can."""

    def seekable(self) -> bool:
        return self._is_regular

    @cached_property
    def _is_regular(self) -> bool:
        return stat.S_ISREG(os.fstat(self.fileno()).st_mode)


def check_size(size: int) -> None:
    check_limit("input_bytes", size, "it takes {} bytes or more at once", InputError)


def seekable(file: IO[bytes]) -> IO[bytes]:
    """Return the file itself if it can seek. Otherwise read it into memory."""
    return file if file.seekable() else io.BytesIO(read_whole(file))


def read_whole(file: IO[bytes]) -> bytes:
    content = read_up_to(file, limit("input_bytes") + 1)
    check_size(len(content))
    return content


def bytes_left(file: IO[bytes]) -> int:
    start = file.tell()
    end = file.seek(0, io.SEEK_END)
    file.seek(start)
    return end - start


def read_up_to(file: IO[bytes], size: int) -> bytes:
    """Read at most `size` bytes. It reads in pieces, since a damaged header may claim any size."""
    pieces = []
    try:
        while size and (piece := file.read(min(size, _LARGEST_READ))):
            pieces.append(piece)
            size -= len(piece)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # an archive's codecs have no common exception
        raise InputError(f"it is damaged ({error})") from error
    return b"".join(pieces)


def map_up_to(file: IO[bytes], size: int) -> bytes | memoryview:
    """Map the next `size` bytes and load their pages. Read them where that is not possible."""
    if sys.platform == "linux":
        import mmap

        with suppress(OSError, ValueError):  # it is a pipe, in an archive, or too short
            handle, start = file.fileno(), file.tell()
            skipped = start % mmap.ALLOCATIONGRANULARITY
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            pages = mmap.mmap(handle, skipped + size, flags, mmap.PROT_READ, offset=start - skipped)
            file.seek(start + size)
            return memoryview(pages)[skipped:]
    return read_up_to(file, size)


@contextmanager
def naming_errors(file: str) -> Iterator[None]:
    """Put the file's name in any input error or OS error that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from error
