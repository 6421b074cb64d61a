"""Resizes RGB pictures with vector instructions, to the same bytes as Pillow's bilinear filter.

Pillow takes nearly as long to resize a photo as to decode it. The routines are in resampling.ll.
"""

import ctypes
from functools import lru_cache

import numpy as np

from tflrun.backends.cpu.runtime.pool import load_library, read_source
from tflrun.ir.types import Array, round_up

Size = tuple[int, int]  # a width and a height
Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_ONE = 1 << 22  # as a weight
_GROUP = 4  # pixels in a vector
_OVERRUN = 32  # bytes


class Resampler:
    """Making one raises BackendError where the CPU backend cannot run."""

    def __init__(self) -> None:
        library = load_library(read_source("resampling.ll"))
        pointers, extent = [ctypes.c_void_p] * 4, ctypes.c_int64
        self._across = ctypes.CFUNCTYPE(None, *pointers, *[extent] * 4)(library.address("across"))
        self._down = ctypes.CFUNCTYPE(None, *pointers, *[extent] * 3)(library.address("down"))

    def resized(self, pixels: int, source: Size, box: Box, size: Size) -> Array | None:
        """Return a box of a picture at this size, or None if the picture is too narrow.

        `pixels` is the address of its dense rows, with four bytes a pixel. The result has three.
        """
        (width, height), (columns, rows), pitch = source, size, 3 * size[0]
        starts, weights = _across(width, box[0], box[2], columns)
        if starts[0] < 0:
            return None
        middle, result = (np.empty(n * pitch + _OVERRUN, np.uint8) for n in (height, rows))
        tables = (starts.ctypes.data, weights.ctypes.data, weights.shape[1] // (4 * _GROUP))
        self._across(middle.ctypes.data, pixels, *tables, height, columns, 4 * width)
        starts, weights = _down(height, box[1], box[3], rows, pitch)
        tables = (starts.ctypes.data, weights.ctypes.data, weights.shape[1])
        self._down(result.ctypes.data, middle.ctypes.data, *tables, rows, pitch)
        return result[:-_OVERRUN].reshape(rows, columns, 3)


@lru_cache(maxsize=256)
def _across(length: int, low: float, high: float, count: int) -> tuple[Array, Array]:
    first, weights = _filter(length, low, high, count, _GROUP)
    return 4 * first, weights.repeat(4, axis=1)


@lru_cache(maxsize=256)
def _down(length: int, low: float, high: float, count: int, pitch: int) -> tuple[Array, Array]:
    first, weights = _filter(length, low, high, count, 1)
    return pitch * first, weights


def _filter(length: int, low: float, high: float, count: int, multiple: int) -> tuple[Array, Array]:
    """Return the first tap and the weights of `count` results, which span from `low` to `high`.

    The filter is a triangle that widens with the reduction. Each result has the same number of
    taps, a `multiple`, and none past the end. The roundings and the order of sums are Pillow's.
    """
    low, span = float(np.float32(low)), float(np.float32(high) - np.float32(low))
    centres, radius = low + (np.arange(count) + 0.5) * (span / count), max(span / count, 1)
    start, end = ((centres + r + 0.5).clip(0, length).astype(np.int64) for r in (-radius, radius))
    taps = round_up(int((end - start).max()), multiple)
    first = np.minimum(start, length - taps)
    at = first[:, None] + np.arange(taps)
    heights = (1 - np.abs((at - centres[:, None] + 0.5) * (1 / radius))).clip(0)
    heights *= (start[:, None] <= at) & (at < end[:, None])
    return first, (0.5 + heights / heights.cumsum(axis=1)[:, -1:] * _ONE).astype(np.int32)
