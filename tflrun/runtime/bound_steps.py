"""Remembers what the executor decided at one position of a plan, for each set of shapes.

Finding a step, solving for its free sizes and laying out its buffers take far longer than a small
program runs. All of that follows from the guarded shapes and values, so when those come back, the
program is bound to them, and its next calls are one lookup and one built-in function.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from tflrun.backends.values import Values, on_host
from tflrun.ir.types import Array
from tflrun.runtime.free_guards import PARAMETERS
from tflrun.runtime.plan import Plan, Step

_MOST_KEYS = 2048  # a binding takes about 2 kB


class BoundStep(NamedTuple):
    step: Step
    run: Callable[..., list[Array] | None]  # as `BoundRun.run`
    operands: Sequence[int]
    results: Sequence[int]
    work: int


class BoundSteps:
    """Serves the steps that start at one position. It must be dropped when another is added."""

    def __init__(self, plan: Plan, start: int) -> None:
        guards: list[Any] = [step.guards for step in plan.steps.get(start, ())]
        guards += [each.free for each in guards if each.free]
        self._shaped = list({guard[0] for each in guards for guard in each.shapes})
        self._valued = list({guard[0] for each in guards for guard in each.values})
        self._state = {tensor for slot in plan.state for tensor in (slot.before, slot.after)}
        self._bound: dict[Hashable, BoundStep | None] = {}  # None for a key that was seen once
        self._unbindable: set[Step] = set()

    def _key(self, values: Values) -> Hashable:
        """Return all that the steps' guards depend on, apart from storage orders."""
        parts: list[Any] = []
        for tensor in self._shaped:
            parts += [values[tensor].shape]
        for tensor in self._valued:
            parts += [on_host(values[tensor]).tobytes()]
        return tuple(parts)

    def run(self, values: Values) -> BoundStep | None:
        """Add the results to `values` and return the binding, or else change nothing."""
        if (bound := self._bound.get(key := self._key(values))) is None:
            return None
        if (results := bound.run(*map(values.__getitem__, bound.operands))) is None:
            del self._bound[key]
            return None
        values.update(zip(bound.results, results))  # noqa: B905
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
            return BoundStep(step, bound.run, operands, call.results, work)
        self._unbindable.add(step)
        return None
