"""Converts values to an input's type. A conversion that could mean two things is refused."""

from __future__ import annotations

import sys

import numpy as np

from tflrun.errors import InputError
from tflrun.io.fit.target import Target
from tflrun.io.quantization import quantization_of, quantized
from tflrun.ir.types import FLOAT32, INT8, STRING, UINT8, Array

_MUCH_CLIPPED = 0.01  # the fraction of clipped values that gets a warning
# An int8 input with one of these real ranges was calibrated on pixels spread evenly over it.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))
_PRESET_MEAN_AND_STD = np.array(0, FLOAT32), np.array(255, FLOAT32)


def from_array(array: Array, target: Target) -> Array:
    """Convert an array of any type. It keeps its strides, so a transposed view is not copied."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    found, wanted = array.dtype, target.port.dtype
    if found.kind in "SU" and wanted == STRING:
        return _as_utf8(array).astype(STRING)
    if found.kind not in "biufc" or wanted == STRING or found.kind == "c" != wanted.kind:
        raise InputError(f"{target}, but the array holds {found}, which cannot be converted")
    if target.options.normalizes:
        return from_pixels(array, target)
    if found.kind == "f" and target.holds_reals:
        _warn_of_raw_pixels(array, target)
    if found == wanted:
        return array
    if found.kind in "iu" and wanted.kind == "f" and _may_be_pixels(array, target):
        return from_pixels(array, target)
    if found.kind in "fc" and (target.holds_reals or wanted.kind == "c"):
        how = "quantized" if quantization_of(target.port) else "converted"
        converted = from_reals(array, target)
    else:
        how, converted = "converted", _cast_exactly(array, target)
    target.note(f"{how} {found} to {wanted}")
    return converted


def from_pixels(pixels: Array, target: Target) -> Array:
    """Convert pixel values, which run from 0 to 255."""
    if target.holds_reals and (target.mean or target.std):
        mean, std = _mean_and_std(pixels, target)
        if not target.options.normalizes:
            listed = f"mean {_listed(target.mean)}, std {_listed(target.std)}"
            target.note(f"normalized as the model's metadata says: {listed}")
        return _normalized(pixels, mean, std, target)
    dtype = target.port.dtype
    if dtype == UINT8 or (dtype.kind in "iu" and dtype != INT8 and not target.holds_reals):
        return pixels.astype(dtype)
    if dtype == INT8 and target.holds_reals:
        low, high = target.real_range
        slack = (high - low) / 100
        if any(max(abs(low - start), abs(high - end)) <= slack for start, end in _PIXEL_RANGES):
            target.note(f"spread the pixels over its range, from {low:.3g} to {high:.3g}")
            return (pixels.astype(np.int16) - 128).astype(INT8)
    if target.preset and target.holds_reals:
        target.note(f"divided the pixels by 255, as for {target.preset.family}")
        return _normalized(pixels, *_PRESET_MEAN_AND_STD, target)
    raise InputError(
        f"{target}, but these are raw pixels, and the model does not say how it wants them"
        " normalized. Give --mean and --std as in training: for values from 0 to 1, --mean 0"
        " --std 255; from -1 to 1, --mean 127.5 --std 127.5; unchanged, --mean 0 --std 1"
    )


def normalization_of(target: Target) -> tuple[Array, Array]:
    """Return the mean and std that `from_pixels` gives a float input, with its notes and errors."""
    axes = zip(target.picture_axes or "", target.port.shape, strict=True)
    darkest = np.zeros([extent if axis == "c" else 1 for axis, extent in axes], UINT8)
    from_pixels(np.stack([darkest, darkest + 255]), target)
    return _mean_and_std(darkest, target) if target.mean or target.std else _PRESET_MEAN_AND_STD


def from_reals(real: Array, target: Target) -> Array:
    """Convert real values to the input's float type, or quantize them."""
    port = target.port
    if (quantization := quantization_of(port)) is None:
        with np.errstate(all="ignore"):
            converted = real.astype(port.dtype, copy=False)
        if converted.itemsize < real.itemsize and (np.isinf(converted) & np.isfinite(real)).any():
            raise InputError(f"{target}, but some values are too large for {port.dtype}")
        return converted
    if np.isnan(real).any():
        raise InputError(f"{target}, which cannot hold the NaN among these values")
    stored, clipped = quantized(real, port, quantization)
    if clipped > _MUCH_CLIPPED:
        low, high = target.real_range
        message = (
            f"{clipped:.0%} of the values were clipped: it holds {low:.4g} to {high:.4g},"
            f" but they run from {real.min():.4g} to {real.max():.4g}"
        )
        target.note(message, "warning", key="clipping")
    return stored


