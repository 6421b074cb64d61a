"""Splits a long reduction of few rows into two kernels, since a row gets only one work-group."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tflrun.backends.acl_cl.backend import OpenCL
from tflrun.backends.acl_cl.codegen.rows import steps_are_adjacent
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.expr import Expr, rewrite, substitute
from tflrun.ir.functions import where
from tflrun.ir.index import Index, coordinates, positioned, ravel
from tflrun.ir.kernel import Kernel, Segment, Store
from tflrun.ir.reduction import STEP, Reduction, identity, reduce, reductions
from tflrun.ir.types import ceil_div
from tflrun.ir.view import View, masked

# Below this many terms for each work-item, a second kernel costs more than it saves.
_LONG = 48


def split_long_reductions(segment: Segment, backend: OpenCL) -> Segment:
    traits = backend.device.traits
    return replace(segment, kernels=[part for k in segment.kernels for part in _split(k, traits)])


def _split(kernel: Kernel, traits: Traits) -> Iterator[Kernel]:
    outer = kernel.shape[: kernel.row_rank]
    rows, found = math.prod(outer), reductions(kernel.expressions)
    for reduction in found:
        # Rows that lie side by side in memory are best read eight at a time.
        together = 1 if steps_are_adjacent(reduction) else min(rows, 8)
        busy = ceil_div(rows, together)
        long = reduction.extent * together > _LONG * traits.threads
        if long and 2 * busy <= traits.units and not reduction.body.reduces:
            parts = min(traits.units // busy, reduction.extent // 32)
            partial, total = _in_parts(reduction, outer, parts)
            yield replace(partial, nodes=kernel.nodes, origin=kernel.origin)
            if any(reduction in reductions([other.body]) for other in found):
                # A variance can be split too, once its mean is in memory.
                totals, at = View.new(outer, total.dtype), coordinates(outer)
                store = Store(totals.buffer, ravel(at, outer), total)
                yield Kernel(outer, (store,), nodes=kernel.nodes, origin=kernel.origin)
                total = totals[at]
            yield from _split(_with(kernel, reduction, total), traits)
            return
    yield kernel


def _in_parts(reduction: Reduction, outer: tuple[int, ...], wanted: int) -> tuple[Kernel, Expr]:
    """Return a kernel that reduces each part of each row, and the reduction of its results."""
    length = ceil_div(reduction.extent, wanted)
    partials = View.new((ceil_div(reduction.extent, length), *outer), reduction.dtype)
    part, *row = at = coordinates(partials.shape)

    def term(step: Index) -> Expr:
        whole = part * length + step
        inside = whole < reduction.extent
        moved = substitute([reduction.body], {**positioned(row), STEP: whole})
        return where(inside, masked(moved, inside)[0], identity(reduction.combine, reduction.dtype))

    combine = reduction.combine
    store = Store(partials.buffer, ravel(at, partials.shape), reduce(combine, length, term))
    total = reduce(combine, partials.shape[0], lambda r: partials[(r, *coordinates(outer))])
    return Kernel(partials.shape, (store,)), total


def _with(kernel: Kernel, old: Expr, new: Expr) -> Kernel:
    return kernel.with_expressions(
        lambda parts: rewrite(parts, lambda e: new if e is old else e, lambda e: e.reduces)
    )
