"""Chooses the type that a window is computed in, and pads and packs its operands."""

from dataclasses import replace

import numpy as np

from tflrun.backends.cpu.llvm.integers import reach
from tflrun.backends.cpu.llvm.native import whole
from tflrun.backends.cpu.microkernels.epilogue import split_bias
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import has_dense_channels, with_accumulator
from tflrun.backends.cpu.transforms.rewriter import Rewriter, kernel_pass
from tflrun.classes import dataclass
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Kernel, Window, accumulator
from tflrun.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    LARGEST_WHOLE_FLOAT,
    UINT8,
    DType,
)

_MOST_DOTTED_TAPS = 7  # along each axis, since they are unrolled


@dataclass(frozen=True, slots=True)
class ByteWindow(Window):
    """A depthwise convolution whose bytes VNNI sums as they are."""


@kernel_pass
def convert_window_operands(kernel: Kernel, out: Rewriter) -> Kernel:
    core = kernel.core
    if not isinstance(core, Window):
        return kernel
    compact = out.target.compact  # if so, the routine converts operands as it loads them
    if not compact and _takes_byte_dots(core, out.target):
        return replace(kernel, core=ByteWindow(core.x, core.w, core.sliding, INT32, fill=core.fill))
    x, w = core.x, core.w
    dtype = {FLOAT16: FLOAT32, BOOL: UINT8}.get(core.dtype, core.dtype)
    if not compact and (in_floats := _summed_in_floats(kernel, core)):
        kernel, dtype = in_floats, FLOAT32
    else:
        kernel = with_accumulator(kernel, accumulator(dtype).cast(core.dtype))
    if not has_dense_channels(x) or not _holds(x.dtype, core.fill):
        x = out.map("permute", x.shape, lambda at: core.x[at].cast(dtype))
    if w is not None and not ((compact or w.dtype == dtype) and has_dense_channels(w)):
        given = w
        w = out.map("pack", w.shape, lambda at: given[at].cast(dtype))
    return replace(kernel, core=replace(core, x=x, w=w, dtype=dtype))


def _takes_byte_dots(core: Window, target: Target) -> bool:
    x, w, (height, width) = core.x, core.w, core.sliding.size
    return (
        w is not None
        and target.byte_dot
        and target.family == "avx512"
        and (w.dtype, core.dtype, core.combine) == (INT8, INT32, "add")
        and x.dtype in (INT8, UINT8)
        and _holds(x.dtype, core.fill)
        and 1 < height <= _MOST_DOTTED_TAPS >= width
        and has_dense_channels(x)
        and has_dense_channels(w)
        and x.shape[3] * INT32.itemsize >= target.vector_bytes
    )


def _holds(dtype: DType, fill: float) -> bool:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    return dtype != BOOL


def _summed_in_floats(kernel: Kernel, core: Window) -> Kernel | None:
    """Return the integer window computed in float32, if that is exact: FMA is faster."""
    if core.w is None or core.dtype not in (INT32, INT64) or core.combine != "add":
        return None
    if not {core.x.dtype.kind, core.w.dtype.kind} <= {"i", "u"}:
        return None
    x, w = (reach(view[coordinates(view.shape)]) for view in (core.x, core.w))
    room = LARGEST_WHOLE_FLOAT - max(x, abs(core.fill)) * w * core.depth
    if room < 0:
        return None
    unbiased, biases = split_bias(kernel, accumulator(core.dtype), {"i1", "i2"})
    total = accumulator(FLOAT32)
    if sum(map(reach, biases)) <= room:
        kernel, total = unbiased, sum((bias.cast(FLOAT32) for bias in biases), total)
    return with_accumulator(kernel, whole(total, INT32).cast(core.dtype))
