"""Writes the routines for kernels without a core: maps and reductions."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.legalize import legalize
from tflrun.backends.cpu.llvm.routine import Frame, Routine, tile_count
from tflrun.backends.cpu.microkernels.lanes import choose_lanes, loop_order, reduced_names
from tflrun.backends.cpu.target import Target
from tflrun.ir.expr import TRUE, Expr, substitute, walk
from tflrun.ir.index import as_index, coordinates, positioned
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.sizes import hint

_LEAST_ROW_CYCLES = 150  # so that finding a row's coordinates is a small part of its work


def write_map(kernel: Kernel, target: Target, label: str) -> Routine:
    merged = _with_merged_axes(kernel)
    kernel = legalize(replace(merged, stores=tuple(map(_unmasked, merged.stores))))
    lanes, cycles = choose_lanes(kernel, target)
    axes = loop_order(kernel, lanes)

    reduced = reduced_names(kernel)
    rows = axes[:1]
    for axis in axes[1:]:
        # Splitting an axis whose positions share a reduction would repeat that reduction.
        shares = reduced and axis.name not in reduced
        if shares or cycles / hint(tile_count([*rows, axis])) < _LEAST_ROW_CYCLES:
            break
        rows.append(axis)
    inner = axes[len(rows) :]
    columns = inner[:1] if not reduced or (inner and inner[0].name in reduced) else []

    code = Frame(target)
    with ExitStack() as loops:
        bound = code.unravel(loops.enter_context(code.each_row(tile_count(rows))), rows)
        for axis in columns:
            bound |= axis.bind(code, loops.enter_context(code.each_column(axis.tiles)))
        for axis in inner[len(columns) :]:
            bound |= axis.bind(code, loops.enter_context(code.loop(0, axis.tiles)).index)
        Emitter(code, lanes.count, bound).store(kernel.with_expressions(lanes.spread).stores)
    return code.finish(merged, label, rows, tile_count(columns), cycles)


def _unmasked(store: Store) -> Store:
    """Drop a mask that only keeps a row's result from being stored again, which costs less."""
    repeats = store.mask.variables
    if not repeats or repeats & (store.address.variables | store.value.variables):
        return store
    (at_first,) = substitute([store.mask], dict.fromkeys(repeats, as_index(0)))
    return replace(store, mask=TRUE) if at_first is TRUE else store


def _with_merged_axes(kernel: Kernel) -> Kernel:
    """Merge neighbouring axes wherever every index treats them as one row-major axis."""
    at = coordinates(kernel.shape)
    weights: dict[Expr, dict[Expr, int]] = defaultdict(dict)  # of a coordinate, in each use
    for root in kernel.expressions:
        weights[root][root] = 1
    for expr in walk(kernel.expressions):
        for place, arg in enumerate(expr.args):
            if arg.op == "coordinate":
                linear = expr.op == "linear"
                weights[arg][expr if linear else arg] = expr.payload[0][place] if linear else 1

    runs: list[list[int]] = []
    for axis, extent in enumerate(kernel.shape):
        if at[axis].variables:
            whole = {use: weight * extent for use, weight in weights[at[axis]].items()}
            if runs and weights[at[runs[-1][-1]]] == whole:
                runs[-1].append(axis)
            else:
                runs.append([axis])
    shape = tuple(math.prod(kernel.shape[axis] for axis in run) for run in runs)
    if all(len(run) == 1 for run in runs):
        return kernel
    # The merged coordinate replaces a run's last axis, and the other axes become 0.
    moved = [as_index(0)] * len(at)
    for run, index in zip(runs, coordinates(shape), strict=True):
        moved[run[-1]] = index
    merged = kernel.with_expressions(lambda parts: substitute(parts, positioned(moved)))
    return replace(merged, shape=shape)
