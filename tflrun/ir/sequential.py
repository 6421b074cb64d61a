"""The sequential kernel: statements that one thread runs in order, for greedy and sorting work.

Unlike other kernels, it may read what it has written, and write an element again. It stays safe:
every address is an `Index` that is in bounds or masked, and every loop has a fixed upper limit.
No other kernel writes its buffers. Passes may redirect its loads, and otherwise leave it whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from tflrun.classes import cached_property, dataclass
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import Expr
from tflrun.ir.index import Index
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import reductions

POSITION = "i0"  # the coordinate of a `Write`


@dataclass(frozen=True, slots=True)
class Assign:
    """Sets a scalar variable. The first assignment declares it, until the end of that block."""

    name: str
    value: Expr


@dataclass(frozen=True, slots=True)
class Write:
    """Stores `extent` elements, one for each value of the coordinate `POSITION`, in any order.

    A position must not read an element that another one writes, so a backend may use vectors.
    """

    buffer: Buffer
    address: Index
    value: Expr
    extent: int = 1


@dataclass(frozen=True, slots=True)
class If:
    condition: Expr
    body: Block


@dataclass(frozen=True, slots=True)
class Loop:
    """Repeats while `condition` holds, at most `limit` times. The coordinate `counter` counts up.

    `amortized` bounds the average number of iterations, which is what the budget is charged for.
    """

    counter: str
    limit: int
    amortized: int
    condition: Expr
    body: Block


Statement: TypeAlias = Assign | Write | If | Loop
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class SequentialKernel(Kernel):
    """Its shape and its `stores` are empty. `writes` includes the buffers that only it reads."""

    body: Block = ()

    @property
    def kind(self) -> Literal["sequential"]:
        return "sequential"

    @cached_property
    def expressions(self) -> list[Expr]:
        return [expr for statement in statements(self.body) for expr in operands(statement)]

    @cached_property
    def reads(self) -> list[Buffer]:
        loaded = dict.fromkeys(load.payload for load in self.loads)
        return [buffer for buffer in loaded if buffer not in self.writes]

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(s.buffer for s in statements(self.body) if isinstance(s, Write)))

    @property
    def flops(self) -> int:
        """The steps that it takes in the worst case."""
        return _steps(self.body)

    @property
    def outline(self) -> list[object]:
        """Everything but its expressions that its code depends on, for a fingerprint."""
        parts: list[object] = []
        for statement in statements(self.body):
            match statement:
                case Assign(name, _):
                    parts += ["assign", name]
                case Write(buffer, _, _, extent):
                    parts += ["write", buffer, extent]
                case If(_, body):
                    parts += ["if", len(body)]
                case Loop(counter, limit, _, _, body):
                    parts += ["loop", counter, limit, len(body)]
        return parts

    def with_expressions(self, change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Kernel:
        return replace(self, body=_rebuilt(self.body, iter(change(self.expressions))))


def statements(block: Block) -> Iterator[Statement]:
    """Yield every statement, each before those in its body."""
    for statement in block:
        yield statement
        if isinstance(statement, If | Loop):
            yield from statements(statement.body)


def operands(statement: Statement) -> list[Expr]:
    """Return a statement's own expressions, without those of its body."""
    if isinstance(statement, Write):
        return [statement.address, statement.value]
    return [statement.value if isinstance(statement, Assign) else statement.condition]


def _rebuilt(block: Block, parts: Iterator[Expr]) -> Block:
    """Return the block with its expressions taken from `parts`, in the order of `expressions`."""
    rebuilt: list[Statement] = []
    for statement in block:
        first = next(parts)
        if isinstance(statement, Assign):
            rebuilt.append(replace(statement, value=first))
        elif isinstance(statement, Write):
            assert isinstance(first, Index)
            rebuilt.append(replace(statement, address=first, value=next(parts)))
        else:
            body = _rebuilt(statement.body, parts)
            rebuilt.append(replace(statement, condition=first, body=body))
    return tuple(rebuilt)


def _steps(block: Block) -> int:
    total = 0
    for statement in block:
        steps = 1 + sum(part.extent for part in reductions(operands(statement)))
        if isinstance(statement, Write):
            steps *= statement.extent
        elif isinstance(statement, If):
            steps += _steps(statement.body)
        elif isinstance(statement, Loop):
            steps += statement.amortized * (steps + _steps(statement.body))
        total += steps
    return total
