"""Decodes WAV files to floats from -1 to 1. Python's `wave` reads no float or extensible file."""

from __future__ import annotations

import io
import struct
from typing import IO

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.reading import bytes_left, check_size
from tflrun.ir.types import Array

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}  # bytes a sample
_LOUDEST = 2**31  # some programs write floats on the scale of integers


class Sound:
    """A WAV file. It has `frames` points in time, with a value for each of its `channels`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        header, size = _find_data(file)
        self._coding, self.channels, self.rate, _, frame = struct.unpack_from("<HHIIH", header)
        if self._coding == _EXTENSIBLE and len(header) >= 26:
            (self._coding,) = struct.unpack_from("<H", header, 24)
        self._width = frame // max(self.channels, 1)
        if self._width not in _WIDTHS.get(self._coding, ()) or not (self.rate and self.channels):
            raise InputError("it is neither PCM nor float. Convert it: ffmpeg -i IN.wav OUT.wav")
        self.frames = size // (self._width * self.channels)
        if not self.frames:
            raise InputError("the sound is empty")

    def read(self, frames: int) -> Array:
        """Return the next frames, as float32[frames, channels]."""
        check_size(frames * self.channels * max(self._width, 4))
        data = self._file.read(frames * self.channels * self._width)
        if self._coding == _FLOAT:
            sound = np.frombuffer(data, f"<f{self._width}")
            if not (np.abs(sound) <= _LOUDEST).all():
                raise InputError("the sound holds NaN, or values far beyond any loudness")
            return sound.astype(np.float32).reshape(frames, -1)
        # Every width becomes the top bytes of an int32. Only 8-bit samples are unsigned.
        samples = np.frombuffer(data, np.uint8).reshape(-1, self._width)
        wide = np.zeros((len(samples), 4), np.uint8)
        wide[:, 4 - self._width :] = samples ^ 0x80 if self._width == 1 else samples
        return np.asarray(wide.view("<i4") / 2**31, np.float32).reshape(frames, -1)


def _find_data(file: IO[bytes]) -> tuple[bytes, int]:
    """Seek to the first sample. Return the format chunk, and the samples' size in bytes."""
    end = file.tell() + bytes_left(file)
    file.seek(12, io.SEEK_CUR)
    header = b""
    while len(chunk := file.read(8)) == 8:
        name, size = struct.unpack("<4sI", chunk)
        left = end - file.tell()
        if name == b"data" and len(header) >= 16:
            if size in (0, 0xFFFFFFFF) or size >= 0x7FFF0000 > left:
                return header, left  # written to a pipe, before its length was known
            if size > left:
                break
            return header, size
        if name == b"fmt ":
            header = file.read(min(size + size % 2, left))
        else:
            file.seek(size + size % 2, io.SEEK_CUR)
    raise InputError("it is not a whole WAV file")
