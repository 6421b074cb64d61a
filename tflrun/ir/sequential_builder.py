"""The builder for a sequential kernel, whose `with` blocks become its loops and branches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tflrun.ir.builder import Builder
from tflrun.ir.expr import FALSE, TRUE, Expr, Term, constant, variable
from tflrun.ir.index import Index, clamped, coordinate
from tflrun.ir.sequential import POSITION, Assign, If, Loop, SequentialKernel, Statement, Write
from tflrun.ir.types import INT32, DType
from tflrun.ir.view import Load, View


@contextmanager
def sequential(build: Builder) -> Iterator[SequentialBuilder]:
    """Emit one sequential kernel, with the statements that are written within the block."""
    code = SequentialBuilder()
    yield code
    build.kernels.append(SequentialKernel((), (), nodes=(build.node,), body=tuple(code.block)))


def index(value: Expr, extent: int) -> Index:
    """Return an int32 as an index below `extent`. One unsigned minimum keeps it in bounds."""
    return clamped(value.bitcast(np.uint32), 0, extent - 1)


class SequentialBuilder:
    """An expression is evaluated by each statement that uses it. `let` keeps its present value."""

    def __init__(self) -> None:
        self.block: list[Statement] = []
        self._numbers = itertools.count()

    def let(self, value: Expr | int) -> Expr:
        """Declare a variable, and return it. A Python integer makes an int32."""
        value = value if isinstance(value, Expr) else constant(value, INT32)
        declared = variable(f"s{next(self._numbers)}", value.dtype)
        self.set(declared, value)
        return declared

    def set(self, target: Expr, value: Term) -> None:
        """Assign to a variable, or to an element such as `view[at]`."""
        value = value if isinstance(value, Expr) else constant(value, target.dtype)
        if isinstance(target, Load):
            self.block.append(Write(target.payload, target.address, value))
        else:
            self.block.append(Assign(target.payload, value))

    def set_each(self, extent: int, assignment: Callable[[Index], tuple[Expr, Expr]]) -> None:
        """Make `extent` independent assignments, each given as an element and its new value."""
        target, value = assignment(coordinate(POSITION, extent))
        assert isinstance(target, Load)
        self.block.append(Write(target.payload, target.address, value, extent))

    def stored(self, value: Expr) -> View:
        """Return a new scalar tensor, with the present value of an expression."""
        result = View.new((), value.dtype)
        self.set(result[()], value)
        return result

    def filled(self, shape: Sequence[int], dtype: DType, value: object = 0) -> View:
        """Return a new tensor, with every element set to `value`."""
        result = View.new(shape, dtype)
        flat = View(result.buffer, result.layout.dense([result.size]))
        self.set_each(flat.size, lambda at: (flat[at], constant(value, dtype)))
        return result

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        if condition is not FALSE:
            self.block.append(If(condition, tuple(body)))

    @contextmanager
    def loop(
        self,
        limit: int,
        condition: Callable[[Index], Expr] = lambda _: TRUE,
        amortized: int | None = None,
    ) -> Iterator[Index]:
        """Count from 0 while `condition(counter)` holds, for at most `limit` iterations."""
        name = f"n{next(self._numbers)}"
        counter = coordinate(name, limit)
        with self._nested() as body:
            yield counter
        self.block.append(Loop(name, limit, amortized or limit, condition(counter), tuple(body)))

    @contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        outer, self.block = self.block, []
        yield self.block
        self.block = outer
