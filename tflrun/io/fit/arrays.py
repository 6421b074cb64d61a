"""Fits an .npy array to an input: its axes first, and then its values."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.arrays import Npy
from tflrun.io.fit.axes import fit_axes
from tflrun.io.fit.source import Source
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_array
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array, Shape


class ArraySource(Source):
    """As a stream, the samples lie along the array's first axis."""

    def __init__(self, name: str, target: Target, array: Npy) -> None:
        super().__init__(name, target)
        self._array = array

    def read(self) -> Array:
        self._check_header((1, *self._array.shape), streaming=False)
        whole, target = self._array.read(), self.target
        if whole.dtype.kind == "S" and not whole.ndim and target.port.dtype == STRING:
            return fit_axes(as_strings(whole)[None], target)[0, ...]  # keeps trailing NULs
        return from_array(fit_axes(whole[None], target), target)[0, ...]

    def chunks(self, size: int) -> Iterator[Array]:
        self._check_header(self._array.shape, streaming=True)
        for rows in self._array.rows(size):
            yield from_array(fit_axes(rows, self.target, streaming=True), self.target)

    def count(self) -> int:
        shape = self._array.shape
        if not shape:
            raise InputError("it holds a scalar, which has no first axis to stream along")
        if 0 in shape[1:]:  # a few bytes could then claim to be an endless stream
            raise InputError(f"its samples are empty: it has shape {list(shape)}")
        return shape[0]

    def sample_bytes(self) -> int:
        return math.prod(self._array.shape[1:]) * self._array.dtype.itemsize

    def _check_header(self, shape: Shape, streaming: bool) -> None:
        """Refuse a shape that does not fit before any data is read or decompressed."""
        if self.target.options.dtype not in (None, held := self._array.dtype.name):
            self.target.note(f"the array holds {held}; --dtype applies only to raw files")
        try:
            placeholder = np.broadcast_to(False, shape)
        except ValueError as error:
            raise InputError(f"it is not a valid .npy file ({error})") from error
        fit_axes(placeholder, self.target, streaming)
