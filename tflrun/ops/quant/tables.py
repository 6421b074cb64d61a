"""Lookup tables for real functions of quantized operands, sampled exactly as in LiteRT."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun.ir.expr import Expr
from tflrun.ir.graph import Node
from tflrun.ir.scalar_ops import compute, convert
from tflrun.ir.types import FLOAT32, INT16, INT32, Array
from tflrun.ir.view import lookup

RealFunction = Callable[[Array], Any]
Encoding = tuple[np.floating[Any], int]  # a scale, in the type to sample in, and a zero point

_INTERVALS = 512


def sampled(function: RealFunction, node: Node, x: Expr) -> Expr:
    """Apply a function on float32 arrays to a quantized x, through a lookup table."""
    source, target = (
        (np.float32(each.scale), each.zero_point)
        for each in (node.input(0).quantized, node.output.quantized)
    )
    if x.dtype == INT16:
        return interpolated(int16_table(function, source, target), x)
    limits = np.iinfo(x.dtype)
    steps = np.arange(limits.min, limits.max + 1, dtype=FLOAT32) - source[1]
    with np.errstate(all="ignore"):
        stored = _rounded(function(source[0] * steps) * (1 / target[0])) + target[1]
    return lookup(convert(stored, x.dtype), x, limits.min)


@functools.cache
def libm_function(name: str) -> RealFunction:
    """Return a float32 function of the C library, which LiteRT calls. NumPy's last bit differs."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))
    return lambda x: np.array([function(real) for real in x.tolist()], FLOAT32)


def int16_table(function: RealFunction, source: Encoding, target: Encoding) -> Array:
    """Return the ends of 512 linear segments, each moved by half of its error at the midpoint."""
    first, last = (source[0] * (end - source[1]) for end in (-32768, 32767))
    least, most = (target[0] * (end - target[1]) for end in (-32768, 32767))
    step = (last - first) / _INTERVALS
    ends = first + np.arange(_INTERVALS + 1, dtype=step.dtype) * step
    with np.errstate(all="ignore"):
        gain = 65536 / (most - least)
        values, middles = function(ends) * gain, function(ends[:-1] + step / 2) * gain
        starts = _rounded(values[:-1])
        errors = _rounded((values[1:] + starts) / 2) - _rounded(middles)
        final = _rounded(function(np.array([last])) * gain)
        return convert(np.append(starts - _rounded(errors / 2), final), INT16)


def interpolated(table: Array, x: Expr) -> Expr:
    """Look up an int16 in an `int16_table`, interpolating linearly."""
    wide = x.cast(INT32)
    start, rise = (
        lookup(part, wide >> 7, -_INTERVALS // 2).cast(INT32)
        for part in (table[:-1], np.diff(table))
    )
    return (start + ((rise * (wide & 127) + 64) >> 7)).cast(INT16)


def _rounded(x: Array) -> Array:
    return compute("round", x.dtype, x)
