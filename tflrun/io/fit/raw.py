"""Fits a raw file to an input, which supplies the shape and type that the file does not record."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.arrays import Raw
from tflrun.io.fit.axes import fit_axes, stored_shape
from tflrun.io.fit.source import Source
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_array
from tflrun.io.shapes import has_only_free_batch, is_resizable, note_assumed_shape
from tflrun.ir.types import BOOL, STRING, UINT8, Array, DType

_FEWEST_JUDGED, _MOST_JUDGED = 8, 1 << 14  # nonzero values that the type check looks at


class RawSource(Source):
    """The elements are little-endian, of the type that --dtype gives or else of the input's."""

    def __init__(self, name: str, target: Target, raw: Raw) -> None:
        super().__init__(name, target)
        self._raw, self._type_checked = raw, False

    def read(self) -> Array:
        target, size = self.target, self._raw.size()
        shape, dtype = list(stored_shape(target, target.port.shape)), _raw_type(target)
        free = stored_shape(target, target.port.shape_signature)
        if free.count(-1) == 1 and (step := -math.prod(free) * dtype.itemsize):
            shape[free.index(-1)] = size // step or 1
        if size != math.prod(shape) * dtype.itemsize:
            raise InputError(_wrong_size(size, target))
        return self._fit(next(self._raw.rows(dtype, tuple(shape), 1, 1)))[0, ...]

    def chunks(self, size: int) -> Iterator[Array]:
        target = self.target
        if not has_only_free_batch(target.port):  # a stream's sample is a batch of one
            note_assumed_shape(target.port)
        shape = stored_shape(target, target.port.shape)
        yield from map(self._fit, self._raw.rows(_raw_type(target), shape, size, self.count()))

    def count(self) -> int | None:
        if self._raw.is_pipe:
            return None
        size, each = self._raw.size(), self.sample_bytes()
        if not each or size % each:
            raise InputError(_wrong_size(size, self.target))
        return size // each

    def sample_bytes(self) -> int:
        return math.prod(self.target.port.shape) * _raw_type(self.target).itemsize

    def _fit(self, samples: Array) -> Array:
        if samples.dtype == BOOL:
            samples = samples.view(np.uint8) != 0
        elif not (self._type_checked or self.target.options.dtype):
            self._check_type(samples, self.target)
        return from_array(fit_axes(samples, self.target), self.target)

    def _check_type(self, samples: Array, target: Target) -> None:
        """Warn or raise if the bytes seem to be of another type than the input's."""
        dtype, normalizes = samples.dtype, target.options.normalizes
        remedy = f"If they are 8-bit pixels, add --dtype uint8; if not, --dtype {dtype}"
        with np.errstate(invalid="ignore"):
            nonzero = samples[samples != 0]
        nonzero = np.ascontiguousarray(nonzero[:: len(nonzero) // _MOST_JUDGED + 1])
        # A stream may begin with black frames, which are zeros in any type.
        self._type_checked = len(nonzero) >= _FEWEST_JUDGED
        if dtype.kind == "f" and self._type_checked and _is_implausible(nonzero):
            message = f"the raw bytes do not look like {dtype} values. {remedy}"
            if normalizes:
                raise InputError(message)
            target.note(message, "warning")
        elif normalizes and dtype != UINT8:
            target.note(f"normalizing the raw bytes as {dtype} values. {remedy}", "warning")


def _is_implausible(floats: Array) -> bool:
    """Say whether nonzero floats look like bytes of another type.

    A float's top byte holds its exponent, so pixels or integers read as floats are mostly huge, NaN
    or tiny. Mid-grey pixels give ordinary magnitudes, but their top and bottom bytes are alike,
    since they are neighbours in the picture. In real floats those two bytes are unrelated.
    """
    with np.errstate(all="ignore"):
        largest, magnitude = np.finfo(floats.dtype).max, np.abs(floats)
        # Masks and missing values are written as infinity, the largest value, 1e30 or plain NaN.
        markers = np.array([np.inf, np.nan, largest, *10.0 ** np.arange(12, 39)], floats.dtype)
        bits = f"u{floats.itemsize}"
        marked = np.isin(magnitude.view(bits), markers.view(bits))
        magnitude = magnitude.astype(np.float64)
        huge, tiny = ~(magnitude < 1e12) & ~marked, magnitude < 1e-12
    octets = floats.view(np.uint8).reshape(len(floats), -1).astype(int)
    alike = np.abs(octets[:, 0] - octets[:, -1]) <= 8
    varied = len(np.unique(floats)) >= _FEWEST_JUDGED
    return bool(huge.mean() > 0.02 or tiny.mean() > 0.9 or (varied and alike.mean() > 0.7))


def _raw_type(target: Target) -> DType:
    if target.port.dtype == STRING:
        raise InputError(f"{target}, which raw bytes cannot fill: save the strings as .npy")
    return np.dtype(target.options.dtype or target.port.dtype).newbyteorder("<")


def _wrong_size(size: int, target: Target) -> str:
    count, dtype = math.prod(target.port.shape), _raw_type(target)
    each = count * dtype.itemsize
    remedy = "A raw file must hold exactly the input's bytes"
    if size and each and size % each == 0:
        remedy = f"If it holds {size // each} samples, add --stream"
    if not target.options.dtype and count and size % count == 0:
        remedy += "; if it holds another type, name it with --dtype"
    if is_resizable(target.port):
        remedy += f". That is for the shape {list(target.port.shape)}: give another with --shape"
    taken = f"{each} bytes as {dtype.name}" if target.options.dtype else f"{each} bytes"
    return f"{target}, which takes {taken}, but the file has {size}. {remedy}"
