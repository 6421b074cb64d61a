"""Opens a model's file, and identifies its content for the caches."""

from __future__ import annotations

import hashlib
import mmap
import os
import stat
import time
from copy import copy
from typing import TypeAlias

import numpy as np

from tflrun.errors import InputError, ModelError
from tflrun.ir.types import Array

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

# A mapped file must not change while it is in use, so one that is quick to read is read.
_SMALLEST_MAPPED = 4 << 20
# How coarse a file system's clock may be, if its time stamps have fractions of a second, or not.
_FINE_TICK_NS, _COARSE_TICK_NS = 50_000_000, 2_000_000_000


class ModelFile:
    """The bytes of a model, and the folder that they came from, if any.

    `content` is all that constants may lie in. That is more than `flatbuffer` only where a bundle
    keeps the model's `weights` in a section of their own.
    """

    def __init__(self, source: Source) -> None:
        self.folder: str | None = None
        self._identity: str | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self.content = memoryview(bytes(source))
        elif isinstance(source, str | os.PathLike):
            try:
                self.content, self._identity = read_file(source)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                raise InputError(f"cannot read {os.fspath(source)}: {cause}") from error
            self.folder = os.path.dirname(os.path.abspath(source))
        else:
            raise InputError(f"a model is a path or bytes, not {type(source).__name__}")
        self.bytes = np.frombuffer(self.content, np.uint8)
        self._address = self.bytes.ctypes.data
        self.flatbuffer = self.content
        self.weights: memoryview | None = None
        self.checksum: int | None = None  # the flatbuffer's CRC-32, if its bundle has one
        self._place = ""

    def part(self, model: range, weights: range | None, checksum: int | None) -> ModelFile:
        """Return the model that lies in this span of a bundle. Nothing is copied."""
        spans = [model] if weights is None else [model, weights]
        start, end = min(span.start for span in spans), max(span.stop for span in spans)
        part = copy(self)
        part.folder, part.checksum, part._place = None, checksum, f" {spans}"
        part.content, part.bytes = self.content[start:end], self.bytes[start:end]
        part._address = self._address + start
        part.flatbuffer = self.content[model.start : model.stop]
        part.weights = None if weights is None else self.content[weights.start : weights.stop]
        return part

    @property
    def identity(self) -> str:
        """Text that differs for any other content."""
        if self._identity is None:
            self._identity = hashlib.sha256(self.content).hexdigest()
        return self._identity + self._place

    def offset_of(self, array: Array) -> int | None:
        """Return where a contiguous array lies in the file, or None if it is other memory."""
        offset = array.ctypes.data - self._address
        inside = 0 <= offset <= len(self.content) - array.nbytes
        return offset if inside and array.flags.c_contiguous else None


def check_crc(content: memoryview, checksum: int | None) -> None:
    if checksum is not None:
        import zlib

        if zlib.crc32(content) != checksum:
            raise ModelError("the bundle is damaged: a member does not match its checksum")


def read_file(path: str | os.PathLike[str]) -> tuple[memoryview, str | None]:
    """Return a file's bytes and, for a large file, an identity that saves hashing them."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size >= _SMALLEST_MAPPED:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return memoryview(mapped), _identity(status, path)
        # A device may never end.
        return memoryview(b"" if stat.S_ISCHR(status.st_mode) else file.read()), None


def _identity(status: os.stat_result, path: str | os.PathLike[str]) -> str | None:
    """Identify a file by its inode and change time, which POSIX lets no program set back.

    A file that changed within the last clock tick could change again and keep that time.
    """
    changed = status.st_ctime_ns
    tick = _FINE_TICK_NS if changed % 10**9 else _COARSE_TICK_NS
    if os.name != "posix" or time.time_ns() - changed < tick:
        return None
    place = f"{os.path.realpath(path)} {status.st_dev} {status.st_ino}"
    return f"{place} {status.st_size} {status.st_mtime_ns} {changed}"
