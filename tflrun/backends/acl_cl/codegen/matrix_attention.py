"""Specializes `matrix_attention.cl`."""

from tflrun.backends.acl_cl.codegen.attention import Heads
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for, stores_at
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.prologues import FEW_ROWS
from tflrun.backends.acl_cl.traits import WARP, Traits
from tflrun.ir.attention import Attention
from tflrun.ir.index import Index, coordinate
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import FLOAT16, ceil_div, round_up

_WIDEST = 128  # of the depth and the width, whose operands and sums must fit the registers


def takes(core: Attention) -> bool:
    heads = Heads(core)
    return heads.rows > FEW_ROWS and max(heads.depth, heads.width) <= _WIDEST


def _groups(heads: Heads, slices: int, threads: int) -> int:
    return heads.batches * ceil_div(heads.rows, threads // WARP // slices * 16)


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    heads = Heads.of(kernel)

    def steps(slices: int) -> float:
        rounds = ceil_div(_groups(heads, slices, traits.threads), traits.units)
        # Warps that take different rows read the same keys, and so share the first-level cache.
        return rounds * (ceil_div(heads.keys, 16 * slices) * (1 + slices / 32) + 1)

    counts = [1 << bit for bit in range((traits.threads // WARP).bit_length())]
    return [{"SLICES": slices} for slices in sorted(counts, key=steps)]


def _quads(name: str, extent: int, multiple: int) -> Index:
    return coordinate(name, round_up(extent, multiple) // 4) * 4 + lane(4)


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    heads, pointers = Heads.of(kernel), Pointers(kernel, kernel.operands)
    core, row, lanes = heads.core, heads.row, lanes_for(heads.width)
    depth = _quads("j", heads.depth, 16)
    if heads.keys_are_adjacent:
        value = _quads("i", heads.keys, 16), coordinate("j", round_up(heads.width, 32))
    else:
        value = coordinate("i", round_up(heads.keys, 16)), _quads("j", heads.width, 32)
    loads = {
        "q": (core.q, coordinate("i", heads.rows), depth),
        "k": (core.k, coordinate("i", heads.keys), depth),
        "v": (core.v, *value),
        "bias": (core.bias, coordinate("i", heads.rows), _quads("j", heads.keys, 16)),
    }
    column = coordinate("vector", heads.width // lanes) * lanes + lane(lanes)
    functions = [
        *heads.bounds(pointers),
        *(
            heads.loader(
                pointers, 4, f"load_{name}(BUFFERS, int batch, int i, int j, float* out)", *at
            )
            for name, at in loads.items()
        ),
        Function(pointers, lanes).finishing(
            "int batch, int row, int vector, const float* acc",
            stores_at(kernel, (*heads.batch, row, column)),
        ),
    ]
    narrowed = FLOAT16 in (core.q.dtype, core.k.dtype, core.v.dtype)
    parameters: dict[str, int | str] = {
        **heads.parameters,
        "DEPTH": heads.depth,
        "PRODUCT": "product_tf32" if narrowed else "product_float32",
        "SPLIT": "raised" if narrowed else "truncated",
        "BIASED": int(core.bias is not None),
        "ALONG_KEYS": int(heads.keys_are_adjacent),
        "LANES": lanes,
        **tiling,
    }
    groups = _groups(heads, tiling["SLICES"], traits.threads)
    scratch = traits.threads // WARP * 16 * 36 * 4
    return Routine(
        kernel, "matrix_attention", parameters, functions, pointers, groups, traits.threads, scratch
    )
