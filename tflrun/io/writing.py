"""Writes files whole or not at all."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from tflrun.atomic import whole_file
from tflrun.errors import InputError
from tflrun.ir.types import STRING, Array
from tflrun.log import warn

ARRAY_SUFFIXES = (".npz", ".npy")
_DEVICE_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended well."""
    with writing(path), _piped(path) if _is_stream(path) else whole_file(path) as file:
        yield file


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """An .npz of the arrays in order under their names, or an .npy of the only one."""
    check_destination(path, ARRAY_SUFFIXES, len(arrays))
    with replacing(path) as file:
        save_arrays(file, path, arrays)


def save_arrays(file: IO[bytes], path: Path, arrays: Mapping[str, Array]) -> None:
    """Into a file that is to become `path`."""
    for member, array in zip(array_files(file, path, list(arrays)), arrays.values(), strict=True):
        np.save(member, _storable(array), allow_pickle=False)


def check_destination(path: Path, suffixes: Sequence[str] = (), arrays: int = 1) -> None:
    """Refuses what could not be written, before any work goes into it."""
    suffix = path.suffix.lower()
    if suffixes and suffix not in suffixes:
        raise InputError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    if suffix == ".npy" and arrays != 1:
        raise InputError(f"an .npy file holds one array, not {arrays}: name an .npz file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")


def array_files(file: IO[bytes], path: Path, names: Sequence[str]) -> Iterator[IO[bytes]]:
    """Where to write each array in turn."""
    if path.suffix.lower() == ".npy":
        yield file
        return
    from zipfile import ZipFile

    with ZipFile(file, "w") as archive:
        for name in _member_names(names):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                yield member


def _is_stream(path: Path) -> bool:
    """A pipe, a device, or a name for an open file such as /dev/stdout: none may be replaced."""
    return path.exists() and (not path.is_file() or path.absolute().parent in _DEVICE_FOLDERS)


@contextmanager
def _piped(path: Path) -> Iterator[BinaryIO]:
    import shutil
    from tempfile import TemporaryFile

    with TemporaryFile() as file:
        yield file
        file.seek(0)
        with open(path, "ab") as stream:
            shutil.copyfileobj(file, stream)


def _member_names(names: Sequence[str]) -> list[str]:
    """Names come from the model: none may lead outside the folder that someone unzips into."""
    safe: dict[str, None] = {}
    for position, name in enumerate(names):
        name = re.sub(r"^/|^\w:(?=/)|(?<![^/])\.\.(?=/)|\\", "_", name[:1000])
        name = "".join(c if c.isprintable() else "_" for c in name)
        while name in safe:
            name = f"{name}_{position}"
        safe[name] = None
    return list(safe)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _storable(array: Array) -> Array:
    """Strings as NumPy's own, which need no pickle."""
    if array.dtype != STRING:
        return array
    if array.ndim and any(item.endswith(b"\0") for item in array.flat):
        warn("some strings end in NUL bytes, which a NumPy file drops; --json keeps them")
    return array.astype(np.bytes_)
