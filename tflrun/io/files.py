"""Opens an input file as what its first bytes say it is, whatever its name says."""

from __future__ import annotations

import io
import os
import re
import sys
from contextlib import ExitStack
from typing import IO

from tflrun.errors import InputError
from tflrun.io.arrays import Npy
from tflrun.io.raw import Raw
from tflrun.io.source import Source, seekable

STANDARD_INPUT = "-"
RAW_SUFFIXES = (".bin", ".raw", ".dat")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
SUFFIXES = (".npy", ".npz", *PICTURE_SUFFIXES, ".wav", *RAW_SUFFIXES)

_PICTURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|BM.{4}\0{4}|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*", re.DOTALL
)
_SOUND = re.compile(rb"RIFF.{4}WAVE", re.DOTALL)


def open_sources(path: str, closing: ExitStack) -> dict[str, Source]:
    """An archive's arrays by name, or any other file's content under the empty name."""
    file = _open(path, closing)
    head = file.peek(12)[:12]
    suffix = os.path.splitext(path)[1].lower()
    if not head:
        raise InputError("it is empty")
    if head.startswith(b"\x93NUMPY"):
        return {"": Npy(file)}
    if suffix not in RAW_SUFFIXES:  # raw bytes may begin with anything
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            return _members(seekable(file), closing)
        if _PICTURE.match(head):
            from tflrun.io.pictures import Picture

            return {"": Picture(seekable(file))}
        if _SOUND.match(head):
            from tflrun.io.sounds import Sound

            return {"": Sound(seekable(file))}
    # nnfw numbers its files: input.0, input.1.
    if suffix in ("", *RAW_SUFFIXES) or suffix[1:].isdecimal():
        return {"": Raw(file)}
    if head.startswith(b"\x80"):
        raise InputError("it is a pickle, which is never loaded since it can run code")
    if suffix in SUFFIXES:
        raise InputError(f"it is not a {suffix} file inside")
    raise InputError(f"its kind is not known. These are: {', '.join(SUFFIXES)}")


def shown(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def _open(path: str, closing: ExitStack) -> io.BufferedReader:
    if path == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("nothing is piped to it")
        # Not sys.stdin, and never closed: at Ctrl-C, a reading thread may be blocked in it.
        return open(sys.stdin.fileno(), "rb", closefd=False)
    if os.path.isdir(path):
        raise InputError("it is a folder. To run on each file in it, add --stream")
    file = open(path, "rb")  # noqa: SIM115
    return closing.enter_context(file) if file.seekable() else file


def _members(file: IO[bytes], closing: ExitStack) -> dict[str, Source]:
    from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

    try:
        archive = closing.enter_context(ZipFile(file))
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        members = {name: closing.enter_context(archive.open(name)) for name in names}
    except Exception as error:  # zipfile and its codecs have no common error
        raise InputError(f"it is not a whole .npz file ({error})") from error
    # zipfile unpacks the other kinds with no bound on their size.
    if any(archive.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED) for name in names):
        raise InputError("it is not compressed as NumPy does: save it with numpy.savez_compressed")
    if not members:
        raise InputError("the archive holds no .npy arrays")
    return {name.removesuffix(".npy"): Npy(member) for name, member in members.items()}
