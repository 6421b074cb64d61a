"""Resizing of pictures, with the arithmetic of LiteRT's reference kernel for each type."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.evaluate import apply, evaluate, position_grid
from tflrun.ir.expr import Expr, constant
from tflrun.ir.functions import ceil, floor, round_away, where
from tflrun.ir.graph import Node
from tflrun.ir.index import Index, clamped, coordinates
from tflrun.ir.sizes import is_free
from tflrun.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.operands import mismatch_error
from tflrun.ops.primitives import in_primitives

_FRACTION_BITS = 10  # of the positions that int8 and int16 pictures are sampled at
_ONE = 1 << _FRACTION_BITS
_LEAST_TABULATED_ROWS = 32  # so that the tables are far smaller than the result


class _Tap(NamedTuple):
    pixel: Index
    weight: Expr


_Taps = Callable[[Index], Sequence[_Tap]]  # of an output position


class _Axis(NamedTuple):
    """Maps output positions to input positions along the height or the width."""

    inputs: int
    outputs: int
    align_corners: bool
    half_pixel: bool

    @property
    def ratio(self) -> tuple[int, int]:
        aligned = self.align_corners and self.outputs > 1
        return self.inputs - aligned, self.outputs - aligned

    def centre(self, output: Expr) -> Expr:
        numerator, denominator = (constant(part, FLOAT32) for part in self.ratio)
        position = output.cast(FLOAT32)
        return (position + 0.5 if self.half_pixel else position) * (numerator / denominator)

    def pixel(self, position: Expr) -> Index:
        return clamped(position.cast(INT32), 0, self.inputs - 1)

    def nearest(self, output: Index) -> Index:
        def pixel(output: Expr) -> Index:
            return self.pixel((round_away if self.align_corners else floor)(self.centre(output)))

        if is_free(self.inputs, self.outputs):
            return pixel(output)
        # An integer factor needs only index arithmetic, which simplifies and vectorizes.
        every, factor = np.arange(self.outputs, dtype=INT32), self.outputs // self.inputs
        if factor and np.array_equal(apply(pixel, every), every // factor):
            return output // factor
        return pixel(output)

    def float_taps(self, output: Index) -> tuple[_Tap, _Tap]:
        position = self.centre(output) - 0.5 if self.half_pixel else self.centre(output)
        low, high = self.pixel(floor(position)), self.pixel(ceil(position))
        fraction = position - low.cast(FLOAT32)
        return _Tap(low, 1 - fraction), _Tap(high, fraction)

    def fixed_point_taps(self, output: Index) -> tuple[_Tap, _Tap]:
        numerator, denominator = self.ratio
        step = (_ONE * numerator + denominator // 2) // denominator
        position = output * step + (step // 2 - _ONE // 2 if self.half_pixel else 0)
        low, high = self.pixel(position // _ONE), self.pixel((position + _ONE - 1) // _ONE)
        fraction = position - low * _ONE
        return _Tap(low, _ONE - fraction), _Tap(high, fraction)


def _tabulated(taps: _Taps, axis: _Axis) -> _Taps:
    """Return the same taps, read from tables."""
    shape = (axis.outputs,)
    parts = [part for tap in taps(*coordinates(shape)) for part in tap]
    tables = [View.of(np.resize(each, shape)) for each in evaluate(parts, position_grid(shape))]
    return lambda output: [
        _Tap(clamped(pixels[output], 0, axis.inputs - 1), weights[output])
        for pixels, weights in zip(tables[::2], tables[1::2], strict=True)
    ]


def _axes(build: Builder, node: Node, x: View, size: View) -> tuple[_Axis, _Axis]:
    wanted = build.integers(size)
    if x.ndim != 4 or len(wanted) != 2 or any(n < 1 for n in (*wanted, *x.shape[1:3])):
        raise mismatch_error(node, f"cannot resize {list(x.shape)} to {wanted}", 1)
    check_tensor((x.shape[0], *wanted, x.shape[3]), x.dtype.itemsize)
    modes = bool(node.options["align_corners"]), bool(node.options["half_pixel_centers"])
    return _Axis(x.shape[1], wanted[0], *modes), _Axis(x.shape[2], wanted[1], *modes)


def _resized(
    build: Builder, x: View, rows: _Axis, columns: _Axis, element: Callable[[Position], Expr]
) -> View:
    return build.map((x.shape[0], rows.outputs, columns.outputs, x.shape[3]), x.dtype, element)


@in_primitives("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(build: Builder, node: Node, x: View, size: View) -> View:
    rows, columns = _axes(build, node, x, size)

    def element(at: Position) -> Expr:
        return x[at[0], rows.nearest(at[1]), columns.nearest(at[2]), at[3]]

    return _resized(build, x, rows, columns, element)


@in_primitives("RESIZE_BILINEAR")
def resize_bilinear(build: Builder, node: Node, x: View, size: View) -> View:
    rows, columns = _axes(build, node, x, size)
    if rows.align_corners and rows.half_pixel:
        raise ModelError("it cannot both align corners and use half-pixel centres")
    wide = {INT8: INT32, INT16: INT64}.get(x.dtype, FLOAT32)
    taps = _Axis.float_taps if wide == FLOAT32 else _Axis.fixed_point_taps

    column_taps: _Taps = partial(taps, columns)
    # With few channels, a CPU would spend as long on a pixel's taps as on its values.
    fixed = not is_free(columns.inputs, columns.outputs, rows.outputs)
    if fixed and not build.for_gpu and rows.outputs >= _LEAST_TABULATED_ROWS:
        column_taps = _tabulated(column_taps, columns)

    def element(at: Position) -> Expr:
        terms = [
            x[at[0], row.pixel, column.pixel, at[3]].cast(wide)
            * row.weight.cast(wide)
            * column.weight.cast(wide)
            for column in column_taps(at[2])
            for row in taps(rows, at[1])
        ]
        total = sum(terms[1:], terms[0])
        if wide != FLOAT32:
            rounded = (abs(total) + _ONE**2 // 2) >> 2 * _FRACTION_BITS
            total = where(total < 0, -rounded, rounded)
        return (total + 0.5 if x.dtype == UINT8 else total).cast(x.dtype)

    return _resized(build, x, rows, columns, element)
