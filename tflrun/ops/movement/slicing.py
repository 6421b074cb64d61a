"""Slicing a tensor, and updating a slice of it.

If the slice's shape does not depend on its start, the kernel reads a computed start at run time.
One plan then serves every iteration of a loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import TRUE, Expr
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.index import clamped
from tflrun.ir.sizes import below, equals, integer, slice_of
from tflrun.ir.types import BOOL, Array
from tflrun.ir.view import View
from tflrun.ops.operands import mismatch_error
from tflrun.ops.primitives import in_primitives
from tflrun.ops.registry import lowering, operation

_MASK_BITS = 32
_FEW_CHANNELS = 16


class _Cut(NamedTuple):
    """`length` elements of an axis, `step` apart."""

    start: int | Expr
    length: int
    step: int = 1

    def starts(self, extent: int) -> tuple[int, int]:
        """Return the lowest and the highest start that keep the cut inside an axis."""
        reach = (self.length - 1) * self.step if self.length else -1
        return (0, extent - 1 - reach) if self.step > 0 else (-reach, extent - 1)


def _entry(vector: View, position: int) -> int | Expr:
    if vector.dtype.kind not in "iu":
        raise ModelError(f"its bounds must be integers, not {vector.dtype}")
    data = vector.data
    return vector[position] if data is None else int(data[position])


def _sliced(build: Builder, node: Node, x: View, cuts: Sequence[_Cut]) -> View:
    """Slice x: as a view if every start is constant, else with a kernel and a bounds check."""
    shape = [cut.length for cut in cuts]
    message = f"a slice of shape {shape} reaches outside {list(x.shape)}"
    starts, inside = [], TRUE
    for cut, extent in zip(cuts, x.shape, strict=True):
        low, high = cut.starts(extent)
        if isinstance(cut.start, Expr):
            inside &= (cut.start >= low) & (cut.start <= high)
        else:
            low, high = max(low, cut.start), min(high, cut.start)
        if low > high or cut.length < 0:
            raise mismatch_error(node, message, 1, 2)
        starts.append(clamped(cut.start, low, high) if isinstance(cut.start, Expr) else cut.start)

    if inside is TRUE:
        for axis, cut in enumerate(cuts):
            before = [slice(None)] * axis
            x = x.slice(*before, slice(cut.start, None, cut.step))
        return x.slice(*map(slice, shape))

    def element(at: Position) -> Expr:
        return x[[i * cut.step + start for i, cut, start in zip(at, cuts, starts, strict=True)]]

    build.require(build.map((), BOOL, lambda _: inside), message)
    return build.map(shape, x.dtype, element)


@in_primitives("SLICE")
def slice_(build: Builder, node: Node, x: View, begin: View, size: View) -> View:
    lengths = build.integers(size)
    if begin.shape != (x.ndim,) or size.shape != begin.shape:
        raise ModelError(f"it needs a start and a size for each axis of {list(x.shape)}")
    if -1 in lengths:  # "to the end": the start then decides the shape
        cuts = zip(build.integers(begin), lengths, x.shape, strict=True)
        return _sliced(build, node, x, [_Cut(at, e - at if n == -1 else n) for at, n, e in cuts])
    return _sliced(build, node, x, [_Cut(_entry(begin, i), n) for i, n in enumerate(lengths)])


def _mask_bit(node: Node, name: str, entry: int) -> bool:
    return bool(node.options[f"{name}_mask"] >> entry & 1)


def _expand_ellipsis(node: Node, x: View, count: int) -> tuple[View, list[int | None]]:
    """Resolve the ellipsis and the new axes of a STRIDED_SLICE with `count` entries.

    Return x with the new axes, and for each axis the entry that slices it, or None to keep it
    whole.
    """
    masked = range(min(count, _MASK_BITS))
    ellipsis = next((i for i in masked if _mask_bit(node, "ellipsis", i)), count)
    added = [i for i in masked if i != ellipsis and _mask_bit(node, "new_axis", i)]
    before, after = range(ellipsis), range(ellipsis + 1, count)
    elided = x.ndim + len(added) - len(before) - len(after)
    if elided < 0:
        raise ModelError(f"it has {count} indices, too many for {list(x.shape)}")
    entries: list[int | None] = [*before, *[None] * elided, *after]
    return x.expand(*map(entries.index, added)), [None if i in added else i for i in entries]


@in_primitives("STRIDED_SLICE")
def strided_slice(
    build: Builder, node: Node, x: View, begin: View, end: View, strides: View
) -> View:
    steps = build.integers(strides)
    if 0 in steps:
        raise mismatch_error(node, "a stride is zero", 3)
    x, entries = _expand_ellipsis(node, x, begin.size)
    shrunk = {i for i in entries if i is not None and _mask_bit(node, "shrink_axis", i)}

    def bound(name: str, vector: View, i: int) -> int | None:
        return None if _mask_bit(node, name, i) else integer(build.value(vector)[i])

    def cut(i: int | None, extent: int) -> _Cut:
        if i is None:
            return _Cut(0, extent)
        if i in shrunk:
            length = 1
        elif node.options["offset"] and not _mask_bit(node, "end", i):  # `end` counts from `begin`
            length = max(-(-integer(build.value(end)[i]) // steps[i]), 0)
        else:
            wanted = slice(bound("begin", begin, i), bound("end", end, i), steps[i])
            kept = _Cut(*slice_of(wanted, extent))
            return kept if kept.length else _Cut(0, 0)
        start = -(steps[i] < 0) if _mask_bit(node, "begin", i) else _entry(begin, i)
        if isinstance(start, int):
            return _Cut(start + extent if start < 0 else start, length, steps[i])
        return _Cut(where(start < 0, start + extent, start), length, steps[i])

    box = _sliced(build, node, x, list(map(cut, entries, x.shape)))
    shape = [extent for i, extent in zip(entries, box.shape, strict=True) if i not in shrunk]
    return build.reshape(box, shape)


def _last_starts(x: Array | View, update: Array | View, start: Array | View) -> list[int]:
    """Return the highest start on each axis at which the whole update fits."""
    lasts = [extent - length for extent, length in zip(x.shape, update.shape, strict=False)]
    if update.ndim != x.ndim or start.shape != (x.ndim,) or min(lasts, default=0) < 0:
        raise ModelError(f"an update of shape {list(update.shape)} does not fit {list(x.shape)}")
    return lasts


@operation("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(node: Node, x: Array, update: Array, start: Array) -> Array:
    starts = np.clip(start, 0, _last_starts(x, update, start))
    updated = x.copy()
    updated[tuple(map(slice, starts, starts + update.shape))] = update
    return updated


@lowering("DYNAMIC_UPDATE_SLICE")
def lower_dynamic_update_slice(
    build: Builder, node: Node, x: View, update: View, start: View
) -> View:
    starts = [clamped(start[i], 0, last) for i, last in enumerate(_last_starts(x, update, start))]
    shape, channels = x.shape, x.shape[-1] if x.ndim > 1 else _FEW_CHANNELS
    dense = x.layout.is_dense and update.layout.is_dense
    # A few channels would leave most of a vector idle, so a row of whole pixels becomes one axis.
    if dense and below(channels, _FEW_CHANNELS) and equals(channels, update.shape[-1]):
        starts[-2:] = [starts[-2] * channels]
        x, update = (build.reshape(v, (*v.shape[:-2], v.shape[-2] * channels)) for v in (x, update))

    def element(at: Position) -> Expr:
        return update.get([index - first for index, first in zip(at, starts, strict=True)], x[at])

    return build.reshape(build.map(x.shape, x.dtype, element), shape)
