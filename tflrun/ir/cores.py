"""Evaluates a kernel's core in NumPy."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from tflrun.ir.kernel import Contract, Core, Window
from tflrun.ir.quantization import max_magnitude
from tflrun.ir.reduction import identity
from tflrun.ir.sliding import Pair, Sliding
from tflrun.ir.types import FLOAT32, FLOAT64, INT64, LARGEST_WHOLE_FLOAT, Array
from tflrun.ir.view import View
from tflrun.limits import check_tensor

_MAX_IM2COL_ELEMENTS = 2**24


def evaluate_core(core: Core, read: Callable[[View], Array]) -> Array:
    """Return the accumulator at every position of the kernel. `read` gives an operand's values."""
    if isinstance(core, Contract):
        return _contract(core, read(core.x), read(core.w))
    if isinstance(core, Window):
        return _window(core, read(core.x), None if core.w is None else read(core.w))
    return core.evaluate(read)


def _contract(core: Contract, x: Array, w: Array) -> Array:
    """Multiply by im2col. Integers also use BLAS, in a float type that holds every sum exactly."""
    working = core.dtype
    if core.dtype.kind != "f":
        largest = max_magnitude(x.dtype, core.x_zero) * max_magnitude(w.dtype, core.w_zero)
        working = FLOAT32 if core.depth * largest <= LARGEST_WHOLE_FLOAT else FLOAT64
    x, w = (
        np.subtract(values, zero, dtype=working) if zero else np.asarray(values, working)
        for values, zero in ((x, core.x_zero), (w, core.w_zero))
    )
    taps = [pixels for _, pixels in _taps(x, core.sliding, 0)]
    channels, w = x.shape[-1], w.reshape(*w.shape[:-3], -1)
    taps_per_product = max(_MAX_IM2COL_ELEMENTS // taps[0].size, 1)

    def product(first: int) -> Array:
        some = taps[first : first + taps_per_product]
        columns = np.concatenate(some, axis=-1) if len(some) > 1 else some[0]
        matrix = w[..., first * channels : (first + taps_per_product) * channels]
        return np.asarray(columns.reshape(*x.shape[:-4], -1, matrix.shape[-1]) @ matrix.mT)

    total = functools.reduce(np.add, map(product, range(0, len(taps), taps_per_product)))
    if core.dtype.kind != "f" and working == FLOAT64:
        total = total.astype(INT64)  # only a cast between integers wraps
    return total.astype(core.dtype, copy=False).reshape(*taps[0].shape[:-1], -1)


def _window(core: Window, x: Array, w: Array | None) -> Array:
    w = None if w is None else w.astype(core.dtype)
    taps = _taps(x.astype(core.dtype), core.sliding, core.fill)
    terms = (pixels if w is None else pixels * w[tap] for tap, pixels in taps)
    total: Array = next(terms).copy()
    if core.combine == "max":
        np.fmax(total, identity("max", core.dtype).payload, out=total)
    for term in terms:
        (np.add if core.combine == "add" else np.fmax)(total, term, out=total)
    return total


def _taps(x: Array, sliding: Sliding, fill: float) -> Iterator[tuple[Pair, Array]]:
    """Yield each tap with the pixels of x that it reads, one for each output position."""
    overhangs = [sliding.overhang(axis, x.shape[axis - 3]) for axis in (0, 1)]
    if any(map(any, overhangs)):
        height, width = (x.shape[axis - 3] + sum(overhangs[axis]) for axis in (0, 1))
        check_tensor((*x.shape[:-3], height, width, x.shape[-1]), x.itemsize)
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 3), *overhangs, (0, 0)], constant_values=fill)

    def cut(axis: int, tap: int) -> slice:
        start = tap * sliding.dilation[axis] - sliding.padding[axis] + overhangs[axis][0]
        return slice(
            start, start + sliding.output[axis] * sliding.stride[axis], sliding.stride[axis]
        )

    for row in range(sliding.size[0]):
        for column in range(sliding.size[1]):
            yield (row, column), x[..., cut(0, row), cut(1, column), :]
