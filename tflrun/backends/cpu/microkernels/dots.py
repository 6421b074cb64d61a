"""Chooses and emits a contraction's multiply-accumulate instruction, here called a *dot*."""

import math

import numpy as np

from tflrun.backends.cpu.llvm.routine import Frame, element_of
from tflrun.backends.cpu.llvm.writer import Value
from tflrun.backends.cpu.target import AMX_ROWS, Target
from tflrun.classes import dataclass
from tflrun.ir.kernel import Contract
from tflrun.ir.sizes import hint
from tflrun.ir.types import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, DType

_LEAST_DEPTH, _LEAST_OUTPUTS = 64, 48
_FEW_PIXELS = 32


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `group` consecutive products of x and w to each lane."""

    x: DType
    w: DType
    total: DType
    group: int = 1
    instructions: int = 1
    amx: bool = False  # whether AMX can do many at once

    def __str__(self) -> str:
        group = f" x{self.group}" if self.group > 1 else ""
        return f"{self.x}*{self.w}{group}{' on AMX' * self.amx}"

    @property
    def widest_group(self) -> int:
        return self.group * AMX_ROWS if self.amx else self.group

    def lanes(self, target: Target) -> int:
        return target.vector_bytes // self.total.itemsize


def choose_dot(core: Contract, target: Target, few_pixels: bool = False) -> Dot:
    """Choose the fastest exact dot. `few_pixels` forces the choice for a small image."""
    if core.dtype.kind == "f":
        dtype = FLOAT64 if core.dtype == FLOAT64 else FLOAT32
        return Dot(dtype, dtype, dtype)
    operands = [(core.x.dtype, core.x_zero), (core.w.dtype, core.w_zero)]
    if core.dtype == INT32:
        # Correcting for a zero point of w takes a pass over x, which pays only in a large layer.
        large = core.depth >= _LEAST_DEPTH and core.w.shape[-4] >= _LEAST_OUTPUTS
        bytes_suit = _fits(*operands[1], INT8) or (large and _is_byte(*operands[1]))
        if target.byte_dot and bytes_suit and _is_byte(*operands[0]):
            return Dot(UINT8 if target.is_avx else INT8, INT8, INT32, 4, amx=target.amx)
        if all(_fits(dtype, zero, INT16) for dtype, zero in operands):
            fused = target.byte_dot or target.family == "neon"
            # With few pixels to each weight, fetching it takes longer than widening it.
            few = (
                few_pixels or hint(core.x.shape[-4] * math.prod(core.sliding.output)) <= _FEW_PIXELS
            )
            w = INT8 if few and _fits(*operands[1], INT8) else INT16
            return Dot(INT16, w, INT32, 2 if target.is_x86 else 1, 1 if fused else 2)
    # Products below 2**32, and fewer than 2**21 of them: float64 is exact, and far quicker.
    short = all(dtype.itemsize <= 2 and _fits(dtype, zero, INT32) for dtype, zero in operands)
    if core.dtype == INT64 and short and core.depth < 2**19:
        return Dot(FLOAT64, FLOAT64, FLOAT64)
    dtype = INT64 if core.dtype.itemsize == 8 else INT32
    return Dot(dtype, dtype, dtype, instructions=3)


def _fits(dtype: DType, zero: int, into: DType) -> bool:
    """Whether every value of a type, minus a zero point, fits another type."""
    if dtype.kind not in "iu":
        return False
    have, room = np.iinfo(dtype), np.iinfo(into)
    return room.min <= have.min - zero and have.max - zero <= room.max


def _is_byte(dtype: DType, zero: int) -> bool:
    return dtype in (INT8, UINT8) and np.iinfo(dtype).min <= zero <= np.iinfo(dtype).max


def load_x(code: Frame, dot: Dot, pointer: Value, lanes: int) -> Value:
    """Load one group of x, and broadcast it to all lanes."""
    return code.splat(code.load(pointer, element_of(dot.x) if dot.group == 1 else "i32"), lanes)


def load_w(code: Frame, dot: Dot, pointer: Value, lanes: int) -> Value:
    """Load a group of weights for each lane, widened to the type of x."""
    stored = code.load(pointer, element_of(dot.w), lanes * dot.group)
    w = code.convert("sext", stored, element_of(dot.x))
    return w if dot.group == 1 else code.convert("bitcast", w, "i32", lanes)


def accumulate(code: Frame, dot: Dot, total: Value, x: Value, w: Value) -> Value:
    if dot.total.kind == "f":
        return code.intrinsic("fmuladd", x, w, total)
    if dot.group == 1:
        x, w = (code.convert("sext", factor, total.element) for factor in (x, w))
        return code.binary("add", total, code.binary("mul", x, w))
    if code.target.byte_dot:
        return fused_dot(code, dot, total, x, w)
    # pmaddubsw on bytes would do twice the work, but it saturates.
    return code.binary("add", total, pmaddwd(code, x, w, total.lanes))


def pmaddwd(code: Frame, x: Value, w: Value, lanes: int) -> Value:
    """Sum the products of each pair of int16, on x86."""
    name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[lanes]
    pairs = [code.convert("bitcast", factor, "i16", 2 * lanes) for factor in (x, w)]
    return code.call(f"llvm.x86.{name}", Value("", "i32", lanes), *pairs)


def fused_dot(code: Frame, dot: Dot, total: Value, x: Value, w: Value) -> Value:
    """Emit a VNNI or NEON dot-product instruction."""
    if code.target.family == "neon":
        x, w = (code.convert("bitcast", factor, "i8", 16) for factor in (x, w))
        return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, w, x)
    name = "vpdpbusd" if dot.group == 4 else "vpdpwssd"
    return code.call(f"llvm.x86.avx512.{name}.{32 * total.lanes}", total, total, x, w)
