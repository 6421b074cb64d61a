"""What every kind of input file has in common."""

from __future__ import annotations

import io
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from tflrun.errors import InputError
from tflrun.io.target import Target
from tflrun.ir.types import Array
from tflrun.limits import check_limit, limit

_LARGEST_READ = 64 << 20


class Origin(NamedTuple):
    """Where a sample came from. `time` is the start of a sound's window, in seconds."""

    file: str | None = None
    frame: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        if self.frame is not None:
            return f"{self.file} frame {self.frame}"
        return f"{self.file}" if self.time is None else f"{self.file} at {self.time:.3f} s"


class Source(ABC):
    """The values for one input. It is read once: whole, or as a stream."""

    # Whether it is a series of windows or frames, and so gives several samples in a list of files.
    is_series = False

    @abstractmethod
    def read(self, target: Target) -> Array:
        """All of it, as one sample in the input's own shape and type."""

    def count(self, target: Target) -> int | None:
        """The samples in it as a stream. None if only its end will tell."""
        return 1

    def sample_bytes(self, target: Target) -> int:
        return target.nbytes

    def origin(self, target: Target, sample: int) -> Origin:
        """Where in the file that sample lies."""
        return Origin()

    def stacks(self, target: Target, size: int) -> Iterator[Array | Sequence[Array]]:
        """Its samples, `size` at a time along a new first axis. The last stack may be short."""
        yield self.read(target)[None]


def check_size(size: int) -> None:
    check_limit("input_bytes", size, "it takes {} bytes or more at once", InputError)


def seekable(file: IO[bytes]) -> IO[bytes]:
    """The file itself, or else all that a pipe holds."""
    if file.seekable():
        return file
    content = read_up_to(file, limit("input_bytes") + 1)
    check_size(len(content))
    return io.BytesIO(content)


def bytes_left(file: IO[bytes]) -> int:
    start = file.tell()
    end = file.seek(0, io.SEEK_END)
    file.seek(start)
    return end - start


def map_up_to(file: IO[bytes], size: int) -> bytes | memoryview:
    """As `read_up_to`, but with no copy where the system can map the bytes and load them now."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):  # it is a pipe, in an archive, or too short
            handle, start = file.fileno(), file.tell()
            skipped = start % mmap.ALLOCATIONGRANULARITY
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            pages = mmap.mmap(handle, skipped + size, flags, mmap.PROT_READ, offset=start - skipped)
            file.seek(start + size)
            return memoryview(pages)[skipped:]
    return read_up_to(file, size)


def read_up_to(file: IO[bytes], size: int) -> bytes:
    """In pieces, since a damaged header may claim any size."""
    pieces = []
    try:
        while size and (piece := file.read(min(size, _LARGEST_READ))):
            pieces.append(piece)
            size -= len(piece)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # an archive's codecs have no common error
        raise InputError(f"it is damaged ({error})") from error
    return b"".join(pieces)


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Names the file in whatever goes wrong with it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from error
