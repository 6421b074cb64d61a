"""Fits values that were written as text, and so have no type and often no shape, to an input."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.text import Text, Values, read_table
from tflrun.io.fit.axes import fit_axes, stored_shape
from tflrun.io.fit.source import Source
from tflrun.io.fit.target import Target
from tflrun.io.fit.tokens import tokenized
from tflrun.io.fit.values import from_array, from_reals
from tflrun.io.quantization import quantization_of
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array


class TextSource(Source):
    """As a stream, a sample is a table's row, a line of prose, or an element of a list."""

    def __init__(self, name: str, target: Target, content: Text | Values) -> None:
        super().__init__(name, target)
        self._content, self._samples = content, list[Array]()

    def read(self) -> Array:
        return self._fit(self._array(streaming=False)[None], streaming=False)[0, ...]

    def chunks(self, size: int) -> Iterator[Array]:
        for start in range(0, self.count(), size):
            yield self._fit(self._array(streaming=True)[start : start + size], streaming=True)

    def count(self) -> int:
        if not (array := self._array(streaming=True)).ndim:
            raise InputError("it is one value, which has no first axis to stream along")
        return len(array)

    def sample_bytes(self) -> int:
        # Texts differ in length, so where the input's is free they cannot share a chunk.
        free = self.target.vocabulary and -1 in self.target.port.shape_signature[1:]
        return 1 << 30 if free else self.target.nbytes

    def _array(self, streaming: bool) -> Array:
        if isinstance(self._content, Text):
            text = self._content.text
            if not self.target.takes_text:
                array = read_table(text)
            elif streaming:
                array = np.array([line for line in text.split("\n") if line.strip()], object)
            else:
                array = np.array(text.rstrip("\n"), object)
            self._content = Values(array)
        return self._content.array

    def _fit(self, samples: Array, streaming: bool) -> Array:
        target = self.target
        if samples.dtype == object and target.vocabulary:
            samples = tokenized(samples, target)
        samples = fit_axes(_reshaped(samples, target), target, streaming)
        if samples.dtype != object:
            return _converted(samples, target)
        if target.port.dtype != STRING:
            raise InputError(
                f"{target}, but this is text ({samples.flat[0][:40]!r}), and the model has no"
                " vocabulary to turn it into numbers"
            )
        return as_strings(samples)


def _reshaped(samples: Array, target: Target) -> Array:
    """Give the input's shape to samples that are one row or one column of the right length."""
    found, wanted = samples.shape[1:], list(stored_shape(target, target.port.shape_signature))
    size, free = math.prod(found), [axis for axis, extent in enumerate(wanted) if extent < 0]
    fits = len(found) == len(wanted) and all(
        w in (-1, n) for n, w in zip(found, wanted, strict=True)
    )
    if fits or size != max(found, default=1) or not target.port.has_rank:
        return samples
    shape = [abs(extent) for extent in wanted]
    if free and math.prod(shape) == 1:
        shape[free[-1]] = size
    return samples.reshape(len(samples), *shape) if math.prod(shape) == size else samples


def _converted(numbers: Array, target: Target) -> Array:
    """Take numbers as real values, unless --dtype gives them a type."""
    named, port = target.options.dtype, target.port
    if named or not (target.holds_reals or port.dtype.kind == "O"):
        with np.errstate(all="ignore"):
            typed = numbers.astype(named or port.dtype)
        if typed.dtype.kind in "fc" or np.array_equal(typed, numbers):
            return from_array(typed, target)
        if named:
            raise InputError(f"some of its numbers are not {named}, which --dtype names")
    elif target.holds_reals and not target.options.normalizes:
        if not quantization_of(port):
            return from_array(from_reals(numbers.astype(np.float64), target), target)
        if numbers.dtype.kind == "i":
            target.note(
                f"took the numbers as real values; for stored ones add --dtype {port.dtype}"
            )
        return from_reals(numbers.astype(np.float64), target)
    return from_array(numbers, target)
