"""Chooses the decoder for a file by its first bytes. Raw and text files go by their name."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, TypeAlias

from tflrun.errors import InputError
from tflrun.io.decode.arrays import Npy, Raw
from tflrun.io.decode.reading import FileOrPipe, naming_errors, read_whole, seekable

if TYPE_CHECKING:
    from tflrun.io.decode.pictures import Picture
    from tflrun.io.decode.sounds import Sound
    from tflrun.io.decode.text import Text, Values
    from tflrun.io.decode.videos import Video

Decoded: TypeAlias = "Npy | Raw | Picture | Video | Sound | Text | Values"

STANDARD_INPUT = "-"
RAW_SUFFIXES = (".bin", ".raw", ".dat")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
SERIES_SUFFIXES = (*SOUND_SUFFIXES, *VIDEO_SUFFIXES, ".gif", ".tif", ".tiff")  # of several samples
TABLE_SUFFIXES, JSON_SUFFIXES = (".csv", ".tsv"), (".json", ".jsonl")
_TEXT_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".txt")
SUFFIXES = (
    *(".npy", ".npz", *PICTURE_SUFFIXES, *SOUND_SUFFIXES),
    *(*VIDEO_SUFFIXES, *_TEXT_SUFFIXES, *RAW_SUFFIXES),
)

_PICTURE = rb"\x89PNG\r\n|\xff\xd8\xff|BM.{4}\0{4}|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*"
_SOUND = rb"(RIFF|RF64).{4}WAVE|fLaC|OggS|ID3[\2-\4]\0"
_MP3_FRAME = rb"\xff[\xe2-\xff]"  # so short that it counts only in a file named .mp3
_PHOTO_IN_VIDEO_FORMAT = rb".{4}ftyp(hei[cx]|mif1|avif)"
# By FFmpeg's names.
_VIDEOS = {
    "mov": rb".{4}(ftyp|moov|wide|mdat)",
    "matroska": rb"\x1aE\xdf\xa3",
    "avi": rb"RIFF.{4}AVI ",
}
_LITERAL = r"""\s*([\[({"'].*|[-+]?[\d.][-+\d.,e\s]*|true|false)"""
_BUFFER_BYTES = 1 << 18  # most JPEGs then take one system call, and each call hands over the GIL
_LONGEST_NAME = 60  # characters of a literal that stand for it in messages


def decode(path: str, closing: ExitStack) -> Mapping[str, Decoded]:
    """Open an archive's arrays or an object's members by name, and anything else under ""."""
    with naming_errors(display_name(path)):
        return _decode(path, closing)


def decode_picture(path: str, closing: ExitStack) -> Picture | Video:
    """Open a file that is named as a picture. A phone's motion photo may really be a video."""
    file = _open(path, closing)
    if (content := _visual(file, _head(file), closing)) is None:
        raise InputError("it is not a picture, despite its name")
    return content


def is_literal(argument: str) -> bool:
    """Say whether an argument is a value, such as [0.5], rather than a file or a wildcard."""
    if not re.fullmatch(_LITERAL, argument, re.DOTALL) or os.path.exists(argument):
        return False
    return not argument.lower().endswith((*SUFFIXES, "*", "/"))


def display_name(path: str) -> str:
    if len(path) > _LONGEST_NAME and is_literal(path):
        return f"{path[:_LONGEST_NAME]}..."
    return "standard input" if path == STANDARD_INPUT else path


@contextmanager
def needing_video() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError("video needs PyAV: pip install 'tflrun[video]'") from error


def _decode(path: str, closing: ExitStack) -> Mapping[str, Decoded]:
    if is_literal(path):
        from tflrun.io.decode.text import read_json

        return read_json(path)
    file = _open(path, closing)
    head, suffix = _head(file), os.path.splitext(path)[1].lower()
    if head.startswith(b"\x93NUMPY"):
        return {"": Npy(file)}
    if suffix not in RAW_SUFFIXES:  # raw bytes may begin with anything
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            return _members(seekable(file), closing)
        if media := _visual(file, head, closing) or _sound(file, head, suffix):
            return {"": media}
    # nnfw numbers its files: input.0, input.1.
    if suffix in ("", *RAW_SUFFIXES) or suffix[1:].isdecimal():
        return {"": Raw(file)}
    if suffix in _TEXT_SUFFIXES:
        from tflrun.io.decode.documents import as_text
        from tflrun.io.decode.text import Text, read_json

        text = as_text(read_whole(file))
        return read_json(text, suffix == ".jsonl") if suffix in JSON_SUFFIXES else {"": Text(text)}
    if head.startswith(b"\x80"):
        raise InputError("it is a pickle, which is never loaded since it can run code")
    if suffix in SUFFIXES:
        raise InputError(f"it is not a {suffix} file, despite its name")
    raise InputError(f"its kind is not known. tflrun reads {', '.join(SUFFIXES)}")


def _head(file: io.BufferedReader) -> bytes:
    if not (head := file.peek(12)[:12]):
        raise InputError("it is empty")
    return head


def _sound(file: IO[bytes], head: bytes, suffix: str) -> Sound | None:
    if re.match(_SOUND, head, re.DOTALL) or (suffix == ".mp3" and re.match(_MP3_FRAME, head)):
        from tflrun.io.decode.sounds import Sound

        return Sound(seekable(file))
    return None


def _visual(file: IO[bytes], head: bytes, closing: ExitStack) -> Picture | Video | None:
    if re.match(_PICTURE, head, re.DOTALL):
        from tflrun.io.decode.pictures import Picture

        return Picture(seekable(file))
    if re.match(_PHOTO_IN_VIDEO_FORMAT, head, re.DOTALL):
        raise InputError("it is a HEIC or AVIF picture: save it as JPEG or PNG")
    for container, pattern in _VIDEOS.items():
        if re.match(pattern, head, re.DOTALL):
            with needing_video():
                from tflrun.io.decode.videos import Video
            return Video(seekable(file), container, closing)
    return None


def _open(path: str, closing: ExitStack) -> io.BufferedReader:
    if path == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("nothing is piped to it")
        # At Ctrl-C a thread may be blocked reading this, and closing it would wait for that thread.
        # So it stays open, as any pipe does, and is not sys.stdin, which Python closes at exit.
        return io.BufferedReader(FileOrPipe(sys.stdin.fileno(), closefd=False))
    try:
        file: io.BufferedReader = io.BufferedReader(FileOrPipe(path), _BUFFER_BYTES)
    except OSError:
        if os.path.isdir(path):
            raise InputError("it is a folder. To run on each file in it, add --stream") from None
        raise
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
