"""Operators that are written once, in primitives: NumPy computes those for their reference."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Placed
from tflrun.ir.evaluate import evaluate, position_grid
from tflrun.ir.graph import Node
from tflrun.ir.index import as_index, coordinates
from tflrun.ir.kernel import Contract, Window
from tflrun.ir.reduction import identity
from tflrun.ir.sliding import taps
from tflrun.ir.types import FLOAT32, FLOAT64, INT64, Array, DType, Shape
from tflrun.ir.view import View
from tflrun.limits import KERNEL_ELEMENT, PYTHON_STEP, check_tensor, spend
from tflrun.ops.registry import F, lowering, operation

_MOST_GATHERED = 2**24


def in_primitives(*names: str, **traits: Any) -> Callable[[F], F]:
    """Declares operators by their lowering. Their reference is that lowering, run on constants."""

    def declare(lower: F) -> F:
        def reference(node: Node, *arrays: Array | None) -> list[Array]:
            views = [None if array is None else View.of(array) for array in arrays]
            results = lower(_EagerBuilder(node, _values), node, *views)
            return [_values(view) for view in ([results] if isinstance(results, View) else results)]

        operation(*names, **traits)(reference)
        return lowering(*names)(lower)

    return declare


class _EagerBuilder(Builder):
    """Emits no kernel. Any builder computes a map of constants at once; this adds the rest."""

    def assemble(self, shape: Sequence[int], dtype: DType, parts: Sequence[Placed]) -> View:
        result = View.new(shape, dtype)
        storage = np.empty(result.size, dtype)
        for part, destination in parts:
            if part.size and result.size:
                to = [as_index(index) for index in destination(coordinates(part.shape))]
                wanted = [result.layout.address(to), result.contains(to)]
                values, address, inside = np.broadcast_arrays(
                    _values(part)[..., None], *evaluate(wanted, position_grid(part.shape))
                )
                storage[address[inside]] = values[inside]
        return View.of(storage.reshape(shape))

    def _accumulate(self, shape: Shape, core: Contract | Window) -> View:
        if core.x.dtype.kind not in "biuf":
            raise ModelError(f"it does not take {core.x.dtype} operands")
        check_tensor(shape, core.dtype.itemsize)
        if 0 in (*shape, core.x.size, core.depth):
            return View.of(np.zeros(shape, core.dtype))
        seen_by_a_tap = math.prod(shape[:-1]) * core.x.shape[-1]
        gathering = core.sliding.taps * (PYTHON_STEP + seen_by_a_tap * KERNEL_ELEMENT)
        spend(gathering + math.prod(shape) * core.depth)
        total = _contract(core) if isinstance(core, Contract) else _window(core)
        return View.of(total.reshape(shape))


def _values(view: View) -> Array:
    data = view.data
    assert data is not None
    return data


def _contract(core: Contract) -> Array:
    """Integers too go through BLAS, in a float type that holds every sum exactly."""
    carrier = core.dtype
    if core.dtype.kind != "f":
        largest = core.depth * reach(core.x.dtype, core.x_zero) * reach(core.w.dtype, core.w_zero)
        carrier = FLOAT32 if largest <= 2**24 else FLOAT64

    def centered(operand: View, zero: int) -> Array:
        values = _values(operand)
        return np.subtract(values, zero, dtype=carrier) if zero else np.asarray(values, carrier)

    x, w = centered(core.x, core.x_zero), centered(core.w, core.w_zero)
    seen = [pixels for _, pixels in taps(x, core.sliding, 0)]
    channels, w = x.shape[-1], w.reshape(*w.shape[:-3], -1)
    # As many taps as fit in memory make one product.
    at_once = max(_MOST_GATHERED // seen[0].size, 1)

    def product(first: int) -> Array:
        some = seen[first : first + at_once]
        gathered = np.concatenate(some, axis=-1) if len(some) > 1 else some[0]
        matrix = w[..., first * channels : (first + at_once) * channels]
        return np.asarray(gathered.reshape(*x.shape[:-4], -1, matrix.shape[-1]) @ matrix.mT)

    total = functools.reduce(np.add, map(product, range(0, len(seen), at_once)))
    if core.dtype.kind != "f" and carrier == FLOAT64:
        total = total.astype(INT64)  # only a cast between integers wraps
    return total.astype(core.dtype, copy=False)


def _window(core: Window) -> Array:
    w = None if core.w is None else _values(core.w).astype(core.dtype)
    seen = taps(_values(core.x).astype(core.dtype), core.sliding, core.fill)
    terms = (pixels if w is None else pixels * w[tap] for tap, pixels in seen)
    total: Array = next(terms).copy()
    if core.combine == "max":
        np.fmax(total, identity("max", core.dtype).payload, out=total)
    for term in terms:
        (np.add if core.combine == "add" else np.fmax)(total, term, out=total)
    return total


def reach(dtype: DType, zero_point: int) -> int:
    """The farthest that an integer of this type can be from a zero point."""
    limits = np.iinfo(dtype)
    return max(limits.max - zero_point, zero_point - limits.min)
