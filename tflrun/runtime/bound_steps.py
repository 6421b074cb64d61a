"""Runs the steps that start at one position of a plan through their bound programs.

Finding a step, solving for its free sizes and laying out its buffers take Python far longer than a
small program runs. A bound program does all that itself, and declines if its guards do not hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tflrun.backends.base import Program
from tflrun.backends.binding import Use
from tflrun.backends.values import DeviceArray, Value, Values
from tflrun.ir.types import Array
from tflrun.runtime.bound_guards import free_use, guarded_arguments, guarded_tensors
from tflrun.runtime.free_guards import PARAMETERS
from tflrun.runtime.plan import Call, Plan, Step

# Of one tensor of state. A larger one may be updated in place, and is not worth copying.
_MOST_COPIED_BYTES = 1 << 13


class BoundStep(NamedTuple):
    step: Step
    call: Call
    run: Callable[..., list[Array] | None]  # as `BoundRun.run`
    arguments: Sequence[int]  # the tensors that it reads or guards

    @property
    def work(self) -> int:
        """Return the work of the last run."""
        free = self.step.guards.free
        return self.call.work + free.meter.last if free else self.call.work


class BoundSteps:
    """It must be dropped when a step is added at its position, since that one may be preferred."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._state = {tensor for slot in plan.state for tensor in (slot.before, slot.after)}
        self._bound: dict[Step, BoundStep] = {}
        self._tried: dict[Step, Program] = {}  # a retry can give a step another program

    def __contains__(self, step: Step) -> bool:
        return step in self._bound

    def alike(self, step: Step) -> list[BoundStep]:
        """Return the bindings that can stand in for a step, with its own first."""
        found = [bound for bound in self._bound.values() if bound.step.outline == step.outline]
        return sorted(found, key=lambda bound: bound.step is not step)

    def run(self, values: Values) -> BoundStep | None:
        """Add the results to `values` and return the binding, or else change nothing."""
        for bound in self._bound.values():
            step, call, run, arguments = bound
            if (results := run(*map(values.__getitem__, arguments))) is not None:
                call.store(results, values)
                if step.constants:
                    values.update(step.constants)
                return bound
        return None

    def add(self, step: Step, values: Values) -> bool:
        """Bind a step that has just run on these values if it can be, and return whether it was."""
        call, program = step.call, step.program
        if not (call and program) or self._tried.get(step) is program:
            return False
        operands = [tensor for tensor, _ in call.inputs if tensor != PARAMETERS]
        tensors = list(dict.fromkeys([*operands, *guarded_tensors(step.guards)]))
        self._tried[step] = program
        self._bound.pop(step, None)
        state = [values[tensor] for tensor in self._state.intersection((*tensors, *call.results))]
        # An open loop needs the budget in force.
        if call.has_open_loops or not all(self._may_leave_on_host(step, x) for x in state):
            return False
        # A resident operand will come as an array too, once the step that makes it is bound.
        arrays = [values[tensor] for tensor in tensors]
        if not all(isinstance(x, DeviceArray) or x.flags.c_contiguous for x in arrays):
            return False
        use = Use(
            guarded_arguments(step.guards, tensors, arrays),
            inputs=[*map(tensors.index, operands)],
            outputs=range(len(call.results)),
            first_check=len(call.results),
            free=free_use(self._plan, step),
        )
        if bound := program.bind(use):
            self._bound[step] = BoundStep(step, call, bound.run, tensors)
        return bound is not None

    def _may_leave_on_host(self, step: Step, state: Value) -> bool:
        """A step that is the whole plan gets a `Replay`, which binds only resident state."""
        is_whole = (step.start, step.end) == (0, self._plan.length)
        return not is_whole and math.prod(state.shape) * state.dtype.itemsize <= _MOST_COPIED_BYTES