def _mean_and_std(pixels: Array, target: Target) -> tuple[Array, Array]:
    """Shape them to broadcast against the pixels, which are in the input's order of axes."""
    axes = target.picture_axes or "c"
    trailing = len(axes.partition("c")[2])
    channels = pixels.shape[-1 - trailing] if "c" in axes and pixels.ndim else 1
    if not {len(target.mean), len(target.std)} <= {0, 1, channels}:
        raise InputError(
            f"{target}, so --mean and --std each take one number"
            + (f", or {channels}" if channels > 1 else "")
        )
    mean, std = (
        np.array(numbers, FLOAT32).reshape((-1, *[1] * trailing) if numbers[1:] else ())
        for numbers in (target.mean or (0,), target.std or (1,))
    )
    return mean, std


def _normalized(pixels: Array, mean: Array, std: Array, target: Target) -> Array:
    """Compute (pixels - mean) / std, in the input's type."""
    quantization = quantization_of(target.port)
    if quantization and quantization.per_tensor and pixels.dtype == UINT8:
        # Quantizing each channel's 256 values and looking them up is several times as fast.
        channels = np.broadcast(mean, std)
        with np.errstate(all="ignore"):
            reals = (np.arange(256, dtype=FLOAT32) - mean[..., None]) / std[..., None]
        table, clipped = quantized(reals, target.port, quantization)
        if not clipped:  # or else the warning depends on the pixels
            starts = 256 * np.arange(channels.size, dtype=np.int32).reshape(channels.shape)
            return np.asarray(table.take(pixels + _along_rows(starts, pixels)))
    try:
        with np.errstate(all="ignore", over="raise"):
            real = pixels.astype(FLOAT32)
            real -= _along_rows(mean, pixels)
            real /= _along_rows(std, pixels)
    except FloatingPointError:
        raise InputError(f"{target}, but some normalized values are too large") from None
    return from_reals(real, target)


def _along_rows(values: Array, pixels: Array) -> Array:
    """Repeat the channels' values for a row of pixels: NumPy is slow to loop over three values."""
    return np.tile(values, (pixels.shape[-2], 1)) if values.ndim == 1 < pixels.ndim else values


def _as_utf8(text: Array) -> Array:
    if text.dtype.kind == "S":
        return text
    try:
        text.tobytes().decode(f"utf-32-{sys.byteorder[0]}e")  # NumPy trusts a file's code points
    except UnicodeError as error:
        raise InputError("the array's text is not valid Unicode") from error
    return np.char.encode(text)


def _cast_exactly(array: Array, target: Target) -> Array:
    found, wanted = array.dtype, target.port.dtype
    if {found, wanted} == {INT8, UINT8}:
        shift = "subtract 128" if wanted == INT8 else "add 128"
        raise InputError(
            f"{target}, but the array is {found}, whose values would mean something else. Give"
            f" real values as floats, or pixels with --mean and --std; if they were quantized for"
            f" a {found} model, {shift} and save them as {wanted}"
        )
    if wanted.kind == "f" and found.kind in "iu" and found.itemsize <= 2:
        raise InputError(
            f"{target}, but the array is {found}, which may be quantized or raw samples. Give"
            " real values as floats, or their scale with --mean and --std"
        )
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        back = converted.real.astype(found)
        same = np.array_equal(converted, array) and np.array_equal(back, array)
    if not same:
        raise InputError(
            f"{target}, which cannot hold these {found} values exactly: they run from"
            f" {array.min()} to {array.max()}. Round or rescale them, and save them as {wanted}"
        )
    return converted


def _may_be_pixels(integers: Array, target: Target) -> bool:
    if integers.dtype == UINT8:
        return True
    return (
        bool(target.picture_axes)
        and integers.min(initial=0) >= 0
        and 1 < integers.max(initial=0) < 256
    )


def _warn_of_raw_pixels(array: Array, target: Target) -> None:
    """Warn if floats look like raw pixels while the metadata asks for normalized ones."""
    mean, std = target.mean, target.std
    if std and min(std) > 16 and array.min(initial=0) >= 0 and array.max(initial=0) > 32:
        message = (
            "the values look like raw pixels, and are used as they are. To normalize them as the"
            f" model's metadata says, add --mean {_listed(mean)} --std {_listed(std)}"
        )
        target.note(message, "warning")


def _listed(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:g}" for number in numbers or (0,))
