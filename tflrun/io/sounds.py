"""WAV sounds, as waveforms from -1 to 1. The standard `wave` reads no float or extensible file."""

from __future__ import annotations

import io
import logging
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from tflrun.errors import InputError
from tflrun.io.conversion import from_reals
from tflrun.io.source import Origin, Source, bytes_left, check_size
from tflrun.io.target import Target
from tflrun.ir.types import INT16, Array, ceil_div

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}  # bytes a sample
_LOUDEST = 2**31  # some programs write floats on the scale of integers


class Sound(Source):
    """As a stream, it is cut into windows of the input's length."""

    is_series = True

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        header, size = _find_data(file)
        self._coding, self._channels, self._rate, _, frame = struct.unpack_from("<HHIIH", header)
        if self._coding == _EXTENSIBLE and len(header) >= 26:
            (self._coding,) = struct.unpack_from("<H", header, 24)
        self._width = frame // max(self._channels, 1)
        if self._width not in _WIDTHS.get(self._coding, ()) or not (self._rate and self._channels):
            raise InputError("it is neither PCM nor float. Convert it: ffmpeg -i IN.wav OUT.wav")
        self._frames = size // (self._width * self._channels)
        if not self._frames:
            raise InputError("the sound is empty")

    def read(self, target: Target) -> Array:
        length = self._window(target)
        if self._frames > length:
            target.note(
                f"took the first {length / self._rate:.3g} s of {self._frames / self._rate:.3g} s;"
                " --stream runs on every window",
                logging.WARNING if self._frames > 2 * length else logging.INFO,
                once_for="trimming",
            )
        return next(self.stacks(target, 1))[0, ...]

    def count(self, target: Target) -> int:
        return ceil_div(self._frames, self._window(target))

    def origin(self, target: Target, sample: int) -> Origin:
        return Origin(time=sample * self._window(target) / self._rate)

    def stacks(self, target: Target, size: int) -> Iterator[Array]:
        length, (axis, channels) = self._window(target), _waveform_axes(target)
        shape = [*target.port.shape[:axis], length, *target.port.shape[axis + 1 :]]
        for start in range(0, self._frames, size * length):
            sound = self._decode(min(size * length, self._frames - start))
            if channels != self._channels:
                if channels != 1:
                    raise InputError(f"{target}, in {channels} channels, not {self._channels}")
                target.note(f"mixed {self._channels} channels into one")
                sound = sound.mean(axis=1, keepdims=True)
            if missing := -len(sound) % length:
                target.note("filled the end with silence")
                sound = np.pad(sound, [(0, missing), (0, 0)])
            sound = sound.reshape(-1, *shape)
            if target.holds_reals:
                yield from_reals(sound, target)
            else:
                yield np.rint(sound * 2**15).clip(-(2**15), 2**15 - 1).astype(INT16)

    def _window(self, target: Target) -> int:
        """The frames in one sample, if the input takes such a sound at all."""
        length = target.port.shape_signature[_waveform_axes(target)[0]]
        rate = target.reading.rate or target.metadata.sample_rate
        if rate and rate != self._rate:
            raise InputError(
                f"the model takes sound at {rate} Hz, but this is {self._rate} Hz."
                f" Resample it: ffmpeg -i IN.wav -ar {rate} OUT.wav"
            )
        if not rate:
            if length not in (-1, self._frames):
                raise InputError(
                    f"{target}, but the sound has {self._frames} samples, and the model does not"
                    " say that it takes a waveform rather than features such as a spectrogram."
                    " If it does, give its sample rate with --rate"
                )
            target.note(f"the sound is {self._rate} Hz; the model does not say what rate it takes")
        return self._frames if length < 0 else length

    def _decode(self, frames: int) -> Array:
        check_size(frames * self._channels * max(self._width, 4))
        data = self._file.read(frames * self._channels * self._width)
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


def _waveform_axes(target: Target) -> tuple[int, int]:
    """The axis of time, and the number of channels that follow it."""
    if not target.port.has_rank:
        raise InputError(f"{target}, of unknown rank. Give its shape, such as --shape 1,16000")
    shape, free = target.port.shape, target.port.shape_signature
    long = [axis for axis, n in enumerate(free) if n > 2]
    long = long or [axis for axis, n in enumerate(free) if n < 0]
    usable = target.holds_reals or target.port.dtype == INT16
    if not (usable and long and 0 not in shape) or max(shape[: long[-1]], default=1) > 1:
        raise InputError(
            f"{target}, which is not a waveform. Compute the features that the model was trained"
            " on, and give them as an array"
        )
    return long[-1], int(np.prod(shape[long[-1] + 1 :]))


def _find_data(file: IO[bytes]) -> tuple[bytes, int]:
    """The format chunk and the size of the samples, with the file left at the first."""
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
