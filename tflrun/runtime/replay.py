"""Repeats a run that was a single call, with the executor's decisions already made.

Most models are one program, and a small one computes in less time than it takes to walk a plan. A
replay decides nothing: at anything unusual it changes nothing, and the executor does the run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from numpy import ndarray

from tflrun.backends.base import Program, Retry
from tflrun.backends.values import Value
from tflrun.errors import BackendError
from tflrun.ir.types import Array
from tflrun.limits import Budget
from tflrun.runtime.plan import Call, Plan, Step

_UNUSUAL = (BackendError, MemoryError, Retry)
_shape_of = attrgetter("shape")


class Replay:
    def __init__(
        self,
        plan: Plan,
        step: Step,
        call: Call,
        program: Program,
        inputs: Sequence[Array],
        state: dict[Hashable, Value],
        budget: Budget,
    ) -> None:
        self.program, self._call, self._state, self._budget = program, call, state, budget
        self._expected = [(position, x.shape, x.dtype) for position, x in enumerate(inputs)]
        guarded = dict(step.guards.shapes)
        read = [slot for slot in plan.state if slot.before in guarded]
        self._read_keys = [slot.key for slot in read]
        self._read_shapes = [guarded[slot.before] for slot in read]
        given = [*plan.inputs, *(slot.before for slot in read)]
        self._operands = _positions([tensor for tensor, _ in call.inputs], given)
        results = [*call.results, *[-1] * len(call.checks)]
        self._outputs = _positions(plan.outputs, results)
        written = [slot for slot in plan.state if slot.after != slot.before]
        self._written = [(slot.key, results.index(slot.after)) for slot in written]

    @staticmethod
    def of(
        plan: Plan,
        step: Step,
        inputs: Sequence[Array],
        state: dict[Hashable, Value],
        budget: Budget,
    ) -> Replay | None:
        """Return a replay of a run that was only this step, if its call gave all the results."""
        if not (step.gives_outputs and (call := step.call) and step.program):
            return None
        computed = all(slot.after in (slot.before, *call.results) for slot in plan.state)
        plain = not step.guards.values and not any(order for _, order in call.inputs)
        numbers = not any(x.dtype.hasobject for x in inputs)
        if computed and plain and numbers:
            return Replay(plan, step, call, step.program, inputs, state, budget)
        return None

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Return the outputs, or None if the executor must do this run."""
        if (operands := self._operands_for(inputs)) is None:
            return None
        try:
            if self._call.has_open_loops:
                results = self._run_within_budget(inputs, operands)
            else:
                results = self.program.run(operands)
        except _UNUSUAL:
            return None
        if self._call.checks:
            self._call.raise_failed_checks(results)
        if self._written:
            self._state.update([(key, results[position]) for key, position in self._written])
        return results if self._outputs is None else [results[at] for at in self._outputs]

    @property
    def can_overlap(self) -> bool:
        """A run that starts early cannot be taken back, so it must not depend on the last."""
        return self.program.overlaps_runs and not (self._read_keys or self._written)

    def run_overlapped(
        self, samples: Iterable[Sequence[Any]], unfinished: deque[Sequence[Any]]
    ) -> Iterator[list[Any]]:
        """Stop where `run` would return None. Samples not yet yielded stay in `unfinished`."""

        def feed() -> Iterator[Sequence[Value]]:
            for inputs in samples:
                unfinished.append(inputs)
                if (operands := self._operands_for(inputs)) is None:
                    return
                yield operands

        with suppress(*_UNUSUAL):
            for results in self.program.run_each(feed()):
                self._call.raise_failed_checks(results)
                unfinished.popleft()
                yield results if self._outputs is None else [results[at] for at in self._outputs]

    def _run_within_budget(self, inputs: Sequence[Any], operands: Sequence[Value]) -> list[Value]:
        budget = self._budget
        budget.restart(inputs)
        budget.spent = self._call.work
        try:
            with budget:
                return self.program.run(operands)
        finally:
            budget.inputs = ()

    def _operands_for(self, inputs: Sequence[Any]) -> Sequence[Value] | None:
        """Return the program's inputs, if these arrays and the state are like the first run's."""
        if len(inputs) != len(self._expected):
            return None
        for position, shape, dtype in self._expected:
            x = inputs[position]
            if type(x) is not ndarray or x.shape != shape or x.dtype != dtype:
                return None
            if not x.flags.c_contiguous:
                return None
        if self._read_keys:
            try:
                state = list(map(self._state.__getitem__, self._read_keys))
            except KeyError:  # it has been reset
                return None
            if list(map(_shape_of, state)) != self._read_shapes:
                return None
            inputs = [*inputs, *state]
        return inputs if self._operands is None else [inputs[at] for at in self._operands]


def _positions(wanted: Sequence[int], among: Sequence[int]) -> list[int] | None:
    """Return where each tensor is in a list, or None if the two lists are the same."""
    where = {tensor: position for position, tensor in enumerate(among)}
    return None if list(wanted) == list(among) else [where[tensor] for tensor in wanted]
