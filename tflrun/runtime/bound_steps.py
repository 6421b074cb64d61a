"""Remembers what the executor decided at one position of a plan, for each set of shapes.

Finding a step, solving for its free sizes and laying out its buffers take far longer than a small
program runs. All of that follows from the guarded shapes and values, so when those come back, the
program is bound to them, and its next calls are one lookup and one built-in function.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from tflrun.backends.values import Values, on_host
from tflrun.ir.types import Array, Shape
from tflrun.runtime.free_guards import PARAMETERS
from tflrun.runtime.plan import Call, Plan, Step

_MOST_KEYS = 2048  # a binding takes about 2 kB


class BoundStep(NamedTuple):
    step: Step
    call: Call
    run: Callable[..., list[Array] | None]  # as `BoundRun.run`
    operands: Sequence[int]
    work: int


class BoundSteps:
    """Serves the steps that start at one position. It must be dropped when another is added."""

    def __init__(self, plan: Plan, start: int) -> None:
        self._shaped, self._valued = _deciding(plan.steps.get(start, ()))
        self._state = {tensor for slot in plan.state for tensor in (slot.before, slot.after)}
        self._bound: dict[Hashable, BoundStep | None] = {}  # None for a key that was seen once
        self._unbindable: set[Step] = set()

    def _key(self, values: Values) -> Hashable:
        key: Hashable = None
        for tensor in self._shaped:
            key = key, values[tensor].shape
        for tensor in self._valued:
            key = key, on_host(values[tensor]).tobytes()
        return key

    def run(self, values: Values) -> BoundStep | None:
        """Add the results to `values` and return the binding, or else change nothing."""
        if (bound := self._bound.get(key := self._key(values))) is None:
            return None
        if (results := bound.run(*map(values.__getitem__, bound.operands))) is None:
            del self._bound[key]
            return None
        bound.call.store(results, values)
        if bound.step.constants:
            values.update(bound.step.constants)
        return bound

    def note(self, step: Step, values: Values, work: int) -> None:
        """Note that the executor has just run this step, and bind it if that is the second time."""
        if step in self._unbindable:
            return
        if len(self._bound) >= _MOST_KEYS:
            self._bound.clear()
        key = self._key(values)
        self._bound[key] = self._bind(step, values, work) if key in self._bound else None

    def _bind(self, step: Step, values: Values, work: int) -> BoundStep | None:
        call, program = step.call, step.program
        assert call
        assert program
        operands = [tensor for tensor, _ in call.inputs if tensor != PARAMETERS]
        arrays = [values[tensor] for tensor in operands]
        if not all(type(x) is ndarray and x.flags.c_contiguous for x in arrays):
            return None
        inputs: list[Any] = [*range(len(arrays))]
        if step.guards.free:
            inputs.append(values[PARAMETERS])
        arguments, count = [(x.shape, x.dtype) for x in arrays], len(call.results)
        # State must stay resident, and an open loop needs the budget in force.
        plain = self._state.isdisjoint((*operands, *call.results)) and not call.has_open_loops
        if plain and (bound := program.bind(arguments, inputs, range(count), count)):
            return BoundStep(step, call, bound.run, operands, work)
        self._unbindable.add(step)
        return None


def _deciding(steps: Sequence[Step]) -> tuple[list[int], list[int]]:
    """Return the tensors whose shapes decide among these steps, and those whose values do.

    A binding checks its own operands, so an operand that always has one shape is left out.
    """
    shapes: dict[int, set[Shape | None]] = defaultdict(set)  # None stands for any
    valued: set[int] = set()
    for guards, call in ((step.guards, step.call) for step in steps):
        operands = dict(call.inputs if call else ())
        for tensor, shape in guards.shapes:
            shapes[tensor].add(shape if tensor in operands else None)
        valued.update(tensor for tensor, _ in guards.values)
        if free := guards.free:
            shapes.update({tensor: {None} for tensor, _ in free.shapes})
            valued.update(tensor for tensor, _, _ in free.values)
    return [t for t, seen in shapes.items() if None in seen or len(seen) > 1], list(valued)
