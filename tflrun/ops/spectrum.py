"""The Fourier transform."""

import numpy as np

from tflrun.ir.graph import Node
from tflrun.ir.types import FLOAT64, Array
from tflrun.limits import check_tensor
from tflrun.ops.operands import check_kind, mismatch_error
from tflrun.ops.registry import operation


@operation("RFFT2D")
def rfft2d(node: Node, x: Array, lengths: Array) -> Array:
    """Transform the last two axes, after cropping or zero-padding them to `lengths`."""
    check_kind(node.input(0), "f")
    if lengths.shape != (2,) or lengths.min() < 1:
        raise mismatch_error(node, f"{lengths.tolist()} is not a pair of lengths", 1)
    check_tensor((*x.shape[:-2], *lengths), x.itemsize)
    if x.shape[-2:-1] == (lengths[0],) == (1,):  # a single row, as in audio, needs only one pass
        return np.fft.rfft(x.astype(FLOAT64), int(lengths[1])).astype(np.complex64)
    return np.fft.rfft2(x.astype(FLOAT64), lengths.tolist()).astype(np.complex64)
