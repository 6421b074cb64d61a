"""Specializes `matrix.cl` for a `PackedProduct`, whose weights it unpacks in registers.

A step is 64 elements of the depth, and each half of it is one instruction. With scales, a half must
be one block's 32 elements. A lane then holds 8 adjacent ones of each half, instead of 16 of a step.
"""

from functools import partial

import numpy as np

from tflrun.backends.acl_cl.codegen import matrices
from tflrun.backends.acl_cl.codegen.packing import Packing
from tflrun.backends.acl_cl.codegen.routine import Routine, Tiling
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.index import Index, coordinate
from tflrun.ir.kernel import Kernel
from tflrun.ir.packed import PackedProduct
from tflrun.ir.types import Array, round_up

_HALF, _STEP = 32, 64
_DEEPEST = 1 << 16  # weights at the top of their bytes make a sum up to 2 ** 14 times the depth
_ROWS_AT_ONCE = 512  # that the host unpacks


def takes(core: PackedProduct) -> bool:
    whole_halves = not core.scales or core.depth // core.blocks % _HALF == 0
    return whole_halves and core.depth <= _DEEPEST


def packings(core: PackedProduct) -> dict[str, Packing]:
    outputs, depth = round_up(core.w.shape[0], 16), round_up(core.depth, _STEP)
    made = {
        "w": Packing.sized(
            f"{core.bits} bits in tiles{' by halves' * bool(core.scales)}",
            lambda _: outputs * depth * core.bits // 8,
            partial(_pack_weights, bits=core.bits, by_halves=bool(core.scales)),
        )
    }
    if core.scales:
        made["scales"] = Packing.sized(
            f"for {core.depth} in tiles",
            lambda _: outputs * depth // _HALF,
            partial(_pack_scales, depth=core.depth),
        )
    return made


def _pack_weights(packed: Array, bits: int, by_halves: bool) -> Array:
    """Order the weights as int8 ones would be, and merge each lane's loads of a step into one."""
    parts = []
    for first in range(0, len(packed), _ROWS_AT_ONCE):
        w = _padded(_spread(packed[first : first + _ROWS_AT_ONCE], bits), _STEP)
        step = (2, 4, 2) if by_halves else (4, 2, 2)
        words: Array = w.view(np.uint32).reshape(len(w) // 16, 8, 2, -1, *step)
        words = words if by_halves else words.swapaxes(4, 5)  # tile, g, odd, step, half, t, word
        if bits == 2:
            words = words[..., :1] | words[..., 1:] << 2
        if bits < 8:
            words = words[:, :, :, :, :1] | words[:, :, :, :, 1:] << 4
        parts.append(words.transpose(0, 3, 4, 1, 5, 6, 2).ravel())
    return np.concatenate(parts).view(packed.dtype)


def _spread(packed: Array, bits: int) -> Array:
    """Give each weight a byte of its own, without extending its sign."""
    fields = 8 // bits
    spread = wide = packed.view(np.uint8).astype(f"<u{fields}")
    for field in range(1, fields):
        spread = spread | wide << field * (8 - bits)
    masked: Array = spread & int.from_bytes(bytes([2**bits - 1] * fields), "little")
    return masked.view(np.uint8)


def _pack_scales(scales: Array, depth: int) -> Array:
    """Give each half of a step its own scale, ordered by tile, step, g, half and odd channel."""
    halves = _padded(np.repeat(scales, depth // _HALF // scales.shape[1], axis=1), 2)
    return halves.reshape(len(halves) // 16, 8, 2, -1, 2).transpose(0, 3, 1, 4, 2)


def _padded(matrix: Array, multiple: int) -> Array:
    return np.pad(matrix, [(0, -len(matrix) % 16), (0, -matrix.shape[1] % multiple)])


def _operands(kernel: Kernel) -> matrices.Operands:
    core = kernel.core
    assert isinstance(core, PackedProduct)

    def position(at: Index) -> tuple[Index, Index]:
        if core.scales:
            at = at // _STEP * _STEP + at // 8 % 2 * _HALF + at // 16 % 4 * 8 + at % 8
        return coordinate("row", core.x.shape[0]), at

    depth = round_up(core.depth, _STEP) if core.scales else core.depth
    return matrices.Operands(core.x, position, depth, core.w, bits=core.bits, scales=core.scales)


def tilings(kernel: Kernel, traits: Traits) -> list[Tiling]:
    return matrices.tilings(kernel, traits, _operands(kernel))


def routine(kernel: Kernel, tiling: Tiling, traits: Traits) -> Routine:
    return matrices.routine(kernel, tiling, traits, _operands(kernel))
