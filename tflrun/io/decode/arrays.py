"""Reads .npy and raw files front to back, so that pipes and archives stream as files do."""

from __future__ import annotations

import io
import math
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tflrun.errors import InputError
from tflrun.io.decode.reading import bytes_left, check_size, map_up_to, read_up_to, seekable
from tflrun.ir.types import Array, DType, Shape

_LONGEST_HEADER = 10_000  # bytes, as in NumPy
# Copying a chunk of this many bytes may take longer than running it on a GPU, so it is mapped.
_LEAST_MAPPED = 4 << 20
# The reading thread keeps more maps than a stream has in flight, so it alone pays for unmapping.
_MAPS_KEPT = 4
# NumPy parses a header with `ast`, which can fail in CPython 3.11 when two threads use it at once.
_PARSING = threading.Lock()


class Npy:
    """An .npy array. Only its header is read until its values are asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            self.shape, self._fortran, self.dtype = _read_header(file)
        except Exception as error:  # the header is Python source, which fails in many ways
            raise InputError(f"it is not a whole .npy file ({error})") from error
        if self.dtype.hasobject:
            raise InputError(
                "it holds pickled Python objects, which are never loaded since they can run code."
                " Save an array of numbers or strings"
            )
        counts = all(type(extent) is int and extent >= 0 for extent in self.shape)
        if not (counts and self.dtype.itemsize) or self.dtype.shape:
            raise InputError("it is not a valid .npy file")

    def read(self) -> Array:
        stored = self.shape[::-1] if self._fortran else self.shape
        array = next(_read_rows(self._file, self.dtype, stored, 1, 1))[0, ...]
        return array.T if self._fortran else array

    def rows(self, size: int) -> Iterator[Array]:
        """Yield slices along the first axis, `size` rows at a time."""
        if not self._fortran:
            return _read_rows(self._file, self.dtype, self.shape[1:], size, self.shape[0])
        whole = self.read()  # each row is spread over the whole file
        return (whole[at : at + size] for at in range(0, len(whole), size))


class Raw:
    """Elements with no header, as nnfw's and TFLite's tools write them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @property
    def is_pipe(self) -> bool:
        return not self._file.seekable()

    def size(self) -> int:
        """Return the number of bytes left. A pipe is read into memory to find it."""
        self._file = seekable(self._file)
        return bytes_left(self._file)

    def rows(self, dtype: DType, row: Shape, size: int, count: int | None) -> Iterator[Array]:
        return _read_rows(self._file, dtype, row, size, count)


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, DType]:
    """Parse a header of bounded length. NumPy would read any length before refusing it."""
    old = npy.read_magic(file) == (1, 0)
    length = file.read(2 if old else 4)
    header = io.BytesIO(length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER)))
    with _PARSING:
        return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(header)


def _read_rows(
    file: IO[bytes], dtype: DType, row: Shape, size: int, count: int | None
) -> Iterator[Array]:
    """Yield `count` rows, or all if it is None, up to `size` at a time.

    A truncated file yields its whole rows first, and then raises.
    """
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
