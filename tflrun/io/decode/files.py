"""Chooses the decoder for a file by its first bytes. Only raw files go by their name."""

from __future__ import annotations

import io
import os
import re
import sys
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, TypeAlias

from tflrun.errors import InputError
from tflrun.io.decode.arrays import Npy, Raw
from tflrun.io.decode.reading import naming_errors, seekable

if TYPE_CHECKING:
    from tflrun.io.decode.pictures import Picture
    from tflrun.io.decode.sounds import Sound

Decoded: TypeAlias = "Npy | Raw | Picture | Sound"

STANDARD_INPUT = "-"
RAW_SUFFIXES = (".bin", ".raw", ".dat")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
SUFFIXES = (".npy", ".npz", *PICTURE_SUFFIXES, ".wav", *RAW_SUFFIXES)

_PICTURE = rb"\x89PNG\r\n|\xff\xd8\xff|BM.{4}\0{4}|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*"
_SOUND = rb"RIFF.{4}WAVE"


def decode(path: str, closing: ExitStack) -> dict[str, Decoded]:
    """Open an archive's arrays by name, or any other file's content under the empty name."""
    with naming_errors(display_name(path)):
        return _decode(path, closing)


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def _decode(path: str, closing: ExitStack) -> dict[str, Decoded]:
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
        if re.match(_PICTURE, head, re.DOTALL):
            from tflrun.io.decode.pictures import Picture

            return {"": Picture(seekable(file))}
        if re.match(_SOUND, head, re.DOTALL):
            from tflrun.io.decode.sounds import Sound

            return {"": Sound(seekable(file))}
    # nnfw numbers its files: input.0, input.1.
    if suffix in ("", *RAW_SUFFIXES) or suffix[1:].isdecimal():
        return {"": Raw(file)}
    if head.startswith(b"\x80"):
        raise InputError("it is a pickle, which is never loaded since it can run code")
    if suffix in SUFFIXES:
        raise InputError(f"it is not a {suffix} file, despite its name")
    raise InputError(f"its kind is not known. tflrun reads {', '.join(SUFFIXES)}")


def _open(path: str, closing: ExitStack) -> io.BufferedReader:
    if path == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("nothing is piped to it")
        # At Ctrl-C a thread may be blocked reading this, and closing it would wait for that thread.
        # So it stays open, as any pipe does, and is not sys.stdin, which Python closes at exit.
        return open(sys.stdin.fileno(), "rb", closefd=False)
    if os.path.isdir(path):
        raise InputError("it is a folder. To run on each file in it, add --stream")
    file = open(path, "rb")  # noqa: SIM115
    return closing.enter_context(file) if file.seekable() else file


def _members(file: IO[bytes], closing: ExitStack) -> dict[str, Decoded]:
    from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

    try:
        archive = closing.enter_context(ZipFile(file))
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        members = {name: closing.enter_context(archive.open(name)) for name in names}
    except Exception as error:  # zipfile and its codecs have no common exception
        raise InputError(f"it is not a whole .npz file ({error})") from error
    # With bzip2 or LZMA, zipfile does not bound how much one read decompresses.
    if any(archive.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED) for name in names):
        raise InputError("it is not compressed as NumPy does: save it with numpy.savez_compressed")
    if not members:
        raise InputError("the archive holds no .npy arrays")
    return {name.removesuffix(".npy"): Npy(member) for name, member in members.items()}
