"""Reduces a formula over any axes of operands that broadcast."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tflrun.ir.builder import Builder, Position
from tflrun.ir.evaluate import Formula, apply
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index, coordinates, unravel
from tflrun.ir.layout import common_shape
from tflrun.ir.reduction import Combine, identity, reduce
from tflrun.ir.scalar_ops import NUMPY
from tflrun.ir.types import FLOAT64, Array
from tflrun.ir.view import View, shared_transposition


def reduce_axes(
    build: Builder, combine: Combine, axes: Sequence[int], formula: Formula, *operands: View
) -> View:
    """Apply a formula as `build.apply` does, then reduce `axes` to an extent of 1."""
    shape = common_shape(*(view.shape for view in operands))
    if not math.prod(shape):
        return _reduce_in_numpy(
            combine, axes, apply(formula, *(np.empty(shape, v.dtype) for v in operands))
        )
    constants = [data for view in operands if (data := view.data) is not None]
    if len(constants) == len(operands):
        return _reduce_in_numpy(combine, axes, apply(formula, *constants))
    reduced = sorted(range(len(shape))[axis] for axis in axes)
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    whole = [view.broadcast(shape) for view in operands]
    order = shared_transposition(whole)
    visited = [axis for axis in order or reduced if axis in reduced]  # as they lie in memory
    rows = [view.transpose((*kept, *visited)) for view in whole]
    outer, inner = rows[0].shape[: len(kept)], rows[0].shape[len(kept) :]

    def total(at: Position) -> Expr:
        def term(step: Index) -> Expr:
            return formula(*(row[(*at, *unravel(step, inner))] for row in rows))

        return reduce(combine, math.prod(inner), term)

    return build.map(outer, total(coordinates(outer)).dtype, total).expand(*reduced)


def _reduce_in_numpy(combine: Combine, axes: Sequence[int], terms: Array) -> View:
    # NumPy sums sequentially along all but the last axis, so a long float32 sum would lose digits.
    working = FLOAT64 if combine == "add" and terms.dtype.kind == "f" else terms.dtype
    ufunc: Any = NUMPY[combine]
    start = identity(combine, terms.dtype).payload
    total = ufunc.reduce(terms, tuple(axes), working, keepdims=True, initial=start)
    return View.of(total, terms.dtype)
