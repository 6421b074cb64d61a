"""Specializes `contract.cl` for 8-bit operands, on a device with cl_khr_integer_dot_product.

The template's elements are then words of four adjacent channels, and its step is a dot product.
A byte has no room to lose its zero point, so x's comes off in the epilogue, and w's in each step.
"""

import numpy as np

from tflrun.backends.acl_cl.codegen import contracts, matrices
from tflrun.backends.acl_cl.codegen.functions import Function, Pointers, lane, lanes_for
from tflrun.backends.acl_cl.codegen.gemm import Gemm
from tflrun.backends.acl_cl.codegen.packing import Packing
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.index import coordinate
from tflrun.ir.kernel import Contract, Kernel
from tflrun.ir.types import INT8, INT32, Array
from tflrun.ir.view import load

tilings = contracts.tilings


def takes(core: Contract) -> bool:
    in_words = core.dtype == INT32 and core.x.shape[-1] % 4 == 0
    return in_words and core.w.data is not None and matrices.takes(core)


def _pack(w: Array) -> Array:
    """Order the weights by product, word of the depth, output channel, and byte of the word."""
    return np.moveaxis(w.reshape(*w.shape[:-3], -1, 4), -3, -2)


WEIGHTS = Packing.sized("in words", lambda w: w.size, _pack)


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    gemm = Gemm(kernel)
    core, pointers = gemm.core, Pointers(kernel, kernel.operands)
    chunk, words = lanes_for(core.x.shape[-1], 16), core.depth // 4
    at = gemm.x_position(coordinate("chunk", core.depth // chunk) * chunk + lane(chunk))
    word = coordinate("product", gemm.products) * words + coordinate(
        "chunk", core.depth // chunk
    ) * (chunk // 4)
    word += coordinate("k", chunk // 4)
    vectors, width = gemm.columns // gemm.lanes, 4 * gemm.lanes
    address = (word * vectors + coordinate("vector", vectors)) * width + lane(width)
    loads = [
        Function(pointers, chunk).filling_words(
            "load_x(BUFFERS, int product, int row, int chunk, int* out)",
            core.x.get(at, core.x_zero),
        ),
        Function(pointers, width).filling_words(
            "load_w(BUFFERS, int product, int vector, int chunk, int k, int* out)",
            load(core.w.buffer, address),
        ),
    ]
    dot = "dot_4x8packed_ss_int" if core.x.dtype == INT8 else "dot_4x8packed_uu_uint"
    step = f"(uint)(acc) + (uint){dot}(x, w)"
    if core.w_zero:
        step += f" - (uint){dot}(x, {core.w_zero % 256 * 0x01010101:#x}u)"
    loop = contracts.Loop(loads, f"({step})", core.depth // chunk, chunk // 4)
    return contracts.specialized(gemm, pointers, loop, tiling, traits)
