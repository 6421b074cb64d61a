"""TensorFlow's speech features, which LiteRT has as custom operators. Both compute in float64."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import Expr
from tflrun.ir.functions import log, maximum, sqrt
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.layout import Layout
from tflrun.ir.types import FLOAT32, FLOAT64, Array, Shape
from tflrun.ir.view import View
from tflrun.limits import NUMPY_ELEMENT, check_tensor, spend
from tflrun.ops.fourier import real_fft
from tflrun.ops.operands import check_kind, mismatch_error
from tflrun.ops.registry import lowering, operation

_MIN_BAND_ENERGY = 1e-12  # keeps the logarithm of an empty band finite


class _Framing(NamedTuple):
    """How a sound is cut into frames of `size`, which are padded to `length` samples."""

    channels: int
    frames: int
    size: int
    stride: int
    length: int

    @property
    def shape(self) -> Shape:
        """The spectrogram's shape."""
        return self.channels, self.frames, self.length // 2 + 1

    @property
    def window(self) -> Array:
        return np.hanning(self.size + 1)[:-1]


def _framing(node: Node, sound: Array | View) -> _Framing:
    size, stride = _integer_options(node, "window_size", "stride")
    if size < 2 or stride < 1:
        raise ModelError(f"it needs window_size >= 2 and stride >= 1, but has {size} and {stride}")
    check_kind(node.input(0), "f")
    if sound.ndim != 2:
        raise mismatch_error(
            node, f"its input must be [samples, channels], but is {list(sound.shape)}"
        )
    length = 1 << (size - 1).bit_length()
    channels, count = sound.shape[1], max(0, 1 + (sound.shape[0] - size) // stride)
    check_tensor((channels, count, length), FLOAT64.itemsize)
    return _Framing(channels, count, size, stride, length)


@operation("AudioSpectrogram", custom=True)
def audio_spectrogram(node: Node, sound: Array) -> Array:
    """Turn [samples, channels] into [channels, frames, bins].

    Each frame is weighted by a periodic Hann window, and padded with zeros to a power of two.
    """
    channels, count, size, stride, length = framing = _framing(node, sound)
    if not channels * count:
        return np.empty(framing.shape, FLOAT32)
    spend(channels * count * length * NUMPY_ELEMENT)
    frames = sliding_window_view(sound.T, size, axis=1)[:, ::stride]
    spectrum = np.fft.rfft(frames * framing.window, length)
    power: Array = (spectrum.real**2 + spectrum.imag**2).astype(FLOAT32)
    return power if node.options.get("magnitude_squared") else np.sqrt(power)


@lowering("AudioSpectrogram")
def lower_audio_spectrogram(build: Builder, node: Node, sound: View) -> View:
    channels, count, size, stride, length = framing = _framing(node, sound)
    if not channels * count:
        return View.new(framing.shape, FLOAT32)
    (per_sample, per_channel), window = sound.layout.strides, View.of(framing.window)
    strides = (per_channel, per_sample * stride, per_sample)
    frames = View(sound.buffer, Layout((channels, count, size), strides, sound.layout.offset))

    def weighted(frame: Position, n: Index) -> Expr:
        return frames.get((*frame, n), 0).cast(FLOAT64) * window.get([n], 0)

    spectrum = real_fft(build, (channels, count), length, weighted)

    def element(at: Position) -> Expr:
        real, imag = spectrum(at[:2], at[2])
        power = (real * real + imag * imag).cast(FLOAT32)
        return power if node.options.get("magnitude_squared") else sqrt(power)

    return build.map(framing.shape, FLOAT32, element)


@operation("Mfcc", custom=True)
def mfcc(node: Node, power: Array, rate: Array) -> Array:
    """Turn squared magnitudes, [channels, frames, bins], into mel cepstral coefficients."""
    used, filters, cosines = _mfcc_weights(node, power, rate)
    spend((filters.size + cosines.size) * math.prod(power.shape[:2]))
    energies = np.sqrt(power[..., used].astype(FLOAT64)) @ filters
    return np.asarray(np.log(np.maximum(energies, _MIN_BAND_ENERGY)) @ cosines, FLOAT32)


@lowering("Mfcc")
def lower_mfcc(build: Builder, node: Node, power: View, rate: View) -> View:
    used, filters, cosines = _mfcc_weights(node, power, build.value(rate))
    within = power.slice(slice(None), slice(None), used)
    magnitudes = build.apply(lambda x: sqrt(x.cast(FLOAT64)), within)
    energies = build.matmul(magnitudes, View.of(filters.T), FLOAT64)
    logarithms = build.apply(lambda x: log(maximum(x, _MIN_BAND_ENERGY)), energies)
    cepstrum = build.matmul(logarithms, View.of(cosines.T), FLOAT64)
    return build.apply(lambda x: x.cast(FLOAT32), cepstrum)


def _mfcc_weights(node: Node, power: Array | View, rate: Array) -> tuple[slice, Array, Array]:
    """Check the operands, and return `_mel_filterbank` and the DCT as [band, coefficient]."""
    bands, count = _integer_options(node, "filterbank_channel_count", "dct_coefficient_count")
    if not 1 <= count <= bands:
        raise ModelError(f"it cannot take {count} coefficients from {bands} filterbank channels")
    check_kind(node.input(0), "f")
    if power.ndim != 3 or power.shape[2] < 2:
        raise mismatch_error(
            node, f"its input must be [channels, frames, bins], but is {list(power.shape)}"
        )
    if rate.size != 1 or rate.item() <= 0:
        raise mismatch_error(node, "its sample rate must be one positive number", 1)
    channels, frames, bins = power.shape
    for shape in ((bins, bands), (bands, count), (channels, frames, bands)):
        check_tensor(shape, FLOAT64.itemsize)
    spend(bands * (bins + count) * NUMPY_ELEMENT)
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * (np.pi / bands))
    return *_mel_filterbank(node, bins, rate.item(), bands), cosines * (2 / bands) ** 0.5


def _mel_filterbank(node: Node, bins: int, rate: int, bands: int) -> tuple[slice, Array]:
    """Return the bins within the frequency limits, and their weights as [bin, band].

    The bands are triangles, evenly spaced in mels. Each falls to zero at its neighbours' peaks.
    """
    low, high = _integer_options(node, "lower_frequency_limit", "upper_frequency_limit")
    if not 0 <= low < high:
        raise ModelError(f"{low} to {high} Hz is not a range of frequencies")
    hertz_per_bin = 0.5 * rate / (bins - 1)
    first, last = int(low / hertz_per_bin + 1.5), int(high / hertz_per_bin)
    if last >= bins:
        raise mismatch_error(
            node, f"its upper limit, {high} Hz, is over half the sample rate of {rate}", 1
        )
    used = np.arange(first, last + 1)
    edges, spacing = np.linspace(_mels(low), _mels(high), bands + 2, retstep=True)
    distances = np.abs(_mels(used * hertz_per_bin)[:, None] - edges[1:-1])
    return slice(first, last + 1), np.maximum(1 - distances / spacing, 0)


def _mels(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _integer_options(node: Node, *names: str) -> list[int]:
    """Read options as LiteRT does: a float is truncated, and an absent option is 0."""
    return [int(node.options.get(name, 0)) for name in names]
