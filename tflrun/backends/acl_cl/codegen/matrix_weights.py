"""Prepares the constant weights of `matrix.cl`: their layout, and the input's zero point."""

import math

import numpy as np

from tflrun.backends.acl_cl.codegen.gemm import Gemm
from tflrun.backends.acl_cl.codegen.packing import Packing
from tflrun.ir.expr import substitute
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import ACCUMULATOR, Kernel, accumulator
from tflrun.ir.types import INT32, Array, ceil_div, round_up
from tflrun.ir.view import View
from tflrun.ir.zero_point import zero_point_correction


def _packed_size(w: View) -> int:
    columns, depth = (
        round_up(w.shape[-4], 16),
        round_up(math.prod(w.shape[-3:]), 64 // w.dtype.itemsize),
    )
    return math.prod(w.shape[:-4]) * columns * depth


def pack(w: Array) -> Array:
    """Pad the weights to whole tiles, and put them in the order that a warp's lanes load them."""
    per_word = 4 // w.dtype.itemsize
    matrices = w.reshape(-1, w.shape[-4], w.shape[-3] * w.shape[-2] * w.shape[-1])
    products, columns, depth = matrices.shape
    extra = (round_up(columns, 16) - columns, round_up(depth, 16 * per_word) - depth)
    if any(extra):
        matrices = np.pad(matrices, [(0, 0), (0, extra[0]), (0, extra[1])])
    words = np.ascontiguousarray(matrices).view(np.uint32)
    # product, tile, g, odd channel, step, t, half, word
    split = words.reshape(products, ceil_div(columns, 16), 8, 2, -1, 4, 2, 2)
    ordered = np.ascontiguousarray(split.transpose(0, 1, 4, 6, 2, 5, 7, 3))
    return ordered.view(w.dtype)


WEIGHTS = Packing.sized("in tiles", _packed_size, pack)


def with_zero_point_correction(kernel: Kernel) -> Kernel:
    """Correct for x's zero point in the epilogue, since the units sum only x * (w - w_zero)."""
    core = Gemm(kernel).core
    if not core.x_zero:
        return kernel
    correction = zero_point_correction(core.w, 3, core.x_zero, core.w_zero)
    at = coordinates(kernel.shape)
    corrected = {ACCUMULATOR: accumulator(INT32) + correction[(*at[:-4], at[-1])]}
    return kernel.with_expressions(lambda parts: substitute(parts, corrected))
