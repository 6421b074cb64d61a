"""The rules of a sequential kernel, for `verifier.py`."""

from collections.abc import Iterator, Mapping

from tflrun.ir.expr import TRUE, walk
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import STEP
from tflrun.ir.sequential import (
    POSITION,
    Assign,
    Block,
    If,
    Loop,
    SequentialKernel,
    Write,
    operands,
    statements,
)
from tflrun.ir.types import BOOL, DType

_Scope = Mapping[str, DType | int]  # the type of each variable, and the extent of each coordinate


def broken_rules(kernel: Kernel) -> Iterator[str]:
    """Yield a message for each rule that the kernel breaks."""
    assert isinstance(kernel, SequentialKernel)
    if not kernel.writes:
        yield "it does nothing"
    yield from _broken_in(kernel.body, {})
    accesses = [(load.payload, load.address) for load in kernel.loads if load.mask is TRUE]
    accesses += [(s.buffer, s.address) for s in statements(kernel.body) if isinstance(s, Write)]
    for buffer, address in accesses:
        if address.low < 0 or address.high >= buffer.size:
            yield f"it accesses elements {address.low} to {address.high} of {buffer.size}"


def _broken_in(block: Block, outer: _Scope) -> Iterator[str]:
    scope = dict(outer)
    for statement in block:
        visible = dict(scope)
        if isinstance(statement, Loop):
            visible[statement.counter] = statement.limit
        elif isinstance(statement, Write):
            visible[POSITION] = statement.extent
        for expr in walk(operands(statement)):
            if expr.op in ("variable", "coordinate"):
                name, kind = (expr.payload, expr.dtype) if expr.op == "variable" else expr.payload
                if name != STEP and (name not in visible or visible[name] != kind):
                    yield f"it uses {name}, which is not declared as such"
        match statement:
            case Assign(name, value) if scope.setdefault(name, value.dtype) != value.dtype:
                yield f"it assigns {value.dtype} to {name}, which is {scope[name]}"
            case Write(buffer, _, value) if value.dtype != buffer.dtype:
                yield f"it stores {value.dtype} into {buffer.dtype}"
            case If(condition=condition, body=body) | Loop(condition=condition, body=body):
                if condition.dtype != BOOL:
                    yield f"it has a condition of {condition.dtype}"
                yield from _broken_in(body, visible)
