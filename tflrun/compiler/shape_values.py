"""Folds shape arithmetic on free sizes, such as SHAPE, GATHER and PACK in front of a RESHAPE.

NumPy cannot compute with sizes, so those operators are lowered like any other, and their tiny
kernels are interpreted here. The kernels stay, in case their results are also used as data.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import STEP, Reduction
from tflrun.ir.sizes import NeedsConstant, below, is_free
from tflrun.ir.types import BOOL, FLOAT32, LARGEST_WHOLE_FLOAT, Array
from tflrun.ir.view import View

_MOST_ELEMENTS = 64


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b or 1) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    "abs": abs,
    "min": min,
    "max": max,
    "div": _truncated,
    "rem": lambda a, b: a - _truncated(a, b) * (b or 1),
    "bounded": lambda a: a,
}


class ShapeValues:
    """Holds the elements of the buffers that follow from constants and free sizes alone."""

    def __init__(self) -> None:
        self.known: dict[Buffer, Array] = {}  # flat arrays of objects

    def fold(self, kernels: Sequence[Kernel], results: Sequence[View]) -> list[View]:
        """Interpret one operator if possible, and return its results, as constants if they are."""
        with suppress(NeedsConstant):
            written: dict[Buffer, Array] = {}
            for kernel in kernels:
                self._run(kernel, written)
            self.known |= written
        return [self._folded(view) for view in results]

    def read(self, view: View) -> Array | None:
        """Return a view's elements if they are known: as objects, if any of them is a size."""
        if view.buffer not in self.known or view.layout.has_free_sizes:
            return None
        values = view.over(self.known[view.buffer])
        return values if is_free(*values.flat) else values.astype(view.dtype)

    def _folded(self, view: View) -> View:
        values = self.read(view)
        return view if values is None or values.dtype.hasobject else View.of(values)

    def _run(self, kernel: Kernel, written: dict[Buffer, Array]) -> None:
        sizes = [kernel.size, *(buffer.size for buffer in kernel.writes)]
        if kernel.core or not kernel.stores or is_free(*sizes) or max(sizes) > _MOST_ELEMENTS:
            raise NeedsConstant
        memory = {b: written.get(b, self.known.get(b, b.data)) for b in kernel.reads}
        if any(values is None for values in memory.values()):
            raise NeedsConstant
        for position in itertools.product(*map(range, kernel.shape)):
            at = _Interpreter(memory, {f"i{axis}": n for axis, n in enumerate(position)})
            for store in kernel.stores:
                values = written.setdefault(store.buffer, np.zeros(store.buffer.size, object))
                if at.value(store.mask):
                    values[operator.index(at.value(store.address))] = at.value(store.value)


class _Interpreter:
    """Evaluates expressions at one position. Nothing wraps, since sizes are far below 2^31."""

    def __init__(self, memory: Mapping[Buffer, Any], bound: Mapping[str, int]) -> None:
        self._memory, self._bound = memory, bound

    def value(self, expr: Expr) -> Any:
        to_float = expr.op == "cast" and expr.dtype == FLOAT32  # as for the limit of a RANGE
        if to_float and abs(number := self.value(expr.args[0]) + 0) <= LARGEST_WHOLE_FLOAT:
            return number
        if expr.dtype != BOOL and (expr.dtype.kind != "i" or expr.dtype.itemsize < 4):
            raise NeedsConstant
        if isinstance(expr, Reduction):
            steps = ({**self._bound, STEP: step} for step in range(expr.extent))
            terms = [_Interpreter(self._memory, bound).value(expr.body) for bound in steps]
            return reduce(_OPERATIONS[expr.combine], terms)
        args = map(self.value, expr.args)
        match expr.op:
            case "constant" | "size":
                return _plain(expr.payload)
            case "coordinate":
                return self._bound[expr.payload[0]]
            case "linear":
                return sum(map(operator.mul, expr.payload[0], args), expr.payload[1])
            case "quotient":
                return next(args) // expr.payload
            case "modulo":
                return next(args) % expr.payload
            case "load":
                address, mask = args
                return _plain(self._memory[expr.payload][operator.index(address)]) if mask else 0
            case "cast":
                return bool(next(args)) if expr.dtype == BOOL else next(args) + 0
            case "where":
                return self.value(expr.args[1 if next(args) else 2])
            case "not" if expr.dtype == BOOL:
                return not next(args)
            case "and" | "or" if expr.dtype == BOOL:
                # Rounding down tests a remainder and two signs. Only the remainder's test varies.
                ordered = sorted(expr.args, key=self._may_vary)
                return (all if expr.op == "and" else any)(map(self.value, ordered))
        if expr.op not in _OPERATIONS:
            raise NeedsConstant
        return _OPERATIONS[expr.op](*args)

    def _may_vary(self, test: Expr) -> bool:
        if test.op not in ("eq", "ne"):
            return False
        a, b = map(self.value, test.args)
        return is_free(a, b) and not (below(a, b) or below(b, a))


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number
