"""Specializes `contract.cl` for a `PackedProduct`. A chunk of the depth is one word of weights."""

import numpy as np

from tflrun.backends.acl_cl.codegen import contracts
from tflrun.backends.acl_cl.codegen.expressions import multiply_add
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane
from tflrun.backends.acl_cl.codegen.gemm import Gemm
from tflrun.backends.acl_cl.codegen.packing import Packing
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.index import coordinate
from tflrun.ir.kernel import Kernel
from tflrun.ir.layout import Layout
from tflrun.ir.packed import PackedProduct
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import load

tilings = contracts.tilings

# Both put the outputs innermost, since neighbouring work-items read neighbouring ones.
_WEIGHTS = Packing.sized(
    "words by output", lambda w: w.size, lambda w: w.reshape(len(w), -1, 4).transpose(1, 0, 2)
)
_SCALES = Packing(
    "transposed", lambda s: (s.size, Layout.dense(s.shape[::-1]).transposed((1, 0))), np.transpose
)


def packings(core: PackedProduct) -> dict[str, Packing]:
    return {"w": _WEIGHTS} | ({"scales": _SCALES} if core.scales else {})


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    gemm, pointers, core = Gemm(kernel), Pointers(kernel, kernel.operands), kernel.core
    assert isinstance(core, PackedProduct)
    per_word, per_byte = 32 // core.bits, 8 // core.bits
    words = core.depth // per_word
    word, k = coordinate("chunk", words), coordinate("k", per_word)
    x = core.x[coordinate("row", gemm.rows), word * per_word + lane(per_word)]
    byte = load(core.w.buffer, (word * gemm.columns + gemm.column) * 4 + k // per_byte)
    on_top = byte.cast(INT32) << (32 - core.bits - k % per_byte * core.bits)
    loads = [
        Function(pointers, per_word).filling(
            "load_x(BUFFERS, int product, int row, int chunk, int* out)", x.cast(INT32)
        ),
        Function(pointers, gemm.lanes).filling(
            "load_w(BUFFERS, int product, int vector, int chunk, int k, int* out)",
            on_top >> (32 - core.bits),
        ),
    ]
    if core.scales:
        scale = core.scales[gemm.column, word // (words // core.blocks)].cast(FLOAT32)
        signature = "load_scales(BUFFERS, int vector, int chunk, float* out)"
        loads.append(Function(pointers, gemm.lanes).filling(signature, scale))
    step = multiply_add(INT32, traits.has_fma)
    loop = contracts.Loop(loads, step, words, per_word, scaled=core.scales is not None)
    return contracts.specialized(gemm, pointers, loop, tiling, traits)
