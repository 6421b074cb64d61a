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

_LONGEST_RUN = 64  # of the depth, whose operands must fit the registers
_BLOCK, _MOST_BLOCKS = 32, 4  # columns, whose sums and values must fit the registers


def takes(core: Attention) -> bool:
    return Heads(core).rows > FEW_ROWS


def _groups(heads: Heads, tiling: Tiling, threads: int) -> int:
    row_tiles = ceil_div(heads.rows, threads // WARP // tiling["SLICES"] * 16)
    return heads.batches * row_tiles * ceil_div(heads.width, _BLOCK * tiling["BLOCKS"])


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    heads = Heads.of(kernel)

    def time(tiling: Tiling) -> float:
        slices, columns = tiling["SLICES"], tiling["BLOCKS"] * _BLOCK
        rounds = ceil_div(_groups(heads, tiling, traits.threads), traits.units)
        # Warps that take different rows read the same keys, and so share the first-level cache.
        steps = ceil_div(heads.keys, 16 * slices) * (1 + slices / 32) + 1
        return rounds * steps * (heads.depth + columns)

    whole = ceil_div(heads.width, _BLOCK)
    blocks = [whole] if whole <= 2 else [n for n in range(_MOST_BLOCKS, 1, -1) if n <= whole]
    counts = [1 << bit for bit in range((traits.threads // WARP).bit_length())]
    found: list[Tiling] = [{"SLICES": count, "BLOCKS": n} for n in blocks for count in counts]
    return sorted(found, key=time)


def _quads(name: str, extent: int, multiple: int) -> Index:
    return coordinate(name, round_up(extent, multiple) // 4) * 4 + lane(4)


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    heads, pointers = Heads.of(kernel), Pointers(kernel, kernel.operands)
    core, row, lanes = heads.core, heads.row, lanes_for(heads.width)
    runs = ceil_div(heads.depth, _LONGEST_RUN)
    depth = _quads("j", heads.depth, 16 * runs)
    columns = _BLOCK * tiling["BLOCKS"]
    if heads.keys_are_adjacent:
        value = _quads("i", heads.keys, 16), coordinate("j", round_up(heads.width, columns))
    else:
        value = coordinate("i", round_up(heads.keys, 16)), _quads("j", heads.width, columns)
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
        "RUNS": runs,
        "DEPTH_STEPS": ceil_div(heads.depth, 16 * runs),
        "PRODUCT": "product_tf32" if narrowed else "product_float32",
        "SPLIT": "raised" if narrowed else "truncated",
        "BIASED": int(core.bias is not None),
        "ALONG_KEYS": int(heads.keys_are_adjacent),
        "LANES": lanes,
        **tiling,
    }
    groups = _groups(heads, tiling, traits.threads)
    scratch = traits.threads // WARP * 16 * 36 * 4
    return Routine(
        kernel, "matrix_attention", parameters, functions, pointers, groups, traits.threads, scratch
    )
