"""Fits a sound to an input that takes a waveform: channels, rate, windows and sample values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.reading import check_size
from tflrun.io.decode.sounds import Sound
from tflrun.io.fit.source import Origin, Source, in_groups
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_reals
from tflrun.ir.types import INT16, Array, ceil_div

_RESAMPLED_AT_ONCE = 1 << 17  # frames


class SoundSource(Source):
    """As a stream, the sound is cut into windows of the input's length, one hop apart."""

    is_series = True

    def __init__(self, name: str, target: Target, sound: Sound) -> None:
        super().__init__(name, target)
        self._sound, self._rate = sound, target.rate or sound.rate

    def read(self) -> Array:
        chunks = self.chunks(1)
        first, origins, length = next(chunks), self.origins, self._length()
        frames = self._frames()
        if length and (frames > length if frames else next(chunks, None) is not None):
            whole = f" of {frames / self._rate:.3g} s" if frames else ""
            self.target.note(
                f"took the first {length / self._rate:.3g} s{whole}; --stream runs on every window",
                "note" if frames and frames <= 2 * length else "warning",
                key="trimming",
            )
        self.origins = origins
        return first[0, ...]

    def chunks(self, size: int) -> Iterator[Array]:
        target, length, rate = self.target, self._length(), self._rate
        axis, shape = _waveform_axes(target)[0], target.port.shape
        windows = self._windows(length) if length else [(0, _joined(self._blocks()))]
        for group in in_groups(windows, size):
            self.origins = [
                Origin(time=start / rate, end=(start + len(wave)) / rate) for start, wave in group
            ]
            waves = np.stack([self._padded(wave, length) for _, wave in group])
            waves = waves.reshape(len(group), *shape[:axis], -1, *shape[axis + 1 :])
            if target.holds_reals:
                yield from_reals(waves, target)
            else:
                yield np.rint(waves * 2**15).clip(-(2**15), 2**15 - 1).astype(INT16)

    def count(self) -> int | None:
        length, frames = self._length(), self._frames()
        if not (length and frames):
            return None if length else 1
        hop = self._hop(length)
        return min(1 + ceil_div(max(frames - length, 0), hop), ceil_div(frames, hop))

    def _windows(self, length: int) -> Iterator[tuple[int, Array]]:
        """Yield each window's first frame and its samples, until one has reached the end."""
        hop = self._hop(length)
        # `held` begins at frame `offset`, and the windows so far cover the frames up to `covered`.
        held, offset, start, covered = None, 0, 0, 0
        for block in self._blocks():
            held = block if held is None else np.concatenate([held, block])
            while start + length <= offset + len(held):
                yield start, held[start - offset : start - offset + length]
                start, covered = start + hop, start + length
            used = min(start - offset, len(held))
            held, offset = held[used:], offset + used
        if held is not None and offset + len(held) > max(start, covered):
            yield start, held

    def _blocks(self) -> Iterator[Array]:
        """Yield the sound in pieces, with the input's channels and rate."""
        sound, target, channels = self._sound, self.target, _waveform_axes(self.target)[1]
        blocks = sound.blocks()
        if channels != sound.channels:
            if channels != 1:
                raise InputError(f"{target}, in {channels} channels, not {sound.channels}")
            target.note(f"mixed {sound.channels} channels into one")
            blocks = (block.mean(axis=1, keepdims=True) for block in blocks)
        if self._rate == sound.rate:
            return blocks
        target.note(f"resampled the sound from {sound.rate} Hz to {self._rate} Hz")
        return _resampled(blocks, sound.rate, self._rate, channels)

    def _padded(self, wave: Array, length: int) -> Array:
        if len(wave) >= length:
            return wave
        self.target.note("filled the end with silence")
        return np.pad(wave, [(0, length - len(wave)), (0, 0)])

    def _frames(self) -> int | None:
        """Return the sound's length at the input's rate, if it is known."""
        sound = self._sound
        return sound.frames and max(int(sound.frames * self._rate / sound.rate + 0.5), 1)

    def _hop(self, length: int) -> int:
        seconds = self.target.options.hop
        return length if seconds is None else max(round(seconds * self._rate), 1)

    def _length(self) -> int:
        """Return the frames in a window, or 0 for any number. Raise if the sound cannot be used."""
        sound, target = self._sound, self.target
        length = max(target.port.shape_signature[_waveform_axes(target)[0]], 0)
        if not target.rate:
            if length not in (0, sound.frames):
                held = f"has {sound.frames} samples" if sound.frames else "may have another length"
                raise InputError(
                    f"{target}, but the sound {held}, and the model does not say that it takes a"
                    " waveform rather than features such as a spectrogram."
                    " If it does, give its sample rate with --rate"
                )
            target.note(f"the sound is {sound.rate} Hz; the model does not say what rate it takes")
        if not length and target.options.hop:
            raise InputError(f"{target}, of any length: for --hop, give a window's with --shape")
        return length


def _resampled(blocks: Iterable[Array], rate: int, wanted: int, channels: int) -> Iterator[Array]:
    import soxr

    resampler, produced = soxr.ResampleStream(rate, wanted, channels), 0
    step = max(_RESAMPLED_AT_ONCE * rate // wanted, 1)
    for block in blocks:
        for start in range(0, len(block), step):
            yield (piece := resampler.resample_chunk(block[start : start + step]))
            produced += len(piece)
    rest = resampler.resample_chunk(np.empty((0, channels), np.float32), last=True)
    if not (produced or len(rest)):
        raise InputError(f"the sound is shorter than one sample at {wanted} Hz")
    yield rest


def _joined(blocks: Iterable[Array]) -> Array:
    pieces, size = [], 0
    for block in blocks:
        pieces.append(block)
        check_size(size := size + block.nbytes)
    return np.concatenate(pieces)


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
