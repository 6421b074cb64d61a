"""Declares an operator by its lowering alone. Its reference runs that lowering in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Placed
from tflrun.ir.cores import evaluate_core
from tflrun.ir.evaluate import evaluate, position_grid
from tflrun.ir.graph import Node
from tflrun.ir.index import as_index, coordinates
from tflrun.ir.kernel import Contract, Window
from tflrun.ir.packed import PackedProduct
from tflrun.ir.types import FLOAT32, FLOAT64, Array, DType, Shape
from tflrun.ir.view import View
from tflrun.limits import KERNEL_ELEMENT, PYTHON_STEP, check_tensor, spend
from tflrun.ops.registry import F, Lowering, Reference, lowering, operation


def in_primitives(*names: str, **traits: Any) -> Callable[[F], F]:
    """Declare operators by their lowering. `traits` are fields of `Operation`."""

    def declare(lower: F) -> F:
        operation(*names, **traits)(reference_of(lower))
        return lowering(*names)(lower)

    return declare


def reference_of(lower: Lowering) -> Reference:
    """Return a reference implementation that evaluates a lowering in NumPy."""

    def reference(node: Node, *arrays: Array | None) -> list[Array]:
        views = [None if array is None else View.of(array) for array in arrays]
        results = lower(_EagerBuilder(node, _values), node, *views)
        return [_values(view) for view in ([results] if isinstance(results, View) else results)]

    return reference


class _EagerBuilder(Builder):
    """A builder for constant operands. `Builder` already folds maps; this folds the rest too."""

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

    def matmul(
        self, x: View, w: View, dtype: DType = FLOAT32, x_zero: int = 0, w_zero: int = 0
    ) -> View:
        """Sum float32 in float64, so that the result does not depend on the host's BLAS.

        A hybrid layer may quantize it next, and the last bit then decides a whole step.
        """
        if dtype != FLOAT32:
            return super().matmul(x, w, dtype, x_zero, w_zero)
        return View.of(_values(super().matmul(x, w, FLOAT64, x_zero, w_zero)).astype(FLOAT32))

    def _accumulate(self, shape: Shape, core: Contract | Window | PackedProduct) -> View:
        if core.x.dtype.kind not in "biuf":
            raise ModelError(f"it does not take {core.x.dtype} operands")
        check_tensor(shape, core.dtype.itemsize)
        if 0 in (*shape, core.x.size, core.depth):
            return View.of(np.zeros(shape, core.dtype))
        elements_per_tap = math.prod(shape[:-1]) * core.x.shape[-1]
        taps = 1 if isinstance(core, PackedProduct) else core.sliding.taps
        gathering = taps * (PYTHON_STEP + elements_per_tap * KERNEL_ELEMENT)
        spend(gathering + math.prod(shape) * core.depth)
        return View.of(evaluate_core(core, _values))


def _values(view: View) -> Array:
    data = view.data
    assert data is not None
    return data
