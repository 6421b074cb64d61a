"""Splits a long reduction with few rows in two, since a row is only one work-group's job."""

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

# Below this many terms for each work-item, a second step costs more than it saves.
_LONG = 48


def split_long_reductions(segment: Segment, backend: OpenCL) -> Segment:
    traits = backend.device.traits
    return replace(segment, kernels=[part for k in segment.kernels for part in _split(k, traits)])


def _split(kernel: Kernel, traits: Traits) -> Iterator[Kernel]:
    outer = kernel.shape[: kernel.row_rank]
    rows = math.prod(outer)
    for stage in reductions(kernel.expressions):
        # Rows that lie side by side in memory are best read eight at a time.
        together = 1 if steps_are_adjacent(stage) else min(rows, 8)
        busy = ceil_div(rows, together)
        long = stage.extent * together > _LONG * traits.threads
        if long and 2 * busy <= traits.units and not stage.body.reduces:
            partial, total = _in_parts(stage, outer, min(traits.units // busy, stage.extent // 32))
            yield replace(partial, nodes=kernel.nodes, origin=kernel.origin)
            kernel = _with(kernel, stage, total)
    yield kernel


def _in_parts(stage: Reduction, outer: tuple[int, ...], wanted: int) -> tuple[Kernel, Expr]:
    """A kernel that reduces each part of each row, and the reduction of its results."""
    length = ceil_div(stage.extent, wanted)
    partials = View.new((ceil_div(stage.extent, length), *outer), stage.dtype)
    part, *row = at = coordinates(partials.shape)

    def term(step: Index) -> Expr:
        whole = part * length + step
        inside = whole < stage.extent
        moved = substitute([stage.body], {**positioned(row), STEP: whole})
        return where(inside, masked(moved, inside)[0], identity(stage.combine, stage.dtype))

    store = Store(partials.buffer, ravel(at, partials.shape), reduce(stage.combine, length, term))
    total = reduce(stage.combine, partials.shape[0], lambda r: partials[(r, *coordinates(outer))])
    return Kernel(partials.shape, (store,)), total


def _with(kernel: Kernel, old: Expr, new: Expr) -> Kernel:
    return kernel.with_expressions(
        lambda parts: rewrite(parts, lambda e: new if e is old else e, lambda e: e.reduces)
    )
