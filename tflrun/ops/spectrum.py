"""RFFT2D, and the operators that take its complex results apart.

Kernels have no complex arithmetic. They move a complex64 as 64 bits, and compute on its two halves.
"""

import math
import operator

import numpy as np

from tflrun.ir.builder import Builder, Position, Refused
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, sqrt, where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index
from tflrun.ir.types import COMPLEX64, FLOAT32, FLOAT64, Array
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.fourier import Complex, fft, real_fft
from tflrun.ops.operands import check_kind, mismatch_error
from tflrun.ops.registry import lowering, operation

_TRAITS = {"takes_complex": True, "cpu_only": True}


def _checked_lengths(node: Node, x: Array | View, lengths: Array) -> list[int]:
    check_kind(node.input(0), "f")
    if lengths.shape != (2,) or lengths.min() < 1:
        raise mismatch_error(node, f"{lengths.tolist()} is not a pair of lengths", 1)
    check_tensor((*x.shape[:-2], *lengths), x.dtype.itemsize)
    return [operator.index(length) for length in lengths]


@operation("RFFT2D", **_TRAITS)
def rfft2d(node: Node, x: Array, lengths: Array) -> Array:
    """Transform the last two axes, after cropping or zero-padding them to `lengths`."""
    height, width = _checked_lengths(node, x, lengths)
    if x.shape[-2:-1] == (height,) == (1,):  # a single row, as in audio, needs only one pass
        return np.fft.rfft(x.astype(FLOAT64), width).astype(COMPLEX64)
    return np.fft.rfft2(x.astype(FLOAT64), (height, width)).astype(COMPLEX64)


@lowering("RFFT2D")
def lower_rfft2d(build: Builder, node: Node, x: View, lengths: View) -> View:
    height, width = _checked_lengths(node, x, build.value(lengths))
    if width < 2 or height.bit_count() > 1 or width.bit_count() > 1:
        raise Refused("only lengths that are powers of two have kernels")
    if not x.size:
        raise Refused("its input is empty")
    batch, bins = x.shape[:-2], width // 2 + 1
    rows = real_fft(build, (*batch, height), width, lambda at, n: x.get((*at, n), 0).cast(FLOAT64))

    def in_column(at: Position, row: Index) -> Complex:
        return rows((*at[:-1], row), at[-1])

    columns = in_column if height == 1 else fft(build, (*batch, bins), height, in_column)
    return build.map(
        (*batch, height, bins), COMPLEX64, lambda at: _joined(columns((*at[:-2], at[-1]), at[-2]))
    )


def _joined(number: Complex) -> Expr:
    real, imag = (part.cast(FLOAT32).bitcast(np.uint32).cast(np.uint64) for part in number)
    return (real | imag << 32).bitcast(COMPLEX64)


def _parts(number: Expr) -> Complex:
    bits = number.bitcast(np.uint64)
    return Complex(*(half.cast(np.uint32).bitcast(FLOAT32) for half in (bits, bits >> 32)))


def _magnitude(number: Expr) -> Expr:
    """Return the absolute value. The squares cannot overflow in float64."""
    real, imag = _parts(number)
    wide_real, wide_imag = real.cast(FLOAT64), imag.cast(FLOAT64)
    root = sqrt(wide_real * wide_real + wide_imag * wide_imag).cast(FLOAT32)
    infinite = equal(abs(real), math.inf) | equal(abs(imag), math.inf)  # even beside a NaN
    return where(infinite, math.inf, root)


operation("REAL", **_TRAITS)(lambda node, x: x.real)
operation("IMAG", **_TRAITS)(lambda node, x: x.imag)
operation("COMPLEX_ABS", **_TRAITS)(lambda node, x: np.abs(x))


@lowering("REAL", "IMAG", "COMPLEX_ABS")
def lower_part(build: Builder, node: Node, x: View) -> View:
    if x.dtype != COMPLEX64:
        raise Refused(f"it has no kernel for {x.dtype}")
    if node.op == "COMPLEX_ABS":
        return build.apply(_magnitude, x)
    return build.apply(lambda number: _parts(number)[node.op == "IMAG"], x)
