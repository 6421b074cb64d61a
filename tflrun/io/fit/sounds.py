"""Fits a sound to an input that takes a waveform: windows, channels and sample values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.sounds import Sound
from tflrun.io.fit.source import Origin, Source
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_reals
from tflrun.ir.types import INT16, Array, ceil_div


class SoundSource(Source):
    """As a stream, the sound is cut into windows of the input's length."""

    is_series = True

    def __init__(self, name: str, target: Target, sound: Sound) -> None:
        super().__init__(name, target)
        self._sound = sound

    def read(self) -> Array:
        length, frames, rate = self._window(), self._sound.frames, self._sound.rate
        if frames > length:
            self.target.note(
                f"took the first {length / rate:.3g} s of {frames / rate:.3g} s;"
                " --stream runs on every window",
                "warning" if frames > 2 * length else "note",
                key="trimming",
            )
        return next(self.chunks(1))[0, ...]

    def chunks(self, size: int) -> Iterator[Array]:
        sound, target = self._sound, self.target
        length, (axis, channels) = self._window(), _waveform_axes(target)
        shape = [*target.port.shape[:axis], length, *target.port.shape[axis + 1 :]]
        for start in range(0, sound.frames, size * length):
            wave = sound.read(min(size * length, sound.frames - start))
            if channels != sound.channels:
                if channels != 1:
                    raise InputError(f"{target}, in {channels} channels, not {sound.channels}")
                target.note(f"mixed {sound.channels} channels into one")
                wave = wave.mean(axis=1, keepdims=True)
            if missing := -len(wave) % length:
                target.note("filled the end with silence")
                wave = np.pad(wave, [(0, missing), (0, 0)])
            wave = wave.reshape(-1, *shape)
            self.origins = [
                Origin(time=(start + i * length) / sound.rate) for i in range(len(wave))
            ]
            if target.holds_reals:
                yield from_reals(wave, target)
            else:
                yield np.rint(wave * 2**15).clip(-(2**15), 2**15 - 1).astype(INT16)

    def count(self) -> int:
        return ceil_div(self._sound.frames, self._window())

    def _window(self) -> int:
        """Return the number of frames in a window. Raise if the input cannot take this sound."""
        sound, target = self._sound, self.target
        length = target.port.shape_signature[_waveform_axes(target)[0]]
        if target.rate and target.rate != sound.rate:
            raise InputError(
                f"the model takes sound at {target.rate} Hz, but this is {sound.rate} Hz."
                f" Resample it: ffmpeg -i IN.wav -ar {target.rate} OUT.wav"
            )
        if not target.rate:
            if length not in (-1, sound.frames):
                raise InputError(
                    f"{target}, but the sound has {sound.frames} samples, and the model does not"
                    " say that it takes a waveform rather than features such as a spectrogram."
                    " If it does, give its sample rate with --rate"
                )
            target.note(f"the sound is {sound.rate} Hz; the model does not say what rate it takes")
        return sound.frames if length < 0 else length


def _waveform_axes(target: Target) -> tuple[int, int]:
    """Return the input's time axis and its number of channels."""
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
