"""Gathering and scattering with indices that come from data.

Kernels clamp every index, so they never access memory out of bounds. `require_within` separately
fails a run that gives a bad index.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun.errors import InputError, ModelError
from tflrun.ir.builder import Builder, Position, Refused
from tflrun.ir.expr import Expr, binary
from tflrun.ir.functions import equal, where
from tflrun.ir.index import Index, clamped, ravel
from tflrun.ir.reduction import Combine, reduce
from tflrun.ir.scalar_ops import NUMPY
from tflrun.ir.types import INT32, INT64, Array, Shape
from tflrun.ir.view import View
from tflrun.limits import check_tensor

# A GPU has no sequential kernels, so it scatters and sorts by comparing all pairs. That is faster
# than a trip to the host while the pairs are few, or not many more than the elements.
_FEW_PAIRS = 2**22
_PAIRS_PER_ELEMENT = 32


def is_quadratic(pairs: int, elements: int) -> bool:
    """Return whether an all-pairs kernel would be slower than the host."""
    return pairs > max(_FEW_PAIRS, _PAIRS_PER_ELEMENT * elements)


def refuse_if_quadratic(pairs: int, elements: int) -> None:
    if is_quadratic(pairs, elements):
        raise Refused(f"a kernel would take {pairs:,} steps for {elements:,} elements")


def require_within(build: Builder, indices: View, extents: int | Shape) -> None:
    """Fail the run if an index is out of range. `extents` broadcasts along the last axis."""
    _check_integers(indices)
    dtype, message = INT32 if np.can_cast(indices.dtype, INT32) else INT64, _outside(extents)
    each = extents if isinstance(extents, tuple) else (extents,)
    if indices.size and not all(each):
        raise InputError(message)

    def inside(index: Expr, extent: Expr) -> Expr:
        return (index.cast(dtype) >= 0) & (index.cast(dtype) < extent)

    build.require(build.apply(inside, indices, build.vector(each, dtype)), message)


def check_within(indices: Array, extent: int) -> None:
    """Do as `require_within`, for an array."""
    _check_integers(indices)
    unsigned = indices.astype(np.uint64)  # a negative index becomes huge
    if indices.size and unsigned.item(unsigned.argmax()) >= extent:
        raise InputError(_outside(extent))


def _check_integers(indices: Array | View) -> None:
    if indices.dtype.kind not in "iu":
        raise ModelError(f"indices must be integers, not {indices.dtype}")


def _outside(extents: int | Shape) -> str:
    bounds = f"the shape {list(extents)}" if isinstance(extents, tuple) else f"0 to {extents - 1}"
    return f"an index is outside {bounds}"


def flat_positions(build: Builder, positions: View, shape: Shape) -> View:
    """Check the index vectors on the last axis, and return their row-major offsets in `shape`."""
    if positions.shape[-1:] != (len(shape),):
        raise ModelError(f"indices {list(positions.shape)} do not fit the shape {list(shape)}")
    require_within(build, positions, shape)

    def flat(at: Position) -> Index:
        bounded = [clamped(positions[(*at, axis)], 0, n - 1) for axis, n in enumerate(shape)]
        return ravel(bounded, shape)

    return build.map(positions.shape[:-1], INT32, flat)


def take(build: Builder, x: View, indices: View, axis: int = 0, batch_rank: int = 0) -> View:
    """Gather along an axis of x. The first `batch_rank` axes of x and the indices correspond."""
    before, picked, after = x.shape[:axis], indices.shape[batch_rank:], x.shape[axis + 1 :]
    shape, last = (*before, *picked, *after), x.shape[axis] - 1
    check_tensor(shape, x.dtype.itemsize)
    table, chosen = x.data, indices.data
    if table is not None and chosen is not None:  # this also covers strings and 64-bit addresses
        return View.of(take_values(table, chosen, axis, batch_rank))
    end = axis + len(picked)

    def element(at: Position) -> Expr:
        index = clamped(indices[(*at[:batch_rank], *at[axis:end])], 0, last)
        return x[(*at[:axis], index, *at[end:])]

    return build.map(shape, x.dtype, element)


def take_values(x: Array, indices: Array, axis: int, batch_rank: int) -> Array:
    """Do as `take`, for arrays."""
    chosen = indices.astype(np.intp, copy=False)
    if not batch_rank and chosen.ndim:  # for a scalar index, NumPy would return a bare string
        return x.take(chosen, axis, mode="clip")
    before, picked, after = x.shape[:axis], indices.shape[batch_rank:], x.shape[axis + 1 :]
    batch, extent = math.prod(before[:batch_rank]), x.shape[axis]
    table = x.reshape(batch, math.prod(before[batch_rank:]), extent, math.prod(after))
    chosen = chosen.clip(0, extent - 1).reshape(batch, 1, math.prod(picked), 1)
    return np.take_along_axis(table, chosen, 2).reshape((*before, *picked, *after))


def scatter_combine(
    build: Builder, combine: Combine, targets: View, updates: View, count: int, neutral: Any
) -> View:
    """Return `count` rows, each of which combines the updates that target it.

    The targets are int32, and have the shape of the updates' leading axes. A target out of range is
    dropped. A row with no update is `neutral`.
    """
    row = updates.shape[targets.ndim :]
    if updates.shape != (*targets.shape, *row):
        raise ModelError(f"updates {list(updates.shape)} do not fit {list(targets.shape)} indices")
    check_tensor((count, *row), updates.dtype.itemsize)
    targets = build.reshape(targets, [targets.size])
    updates = build.reshape(updates, [targets.size, *row])
    places, values = targets.data, updates.data
    if not targets.size:
        return View.of(neutral, updates.dtype).broadcast((count, *row))
    if places is not None and values is not None:
        result = np.full((count, *row), neutral, updates.dtype)
        kept = (places >= 0) & (places < count)
        ufunc: Any = NUMPY[combine]
        ufunc.at(result, places[kept], values[kept])
        return View.of(result)
    pairs, elements = count * updates.size, count * math.prod(row) + updates.size
    # Einsum computes a shape in this way, and `ShapeValues` cannot interpret a sequential kernel.
    like_a_shape = pairs <= 64 and updates.dtype.kind == "i"
    if pairs and not like_a_shape and (not build.for_gpu or is_quadratic(pairs, elements)):
        return _scatter_in_order(build, combine, targets, updates, count, neutral)

    def contribution(at: Position) -> Callable[[Index], Expr]:
        return lambda r: where(equal(targets[r], at[0]), updates[(r, *at[1:])], neutral)

    return build.map(
        (count, *row), updates.dtype, lambda at: reduce(combine, targets.size, contribution(at))
    )


def _scatter_in_order(
    build: Builder, combine: Combine, targets: View, updates: View, count: int, neutral: Any
) -> View:
    """Emit `scatter_combine` as a sequential kernel, which applies one row after another."""
    from tflrun.ir.sequential_builder import index, sequential

    rows = build.reshape(updates, (targets.size, updates.size // targets.size))
    with sequential(build) as code:
        result = code.filled((count, rows.shape[1]), updates.dtype, neutral)
        with code.loop(targets.size) as number:
            target = code.let(targets[number])

            def combined(column: Index) -> tuple[Expr, Expr]:
                element = result[index(target, count), column]
                return element, binary(combine, element, rows[number, column])

            with code.when((target >= 0) & (target < count)):
                code.set_each(rows.shape[1], combined)
    return build.reshape(result, (count, *updates.shape[1:]))


def scatter_replace(build: Builder, targets: View, updates: View, x: View) -> View:
    """Replace the elements of x at flat positions. If several updates target one, the last wins."""
    if not targets.size:
        return x
    order = View.of(np.arange(targets.size, dtype=INT32).reshape(targets.shape))
    last = build.reshape(scatter_combine(build, "max", targets, order, x.size, -1), x.shape)
    chosen = take(build, build.reshape(updates.broadcast(targets.shape), [targets.size]), last)
    return build.apply(lambda update, new, old: where(update < 0, old, new), last, chosen, x)
