"""Specializes `matrix.cl`, which computes a contraction on matrix units."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tflrun.backends.acl_cl.codegen.expressions import register_type
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, stores_at
from tflrun.backends.acl_cl.codegen.gemm import Gemm
from tflrun.backends.acl_cl.codegen.matrix_tilings import (
    Problem,
    group_count,
    prefetched_bytes,
    ranked,
    ring_bytes,
    staged_tiles,
    tile_bytes,
)
from tflrun.backends.acl_cl.codegen.routine import Parameters, Routine, Tiling
from tflrun.backends.acl_cl.prologues import Prefaced, inlined_producer
from tflrun.backends.acl_cl.traits import WARP, Traits
from tflrun.ir.expr import TRUE
from tflrun.ir.index import Index, coordinate, unravel
from tflrun.ir.kernel import Contract, Kernel
from tflrun.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType, ceil_div
from tflrun.ir.view import View

_SUMS = {FLOAT32: FLOAT32, FLOAT16: FLOAT32, INT8: INT32, UINT8: INT32}
_STEP_BYTES = 64
_ROUNDABLE = 2.0**127  # a larger weight, or NaN, might not survive rounding to tf32

Locate = Callable[[Index], Sequence[Index]]  # an operand's position at a step of the depth


def takes(core: Contract) -> bool:
    """Return whether the matrix units can compute this contraction."""
    if core.x.dtype != core.w.dtype or _SUMS.get(core.x.dtype) != core.dtype:
        return False
    if core.dtype == INT32:  # the zero points become operands
        limits = np.iinfo(core.x.dtype)
        if not all(limits.min <= zero <= limits.max for zero in (core.x_zero, core.w_zero)):
            return False
    weights = core.w.data
    if weights is None:
        return not core.x_zero  # correcting for it needs constant weights
    return weights.dtype != FLOAT32 or bool(max(-weights.min(), weights.max()) < _ROUNDABLE)


class Operands(NamedTuple):
    """How `matrix.cl` reads its operands."""

    x: View
    x_position: Locate
    depth: int  # in elements of x
    w: View
    padded: bool = False
    x_zero: int = 0
    w_zero: int = 0
    bits: int = 8  # of a weight, if they are narrower than x's elements
    scales: View | None = None


def _operands(gemm: Gemm) -> Operands:
    core = gemm.core
    padded = core.sliding.taps > 1
    return Operands(core.x, gemm.x_position, core.depth, core.w, padded, core.x_zero, core.w_zero)


def problem_of(kernel: Kernel, operands: Operands | None = None) -> Problem:
    gemm = Gemm(kernel)
    operands = operands or _operands(gemm)
    x = operands.x
    steps = ceil_div(operands.depth * x.dtype.itemsize, _STEP_BYTES)
    pieces = 16 // _piece(x, operands.x_position, operands.depth)
    split = x.dtype == FLOAT32
    has_bytes = operands.bits == 8 and not (operands.scales or operands.w_zero)
    plain = has_bytes and operands.w.buffer.data is not None and gemm.products == 1
    plain &= not isinstance(kernel, Prefaced)  # a ring copies x from global memory
    sizes = (gemm.products, gemm.rows, gemm.columns, steps)
    return Problem(*sizes, split, pieces, operands.padded, plain, bool(operands.scales))


def tilings(kernel: Kernel, traits: Traits, operands: Operands | None = None) -> list[Tiling]:
    return ranked(problem_of(kernel, operands), traits.threads // WARP, traits.units)


def loads_whole_vectors(kernel: Kernel) -> bool:
    """Return whether x is read 16 bytes at a time, and never outside its bounds."""
    operands = _operands(Gemm(kernel))
    inside = operands.x.contains(operands.x_position(coordinate("k", operands.depth)))
    return inside is TRUE and _piece(operands.x, operands.x_position, operands.depth) == 16


def _piece(view: View, position: Locate, depth: int) -> int:
    """Return the bytes that one load can take: adjacent, aligned, and all in or out of bounds."""
    for size in (16, 8, 4, 2):
        count = size // view.dtype.itemsize
        if count > 1 and depth % count == 0:
            along = lane(count)
            at = position(coordinate("piece", depth // count) * count + along)
            start = view.layout.address(at) - along
            apart = along.variables & (start.variables | view.contains(at).variables)
            if not apart and start.alignment % count == 0:
                return size
    return view.dtype.itemsize


def _batch(kernel: Kernel, iterations: int) -> int:
    """Return how many vectors to finish together: more if the epilogue has loads to overlap."""
    most = 4 if any(load.payload.data is None for load in kernel.loads) else 2
    return ceil_div(iterations, ceil_div(iterations, most))


def _most_lanes(kernel: Kernel, tiling: Tiling) -> int:
    """Widen the epilogue's accesses for narrow types, if every work-item still gets a vector."""
    is_narrow = all(buffer.dtype.itemsize < 4 for buffer in kernel.writes)
    tiles = tiling["PIXEL_TILES"] * tiling["CHANNEL_TILES"]
    return 8 if is_narrow and tiles >= 4 * tiling["SLICES"] else 4


