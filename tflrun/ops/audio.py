"""TensorFlow's speech features, which LiteRT has as custom operators. Both compute in float64."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tflrun.errors import ModelError
from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT32, FLOAT64, Array
from tflrun.limits import NUMPY_ELEMENT, check_tensor, spend
from tflrun.ops.operands import check_kind, mismatch_error
from tflrun.ops.registry import operation

_MIN_BAND_ENERGY = 1e-12  # keeps the logarithm of an empty band finite


@operation("AudioSpectrogram", custom=True)
def audio_spectrogram(node: Node, sound: Array) -> Array:
    """Turn [samples, channels] into [channels, frames, bins].

    Each frame is weighted by a periodic Hann window, and padded with zeros to a power of two.
    """
    size, stride = _integer_options(node, "window_size", "stride")
    if size < 2 or stride < 1:
        raise ModelError(f"it needs window_size >= 2 and stride >= 1, but has {size} and {stride}")
    check_kind(node.input(0), "f")
    if sound.ndim != 2:
        raise mismatch_error(
            node, f"its input must be [samples, channels], but is {list(sound.shape)}"
        )
    length = 1 << (size - 1).bit_length()
    channels, count = sound.shape[1], max(0, 1 + (len(sound) - size) // stride)
    if not channels * count:
        return np.empty((channels, count, length // 2 + 1), FLOAT32)
    check_tensor((channels, count, length), FLOAT64.itemsize)
    spend(channels * count * length * NUMPY_ELEMENT)
    frames = sliding_window_view(sound.T, size, axis=1)[:, ::stride]
    spectrum = np.fft.rfft(frames * np.hanning(size + 1)[:-1], length)
    power: Array = (spectrum.real**2 + spectrum.imag**2).astype(FLOAT32)
    return power if node.options.get("magnitude_squared") else np.sqrt(power)


@operation("Mfcc", custom=True)
def mfcc(node: Node, power: Array, rate: Array) -> Array:
    """Turn squared magnitudes, [channels, frames, bins], into mel cepstral coefficients."""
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
    spend(bands * (bins + count) * (channels * frames + NUMPY_ELEMENT))

    used, filters = _mel_filterbank(node, bins, rate.item(), bands)
    energies = np.sqrt(power[..., used].astype(FLOAT64)) @ filters
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * (np.pi / bands))
    cepstrum = np.log(np.maximum(energies, _MIN_BAND_ENERGY)) @ cosines
    return np.asarray(cepstrum * (2 / bands) ** 0.5, FLOAT32)


def _mel_filterbank(node: Node, bins: int, rate: int, bands: int) -> tuple[Array, Array]:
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
    return used, np.maximum(1 - distances / spacing, 0)


def _mels(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _integer_options(node: Node, *names: str) -> list[int]:
    """Read options as LiteRT does: a float is truncated, and an absent option is 0."""
    return [int(node.options.get(name, 0)) for name in names]
