"""Decodes WAV, FLAC, MP3 and Ogg with libsndfile, to floats from -1 to 1."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import soundfile

from tflrun.errors import InputError
from tflrun.io.decode.reading import bytes_left, read_whole
from tflrun.ir.types import Array, ceil_div
from tflrun.log import warn

_BLOCK_VALUES = 1 << 17
_LOUDEST = 2**31  # some programs write floats on the scale of integers
_UNKNOWN_FRAMES = 2**63 - 1
# A program that writes a WAV file to a pipe gives its size as 0, or as this or more.
_UNKNOWN_BYTES = 0x7FFF0000
_HEADER_BYTES = 1 << 16
_PCM, _EXTENSIBLE = 1, 0xFFFE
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
        self._file = _standard(file)
        with _decoding():
            self._opened = opened = _Sequential(self._file)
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
        # Without a header that gives the length, libsndfile stops at an estimate from the bit rate.
        if self._opened.format == "MP3" and bytes_left(self._file) > self._file.tell() / 100 + 4096:
            warn(
                f"an MP3 file has more data after {done / self.rate:.3f} s, where decoding ends."
                " If the sound is longer, convert it: ffmpeg -i IN.mp3 OUT.flac"
            )


def _standard(file: IO[bytes]) -> IO[bytes]:
    """Return the file, or a copy in memory if libsndfile would misread its WAV header.

    Some programs write no size, half a format id, or the bits that are used instead of stored.
    """
    head = file.read(_HEADER_BYTES)
    fixed, at = bytearray(head), head.find(b"fmt ") + 8
    if head.startswith(b"RIFF") and 8 <= at <= len(head) - 16:
        coding, channels, _, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", head, at)
        if coding == _PCM and channels * ceil_div(bits, 8) < frame_bytes <= 4 * channels:
            struct.pack_into("<H", fixed, at + 14, 8 * frame_bytes // channels)
        if coding == _EXTENSIBLE and head[at + 26 : at + 40] == bytes(14):
            fixed[at + 26 : at + 40] = _FORMAT_ID_END
        if (size := head.find(b"data", at) + 4) > at and head[size : size + 4] == bytes(4):
            fixed[size : size + 4] = b"\xff" * 4
    if fixed != head:
        return io.BytesIO(fixed + read_whole(file))
    file.seek(0)
    return file


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise InputError(f"the sound cannot be decoded ({error.error_string})") from error
