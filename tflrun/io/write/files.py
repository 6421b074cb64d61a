"""Writes files atomically: whole or not at all."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, BinaryIO

import numpy as np

from tflrun.atomic import StrPath, whole_file
from tflrun.errors import InputError
from tflrun.ir.types import STRING, Array
from tflrun.log import warn

ARRAY_SUFFIXES = (".npz", ".npy")
_DEVICE_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block ends without an exception."""
    with (
        naming_write_errors(path),
        _spooled(path) if _is_stream(path) else whole_file(path) as file,
    ):
        yield file


def write_arrays(path: StrPath, arrays: Mapping[str, Array]) -> None:
    """Write an .npz with the arrays in order under their names, or an .npy with the only one."""
    check_destination(path, ARRAY_SUFFIXES, len(arrays))
    with replacing(path) as file:
        save_arrays(file, path, arrays)


def save_arrays(file: IO[bytes], path: StrPath, arrays: Mapping[str, Array]) -> None:
    """Write arrays to an open file, in the format of `path`'s suffix."""
    for member, array in zip(array_files(file, path, list(arrays)), arrays.values(), strict=True):
        np.save(member, _storable(array), allow_pickle=False)


def raw_bytes(arrays: Sequence[Array]) -> bytes:
    """Join the arrays' elements, little-endian and in C order."""
    if any(array.dtype == STRING for array in arrays):
        raise InputError("a raw file cannot hold strings")
    return b"".join(a.astype(a.dtype.newbyteorder("<"), copy=False).tobytes() for a in arrays)


def check_destination(path: StrPath, suffixes: Sequence[str] = (), arrays: int = 1) -> None:
    """Refuse a path that cannot be written, so that no work is wasted on it."""
    suffix, folder = suffix_of(path), os.path.dirname(path) or "."
    if suffixes and suffix not in suffixes:
        raise InputError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if suffix == ".npy" and arrays != 1:
        raise InputError(f"an .npy file holds one array, not {arrays}: name an .npz file")
    if not os.path.isdir(folder):
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if os.path.isdir(path):
        raise InputError(f"cannot write {path}: it is a folder")


def array_files(file: IO[bytes], path: StrPath, names: Sequence[str]) -> Iterator[IO[bytes]]:
    """Yield the file for each array in turn: an archive's member, or the .npy itself."""
    if suffix_of(path) == ".npy":
        yield file
        return
    from zipfile import ZipFile

    with ZipFile(file, "w") as archive:
        for name in _member_names(names):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                yield member


def suffix_of(path: StrPath) -> str:
    return os.path.splitext(path)[1].lower()


def _is_stream(path: StrPath) -> bool:
    """Say whether the path is a pipe, a device or an open file, which must not be replaced."""
    is_device = os.path.dirname(os.path.abspath(path)) in _DEVICE_FOLDERS
    return os.path.exists(path) and (is_device or not os.path.isfile(path))


@contextmanager
def _spooled(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a temporary file, which can seek, and then copy it to the stream."""
    import shutil
    from tempfile import TemporaryFile

    with TemporaryFile() as file:
        yield file
        file.seek(0)
        with open(path, "ab") as stream:
            shutil.copyfileobj(file, stream)


def _member_names(names: Sequence[str]) -> list[str]:
    """Make the model's names distinct, and unable to lead out of a folder when unzipped."""
    safe: dict[str, None] = {}
    for position, name in enumerate(names):
        name = re.sub(r"^/|^\w:(?=/)|(?<![^/])\.\.(?=/)|\\", "_", name[:1000])
        name = "".join(c if c.isprintable() else "_" for c in name)
        while name in safe:
            name = f"{name}_{position}"
        safe[name] = None
    return list(safe)


@contextmanager
def naming_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _storable(array: Array) -> Array:
    """Convert strings to NumPy's own type, which needs no pickle."""
    if array.dtype != STRING:
        return array
    if array.ndim and any(item.endswith(b"\0") for item in array.flat):
        warn("some strings end in NUL bytes, which a NumPy file drops; --json keeps them")
    return array.astype(np.bytes_)
