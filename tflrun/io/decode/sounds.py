"""Decodes WAV, FLAC, MP3 and Ogg with libsndfile, to floats from -1 to 1."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import soundfile

from tflrun.errors import InputError
from tflrun.io.decode.reading import read_whole
from tflrun.ir.types import Array

_BLOCK_VALUES = 1 << 17
_LOUDEST = 2**31  # some programs write floats on the scale of integers
_UNKNOWN_FRAMES = 2**63 - 1
# A program that writes a WAV file to a pipe gives its size as 0, or as this or more.
_UNKNOWN_BYTES = 0x7FFF0000
_HEADER_BYTES = 1 << 16
_FORMAT_ID = re.compile(rb"(fmt .{4}\xfe\xff.{24})\0{14}", re.DOTALL)
_FORMAT_ID_END = bytes.fromhex("000000001000800000aa00389b71")


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    """Stops soundfile from seeking after each read, which garbles an MP3's next samples."""

    def seekable(self) -> bool:
        return False


class Sound:
    """It has `frames` points in time, with a value for each of its `channels`.

    `frames` is None where the header has only an estimate or nothing.
    """

    def __init__(self, file: IO[bytes]) -> None:
        with _decoding():
            self._opened = opened = _open(file)
        # libsndfile reads what there is of a truncated WAV file, and only logs that.
        short = re.search(r"^data : (\d+) \(should be", opened.extra_info, re.MULTILINE)
        if short and int(short[1]) < _UNKNOWN_BYTES:
            raise InputError("it is not a whole WAV file")
        if not opened.frames:
            raise InputError("the sound is empty")
        self.rate: int = opened.samplerate
        self.channels: int = opened.channels
        exact = opened.format != "MP3" and opened.frames != _UNKNOWN_FRAMES
        self.frames: int | None = opened.frames if exact else None

    def blocks(self) -> Iterator[Array]:
        """Yield the sound in pieces, as float32[frames, channels]."""
        done = 0
        while True:
            with _decoding():
                block = self._opened.read(_BLOCK_VALUES // self.channels, always_2d=True)
            if not len(block):
                break
            if not (np.abs(block) <= _LOUDEST).all():
                raise InputError("the sound holds NaN, or values far beyond any loudness")
            done += len(block)
            yield block.astype(np.float32)
        if done < (self.frames or 1):
            raise InputError(f"it is cut short, after {done / self.rate:.3f} s")


def _open(file: IO[bytes]) -> _Sequential:
    """Open a sound. A WAV header with no size or with half a format id is completed in memory."""
    head = file.read(_HEADER_BYTES)
    complete = head
    if head.startswith(b"RIFF"):
        before, chunk, after = head.partition(b"data")
        if after.startswith(bytes(4)):
            complete = before + chunk + b"\xff" * 4 + after[4:]
        complete = _FORMAT_ID.sub(lambda found: found[1] + _FORMAT_ID_END, complete, 1)
    if complete != head:
        return _Sequential(io.BytesIO(complete + read_whole(file)))
    file.seek(0)
    return _Sequential(file)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise InputError(f"the sound cannot be decoded ({error.error_string})") from error
