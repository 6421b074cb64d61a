"""Specializes `contract.cl`, which computes a contraction in registers on any device."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tflrun.backends.acl_cl.codegen.expressions import multiply_add, register_type
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for
from tflrun.backends.acl_cl.codegen.gemm import Gemm
from tflrun.backends.acl_cl.codegen.packing import Packing
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.functions import where
from tflrun.ir.index import coordinate
from tflrun.ir.kernel import Kernel
from tflrun.ir.layout import Layout
from tflrun.ir.types import ceil_div
from tflrun.ir.view import View


class Loop(NamedTuple):
    """The loop over the depth, by the names in `contract.cl`."""

    loads: Sequence[str]  # the functions `load_x`, `load_w` and, if it is scaled, `load_scales`
    multiply_add: str
    chunks: int
    chunk: int
    scaled: bool = False


def _packed_layout(w: View) -> tuple[int, Layout]:
    stored = Layout.dense((*w.shape[:-4], *w.shape[-3:], w.shape[-4]))
    return w.size, stored.transposed((*range(w.ndim - 4), -1, -4, -3, -2))


# The output channels are innermost, since neighbouring work-items read neighbouring ones.
WEIGHTS = Packing("output channels last", _packed_layout, lambda w: np.moveaxis(w, -4, -1))


def _groups(gemm: Gemm, tiling: Tiling) -> int:
    down = ceil_div(gemm.rows, tiling["ITEMS_DOWN"] * tiling["TILE_ROWS"])
    across = ceil_div(gemm.columns // gemm.lanes, tiling["ITEMS_ACROSS"] * tiling["TILE_VECTORS"])
    return gemm.products * down * across


def _scratch_bytes(gemm: Gemm, tiling: Tiling, threads: int) -> int:
    sums = tiling["TILE_ROWS"] * tiling["TILE_VECTORS"] * gemm.lanes
    return 0 if tiling["SLICES"] == 1 else sums * threads * gemm.dtype.itemsize


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    """Return the tilings that fit the device, by increasing estimated time."""
    gemm = Gemm(kernel)
    chunk = lanes_for(kernel.operands[0].shape[-1])
    powers = [1 << bit for bit in range(traits.threads.bit_length())]
    tiles = [(1, 1), (2, 1), (4, 1), *([(4, 2), (8, 2)] if traits.is_gpu else [])]
    found: list[tuple[float, Tiling]] = []
    for (rows, vectors), across, slices in product(
        tiles, powers[:6], powers if traits.is_gpu else [1]
    ):
        down = traits.threads // (across * slices)
        tiling = {
            "TILE_ROWS": rows,
            "TILE_VECTORS": vectors,
            "ITEMS_ACROSS": across,
            "ITEMS_DOWN": down,
            "SLICES": slices,
        }
        if not down or _scratch_bytes(gemm, tiling, traits.threads) > traits.local_bytes:
            continue
        # An iteration is bound by its instructions, or by the distinct elements that it fetches.
        arithmetic = rows * vectors * gemm.lanes * chunk + 6 * (rows + vectors * chunk)
        fetched = slices * chunk * (down * rows + across * vectors * max(gemm.lanes, 8 // across))
        iteration = max(2 * arithmetic, 32 * fetched / traits.threads) + 150
        iterations = ceil_div(gemm.depth // chunk, slices)
        ending = 400 + 40 * rows * vectors + 8 * slices
        rounds = ceil_div(_groups(gemm, tiling), traits.units)
        found.append((rounds * (iterations * iteration + ending), tiling))
    return [tiling for _, tiling in sorted(found, key=lambda entry: entry[0])]


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    gemm = Gemm(kernel)
    core, kind = gemm.core, register_type(gemm.core.dtype)
    chunk = lanes_for(core.x.shape[-1])
    depth = coordinate("chunk", core.depth // chunk) * chunk + lane(chunk)
    at = gemm.x_position(depth)
    x = core.x.get(at, 0).cast(core.dtype)
    step = coordinate("chunk", core.depth // chunk) * chunk + coordinate("k", chunk)
    w = core.w[gemm.w_position(gemm.column, step)].cast(core.dtype)
    if core.x_zero:
        x = where(core.x.contains(at), x - core.x_zero, 0)
    if core.w_zero:
        w -= core.w_zero

    pointers = Pointers(kernel, kernel.operands)
    loads = [
        Function(pointers, chunk).filling(
            f"load_x(BUFFERS, int product, int row, int chunk, {kind}* out)", x
        ),
        Function(pointers, gemm.lanes).filling(
            f"load_w(BUFFERS, int product, int vector, int chunk, int k, {kind}* out)", w
        ),
    ]
    loop = Loop(loads, multiply_add(core.dtype, traits.has_fma), core.depth // chunk, chunk)
    return specialized(gemm, pointers, loop, tiling, traits)


def specialized(
    gemm: Gemm, pointers: Pointers, loop: Loop, tiling: Tiling, traits: Traits
) -> Routine:
    functions = [*loop.loads, gemm.finish(pointers)]
    parameters: dict[str, int | str] = {
        "ACC": register_type(gemm.dtype),
        "OPERAND": "int" if loop.scaled else register_type(gemm.dtype),
        "SCALED": int(loop.scaled),
        "MULTIPLY_ADD(x, w, acc)": loop.multiply_add,
        "ROWS": gemm.rows,
        "VECTORS": gemm.columns // gemm.lanes,
        "LANES": gemm.lanes,
        "CHUNKS": loop.chunks,
        "CHUNK": loop.chunk,
        **tiling,
    }
    groups, scratch = _groups(gemm, tiling), _scratch_bytes(gemm, tiling, traits.threads)
    return Routine(
        gemm.kernel, "contract", parameters, functions, pointers, groups, traits.threads, scratch
    )
