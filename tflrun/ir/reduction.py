"""Reductions as expressions, which lets softmax and norms be ordinary formulas."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from tflrun.errors import OperandError
from tflrun.ir.expr import Expr, constant, walk
from tflrun.ir.index import Index, coordinate
from tflrun.ir.sizes import integer
from tflrun.ir.types import BOOL, DType

Combine = Literal["add", "mul", "min", "max"]
STEP = "r"


class Reduction(Expr):
    """`body` combined over every value of the coordinate `step`, in any order.

    A reduction nested in the body must not depend on this step, because it is computed once,
    beforehand.
    """

    __slots__ = ()

    @property
    def body(self) -> Expr:
        return self.args[0]

    @property
    def combine(self) -> Combine:
        return self.payload[0]  # type: ignore[no-any-return]

    @property
    def extent(self) -> int:
        return integer(self.payload[1])

    @property
    def step(self) -> Index:
        return coordinate(STEP, self.extent)

    def _complete(self) -> None:
        self.variables = self.variables - {STEP}

    def with_args(self, args: Sequence[Any]) -> Expr:
        return Reduction.make("reduce", tuple(args), self.dtype, self.payload)


def reduce(combine: Combine, extent: int, body: Callable[[Index], Expr]) -> Expr:
    """Combine body(0), ..., body(extent - 1), in the body's own type."""
    if extent < 1:
        raise OperandError("a reduction needs at least one element")
    value = body(coordinate(STEP, extent))
    if extent == 1:
        return value
    return Reduction.make("reduce", (value,), value.dtype, (combine, integer(extent)))


def reductions(roots: Iterable[Expr]) -> list[Reduction]:
    """Return the reductions in these expressions, each after those that it contains."""
    return [expr for expr in walk(roots, lambda e: e.reduces) if isinstance(expr, Reduction)]


def identity(combine: Combine, dtype: DType) -> Expr:
    """Return the value that leaves any other unchanged under `combine`."""
    if combine in ("add", "mul"):
        return constant(int(combine == "mul"), dtype)
    if dtype == BOOL:
        return constant(combine == "min", dtype)
    if dtype.kind == "f":
        return constant(np.inf if combine == "min" else -np.inf, dtype)
    limits = np.iinfo(dtype)
    return constant(limits.max if combine == "min" else limits.min, dtype)