def _repeated(value: int, dtype: DType) -> str:
    return f"{int(np.full(4 // dtype.itemsize, value, dtype).view(np.uint32)[0]):#x}u"


def operand_code(
    kernel: Kernel, pointers: Pointers, operands: Operands | None = None
) -> tuple[Parameters, list[str]]:
    """Return the parameters and the generated functions of `matrix_operands.cl`."""
    gemm = Gemm(kernel)
    operands = operands or _operands(gemm)
    x, w, depth, scales = operands.x, operands.w, operands.depth, operands.scales
    dtype = x.dtype

    def address(name: str, view: View, position: Locate, size: int) -> str:
        count = size // dtype.itemsize
        at = position(coordinate("piece", depth // count) * count)
        return Function(pointers).returning(
            name, (view.layout.address(at) - pointers.starts[view.buffer]) // count
        )

    x_piece = _piece(x, operands.x_position, depth)
    count = x_piece // dtype.itemsize
    first = coordinate("piece", depth // count) * count
    if source := inlined_producer(kernel):
        at = unravel(x.layout.address(operands.x_position(first + lane(count))), source.shape)
        signature = "compute_x(BUFFERS, int product, int row, int piece)"
        (store,) = stores_at(source, at)
        functions = [Function(pointers, count).returning_bytes(signature, store.value)]
    else:
        inside = x.contains(operands.x_position(first))
        functions = [
            Function(pointers).returning("x_inside(int row, int piece)", inside),
            address("x_address(int product, int row, int piece)", x, operands.x_position, x_piece),
        ]
    w_piece = 16
    constant = w.buffer.data is not None
    if not constant:
        position = partial(gemm.w_position, coordinate("column", gemm.columns))
        w_piece = _piece(w, position, depth)
        functions.append(
            address("w_address(int product, int column, int piece)", w, position, w_piece)
        )
    parameters: Parameters = {
        "PRODUCT": f"product_{dtype}",
        "PIXELS": "truncated" if dtype == FLOAT32 else "whole",
        "CHANNELS": "whole" if dtype != FLOAT32 else "rounded" if constant else "truncated",
        "ROWS": gemm.rows,
        "COLUMNS": gemm.columns,
        "DEPTH": depth * dtype.itemsize,
        "X": "" if source else pointers.names[x.buffer],
        "X_COMPUTED": int(bool(source)),
        "W": pointers.names[w.buffer],
        "X_SPACE": pointers.space(x.buffer),
        "W_SPACE": pointers.space(w.buffer),
        "X_PIECE": x_piece,
        "W_PIECE": w_piece,
        "X_FILL": _repeated(operands.x_zero, dtype),
        "W_ZERO": _repeated(operands.w_zero, dtype),
        "PACKED": int(constant),
        "BITS": operands.bits,
        "SCALES": pointers.names[scales.buffer] if scales else "",
        "SCALE_BYTES": scales.dtype.itemsize if scales else 0,
    }
    return parameters, functions


def routine(
    kernel: Kernel, tiling: Tiling, traits: Traits, operands: Operands | None = None
) -> Routine:
    gemm, pointers = Gemm(kernel, _most_lanes(kernel, tiling)), Pointers(kernel, kernel.operands)
    problem, kind = problem_of(kernel, operands), register_type(gemm.dtype)
    parameters, functions = operand_code(kernel, pointers, operands)
    functions.append(gemm.finish(pointers, in_two=True))
    staged = staged_tiles(tiling)
    tiles = staged * tiling["CHANNEL_TILES"] * tiling["WARPS_DOWN"] * tiling["WARPS_ACROSS"]
    iterations = ceil_div(tiles * 8 * 16 // gemm.lanes, traits.threads)
    batch, groups = _batch(kernel, iterations), group_count(problem, tiling)
    # With several work-groups for each unit, the others hide the latency, and registers are scarce.
    early = groups <= 2 * traits.units
    exchanged = traits.exchanged_bytes
    parameters |= {
        "ACC": kind,
        "ACC2": f"{kind}2",
        "ACC4": f"{kind}4",
        "SUMS": f"{kind}{min(gemm.lanes, 4) if gemm.lanes > 1 else ''}",
        "PRODUCTS": gemm.products,
        "LANES": gemm.lanes,
        "STAGED_TILES": staged,
        "BATCH": batch,
        "EARLY": int(early),
        "RING": 0,
        "RING_START": exchanged // 16,
        "PREFETCHED_LINES": prefetched_bytes(problem, tiling) // 128,
        **tiling,
    }
    scratch = max(staged * tile_bytes(tiling), exchanged + ring_bytes(tiling))
    return Routine(
        kernel, "matrix", parameters, functions, pointers, groups, traits.threads, scratch
    )
