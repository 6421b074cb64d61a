"""Reads .npy arrays front to back, so that pipes and archives stream as files do."""

from __future__ import annotations

import io
import math
from collections import deque
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tflrun.errors import InputError
from tflrun.io.conversion import from_array
from tflrun.io.shapes import fit_shape
from tflrun.io.source import Source, check_size, map_up_to, read_up_to
from tflrun.io.target import Target
from tflrun.ir.strings import as_strings
from tflrun.ir.types import STRING, Array, DType, Shape

_LONGEST_HEADER = 10_000  # bytes, as NumPy has it
# A block of this many bytes takes longer to read than a GPU may take to run it, so it is mapped.
_LEAST_MAPPED = 4 << 20
_MAPS_KEPT = 4  # more than a stream holds: the thread that reads, and no other, then unmaps each


class Npy(Source):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            self._shape, self._fortran, self._dtype = _read_header(file)
        except Exception as error:  # the header is Python source, which fails in many ways
            raise InputError(f"it is not a whole .npy file ({error})") from error
        if self._dtype.hasobject:
            raise InputError(
                "it holds pickled Python objects, which are never loaded since they can run code."
                " Save an array of numbers or strings"
            )
        counts = all(type(extent) is int and extent >= 0 for extent in self._shape)
        if not (counts and self._dtype.itemsize) or self._dtype.shape:
            raise InputError("it is not a valid .npy file")

    def read(self, target: Target) -> Array:
        self._note_unused_dtype(target)
        # A header that does not fit is refused before its data is unpacked.
        fit_shape(_hollow((1, *self._shape)), target)
        whole = self._whole()
        if whole.dtype.kind == "S" and not whole.ndim and target.port.dtype == STRING:
            return fit_shape(as_strings(whole)[None], target)[0, ...]  # keeps trailing NULs
        return from_array(fit_shape(whole[None], target), target)[0, ...]

    def count(self, target: Target) -> int:
        if not self._shape:
            raise InputError("it holds a scalar, which has no first axis to stream along")
        if 0 in self._shape[1:]:  # a few bytes could then claim to be an endless stream
            raise InputError(f"its samples are empty: it has shape {list(self._shape)}")
        return int(self._shape[0])

    def sample_bytes(self, target: Target) -> int:
        return int(math.prod(self._shape[1:]) * self._dtype.itemsize)

    def stacks(self, target: Target, size: int) -> Iterator[Array]:
        self._note_unused_dtype(target)
        count, row = self.count(target), self._shape[1:]
        fit_shape(_hollow(self._shape), target, streaming=True)
        if self._fortran:  # each sample is spread over the whole file
            whole = self._whole()
            parts: Iterator[Array] = (whole[at : at + size] for at in range(0, count, size))
        else:
            parts = read_rows(self._file, self._dtype, row, size, count)
        for part in parts:
            yield from_array(fit_shape(part, target, streaming=True), target)

    def _note_unused_dtype(self, target: Target) -> None:
        if target.reading.dtype not in (None, self._dtype.name):
            target.note(f"the array holds {self._dtype.name}; --dtype applies only to raw files")

    def _whole(self) -> Array:
        stored = self._shape[::-1] if self._fortran else self._shape
        array = next(read_rows(self._file, self._dtype, stored, 1, 1))[0, ...]
        return array.T if self._fortran else array


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, DType]:
    """NumPy would read a header of any length, before refusing it as too long."""
    old = npy.read_magic(file) == (1, 0)
    length = file.read(2 if old else 4)
    header = io.BytesIO(length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER)))
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(header)


def read_rows(
    file: IO[bytes], dtype: DType, row: Shape, size: int, count: int | None
) -> Iterator[Array]:
    """Up to `size` rows at a time. Those before a cut are given first, and then it is an error."""
    each, done = math.prod(row) * dtype.itemsize, 0
    mapped = count is not None and count > size and size * each >= _LEAST_MAPPED
    maps: deque[bytes | memoryview] = deque(maxlen=_MAPS_KEPT if mapped else 0)
    while count is None or done < count:
        wanted = size if count is None else min(size, count - done)
        check_size(each)
        maps.append(data := (map_up_to if mapped else read_up_to)(file, wanted * each))
        whole = len(data) // each if each else wanted
        if whole:
            yield np.frombuffer(data, dtype, whole * math.prod(row)).reshape(whole, *row)
        done += whole
        if whole < wanted:
            if count is None and len(data) == whole * each:
                return
            raise InputError("it is cut short" + (f", after {done} samples" if done else ""))


def _hollow(shape: Shape) -> Array:
    try:
        return np.broadcast_to(False, shape)
    except ValueError as error:
        raise InputError(f"it is not a valid .npy file ({error})") from error
