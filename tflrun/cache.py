"""The cache on disk, of plans, code and packed weights.

It only ever saves time: an entry that is missing, damaged or not to be trusted is a miss.
"""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, BinaryIO

from tflrun.limits import limit
from tflrun.log import warn

if TYPE_CHECKING:
    from tflrun.ir.types import Array

_SUFFIX = ".code"
_DIGEST_BYTES = hashlib.sha256().digest_size
_CHUNK_BYTES = 1 << 19  # an array is read and summed in parts that stay in the processor's cache
# Linux backs a larger write with large pages, which are far slower to get in a virtual machine.
_WRITE_BYTES = 1 << 16
_DRAFT_SECONDS = 600  # a younger draft may be one that another process is about to rename
# A link could lead to any file of this user's, and opening a pipe would block.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_room: dict[str, int] = {}  # by root: what this process may add before it checks the size again


class StaleExecutable(Exception):
    """An executable refers to code or weights that have left the cache."""


def cache_root() -> str:
    if chosen := os.environ.get("TFLRUN_CACHE_DIR"):
        return chosen
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    else:
        usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        base = os.environ.get("XDG_CACHE_HOME") or usual
    return os.path.join(os.path.expanduser(base), "tflrun")


def cache_key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()


def kernel_folder() -> str:
    """Return the folder of OpenCL templates: inside the package in a wheel, else beside it."""
    package = os.path.dirname(__file__)
    inside = os.path.join(package, "cl_kernels")
    return inside if os.path.isdir(inside) else os.path.join(package, os.pardir, "cl_kernels")


@cache
def source_files() -> dict[str, os.DirEntry[str]]:
    """Return tflrun's source files, by their names within the package, such as "ir/expr.py"."""

    def found(folder: str, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        for entry in os.scandir(folder):
            if entry.name.endswith((".py", ".ll", ".cl")):
                yield prefix + entry.name, entry
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from found(entry.path, f"{prefix}{entry.name}/")

    return dict([*found(os.path.dirname(__file__), ""), *found(kernel_folder(), "cl_kernels/")])


@cache
def installation_key() -> str:
    """Return a key that changes when any of tflrun's source files does. It reads none of them."""
    files = ((entry.path, entry.stat()) for entry in source_files().values())
    return cache_key(*sorted(f"{p} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for p, s in files))


class DiskCache:
    """One kind of entry. Each is a file: a checksum of its key and content, then the content."""

    def __init__(self, kind: str) -> None:
        self._root = cache_root()
        self._folder = os.path.join(self._root, kind)

    def get(self, key: str) -> bytes | None:
        with suppress(OSError), self._open(key) as file:
            checksum, content = file.read(_DIGEST_BYTES), file.read()
            if checksum == _checksum(key, content):
                return content
        return None

    def put(self, key: str, content: bytes) -> None:
        self._write(key, memoryview(content), lambda: _checksum(key, content))

    def get_array(self, key: str, into: Array) -> bool:
        """Fill an array of bytes from an entry of `put_array`, and return whether it was intact."""

        def filled(file: BinaryIO) -> Iterator[Array]:
            for chunk in _chunks(into):
                if file.readinto(chunk) != chunk.size:  # type: ignore[attr-defined]
                    raise OSError("truncated")
                yield chunk

        with suppress(OSError), self._open(key) as file:
            return file.read(_DIGEST_BYTES) == _array_checksum(key, filled(file))
        return False

    def put_array(self, key: str, array: Array) -> None:
        """Store a large array of bytes, whose size is a multiple of 64."""
        self._write(key, array.data, lambda: _array_checksum(key, _chunks(array)))

    def _open(self, key: str) -> BinaryIO:
        """Entries become native code, so one that another user could have written is refused."""
        descriptor = os.open(
            self._path(key), os.O_RDONLY | getattr(os, "O_BINARY", 0) | _OPEN_FLAGS
        )
        status = os.fstat(descriptor)
        trusted = stat.S_ISREG(status.st_mode) and status.st_size <= limit("cache_bytes")
        if sys.platform != "win32":
            trusted = trusted and status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if not trusted:
            os.close(descriptor)
            raise OSError("not this user's own file")
        return open(descriptor, "rb")

    def _write(self, key: str, content: memoryview, checksum: Callable[[], bytes]) -> None:
        from tflrun.atomic import whole_file

        size = _DIGEST_BYTES + content.nbytes
        if size > limit("cache_bytes") // 2:  # it would push out nearly everything else
            return
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            with whole_file(self._path(key), 0o600) as file:
                file.write(checksum())
                for start in range(0, content.nbytes, _WRITE_BYTES):
                    file.write(content[start : start + _WRITE_BYTES])
            _room[self._root] = _room.get(self._root, 0) - size
            if _room[self._root] < 0:
                _trim(self._root)
        except OSError as error:
            _note_once(self._root, error.strerror)

    def _path(self, key: str) -> str:
        return os.path.join(self._folder, key + _SUFFIX)


def _trim(root: str) -> None:
    """Delete the entries that were used longest ago, until a sixteenth of the limit is free."""
    from tflrun.atomic import DRAFT_SUFFIX

    _room[root] = room = limit("cache_bytes") // 16
    entries = []
    for folder in os.scandir(root):
        with suppress(OSError):  # not a folder, or not ours to read
            for entry in () if folder.is_symlink() else os.scandir(folder):
                if entry.name.endswith((_SUFFIX, DRAFT_SUFFIX)):
                    with suppress(FileNotFoundError):  # another process is trimming too
                        status = entry.stat(follow_symlinks=False)
                        used = max(status.st_atime, status.st_mtime)
                        if entry.name.endswith(_SUFFIX) or used < time.time() - _DRAFT_SECONDS:
                            entries.append((used, status.st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > limit("cache_bytes") - room:
            with suppress(OSError):
                os.unlink(path)


def _checksum(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()


def _chunks(array: Array) -> Iterator[Array]:
    return (array[start : start + _CHUNK_BYTES] for start in range(0, array.size, _CHUNK_BYTES))


def _array_checksum(key: str, chunks: Iterator[Array]) -> bytes:
    """Hash the sums of each page's 64-bit words, and the sums of each word over the pages.

    SHA-256 of all the weights would take longer than packing them again. The sums take a tenth of
    that time, and notice a changed word, a moved word and a moved page.
    """
    digest = hashlib.sha256(key.encode())
    for chunk in chunks:
        whole = chunk.size - chunk.size % 4096
        pages = chunk[:whole].view("<u8").reshape(-1, 512)
        for part in (pages.sum(axis=0), pages.sum(axis=1), chunk[whole:]):
            digest.update(part.data)
    return digest.digest()


@cache
def _note_once(root: str, reason: str | None) -> None:
    advice = "so kernels will be compiled again; TFLRUN_CACHE_DIR moves it"
    warn(f"cannot write the cache {root} ({reason}), {advice}")
