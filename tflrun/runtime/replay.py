"""Repeats a run that was a single call, with the executor's decisions already made.

Most models are one program, and a small one computes in less time than it takes to walk a plan. A
replay decides nothing: at anything unusual it changes nothing, and the executor does the run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from numpy import ndarray

from tflrun.backends.base import Program, Retry
from tflrun.backends.binding import Confirm, Use, suit
from tflrun.backends.values import Value
from tflrun.errors import BackendError
from tflrun.ir.types import Array
from tflrun.limits import Budget
from tflrun.runtime.bound_guards import free_use, guarded_arguments
from tflrun.runtime.free_guards import PARAMETERS
from tflrun.runtime.plan import Call, Plan, Step

_UNUSUAL = (BackendError, MemoryError, Retry)
_MOST_BINDINGS = 2  # a program keeps its state in two sets of buffers, in turn
_shape_of = attrgetter("shape")


class _Binding(NamedTuple):
    """What `Program.bind` gave for one set of state buffers."""

    run: Callable[..., list[Array] | None]
    state: dict[Hashable, Value]  # the slots that it writes
    queue: Callable[..., Confirm | None] | None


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
        self._arguments = guarded_arguments(step.guards, plan.inputs, inputs)
        self._free = free_use(plan, step)
        guarded = dict(step.guards.shapes)
        read = [slot for slot in plan.state if slot.before in guarded]
        self._read_keys = [slot.key for slot in read]
        self._read_shapes = [guarded[slot.before] for slot in read]
        given = [*plan.inputs, *(slot.before for slot in read)]
        where = {tensor: position for position, tensor in enumerate(given)}
        self._operands = [where[tensor] for tensor, _ in call.inputs if tensor != PARAMETERS]
        # Each output is a position among the results, or a constant.
        results: dict[int, Any] = {tensor: position for position, tensor in enumerate(call.results)}
        sources = plan.constants | dict(step.constants) | results
        self._outputs: list[int | Array] = [sources[tensor] for tensor in plan.outputs]
        self._written = [(s.key, results[s.after]) for s in plan.state if s.after != s.before]

        # Bindings are found by the identity of the state's buffers, which also proves their shapes.
        self._buffers_of: Callable[[Any], Hashable] = (
            itemgetter(*self._read_keys) if read else lambda state: None
        )
        self._bindings: dict[Hashable, _Binding] = {}
        self._may_bind = True
        self._stateless: Callable[..., list[Array] | None] | None = None  # the whole of `run`

    @staticmethod
    def of(
        plan: Plan,
        step: Step,
        inputs: Sequence[Array],
        state: dict[Hashable, Value],
        budget: Budget,
    ) -> Replay | None:
        """Return a replay of a run that was only this step, if its call gave all the results."""
        if not ((call := step.call) and step.program) or call.counted:
            return None
        constants = {*plan.constants, *(tensor for tensor, _ in step.constants)}
        outputs = [tensor for tensor in plan.outputs if tensor not in constants]
        fresh = set(call.results) - set(call.resident) - {slot.after for slot in plan.state}
        computed = all(slot.after in (slot.before, *call.results) for slot in plan.state)
        computed &= len(set(outputs)) == len(outputs) and fresh.issuperset(outputs)
        plain = all(tensor in plan.inputs for tensor, _ in step.guards.values)
        plain &= not (step.guards.free and plan.state)
        plain &= not any(order for _, order in call.inputs)
        numbers = not any(x.dtype.hasobject for x in inputs)
        if computed and plain and numbers:
            return Replay(plan, step, call, step.program, inputs, state, budget)
        return None

    def run(self, inputs: Sequence[Any]) -> list[Array] | None:
        """Return the outputs, or None if the executor must do this run."""
        try:
            if self._stateless:
                return self._stateless(*inputs)
            if self._call.has_open_loops:
                return self._run_within_budget(inputs)
            return self._run(inputs)
        except _UNUSUAL:
            return None

    def queue(self, inputs: Sequence[Any]) -> Confirm | None:
        """Start a run that updates its state in place, or return None if it cannot be queued."""
        with suppress(KeyError, TypeError, *_UNUSUAL):
            _, written, queue = self._bindings[self._buffers_of(self._state)]
            if queue and (confirm := queue(*inputs)):
                self._state.update(written)
                return confirm
        return None

    @property
    def can_overlap(self) -> bool:
        """A run that starts early cannot be taken back, so it must not depend on the last."""
        return self.program.overlaps_runs and not (self._read_keys or self._written)

    def run_overlapped(
        self, samples: Iterable[Sequence[Any]], unfinished: deque[Sequence[Any]]
    ) -> Iterator[list[Array]]:
        """Stop where `run` would return None. Samples not yet yielded stay in `unfinished`."""

        def feed() -> Iterator[Sequence[Value]]:
            for inputs in samples:
                unfinished.append(inputs)
                if not suit(inputs, self._arguments):
                    return
                yield [inputs[at] for at in self._operands]

        with suppress(*_UNUSUAL):
            for results in self.program.run_each(feed()):
                self._call.raise_failed_checks(results)
                unfinished.popleft()
                yield self._outputs_among(results)

    def _run_within_budget(self, inputs: Sequence[Any]) -> list[Array] | None:
        budget = self._budget
        budget.restart(inputs)
        budget.spent = self._call.work
        try:
            with budget:
                return self._run(inputs)
        finally:
            budget.inputs = ()

    def _run(self, inputs: Sequence[Any]) -> list[Array] | None:
        if not self._may_bind:
            return self._run_unbound(inputs)
        try:
            run, written, _ = self._bindings[self._buffers_of(self._state)]
        except (KeyError, TypeError):  # new buffers, or else state that is absent or on the host
            if not (self._free or suit(inputs, self._arguments)):
                return None
            self._may_bind = self._bind()
            return self._run(inputs)
        if (outputs := run(*inputs)) is not None:
            self._state.update(written)
        return outputs

    def _run_unbound(self, inputs: Sequence[Any]) -> list[Array] | None:
        if self._free or not suit(inputs, self._arguments) or (state := self._read_state()) is None:
            return None
        given = [*inputs, *state]
        results = self.program.run([given[at] for at in self._operands])
        if self._call.checks:
            self._call.raise_failed_checks(results)
        if self._written:
            self._state.update([(key, results[position]) for key, position in self._written])
        return self._outputs_among(results)

    def _bind(self) -> bool:
        """Bind the program to the buffers that hold the state now, and return whether it could."""
        if len(self._bindings) >= _MOST_BINDINGS:
            self._bindings.clear()
        state = self._read_state()
        if state is None or any(type(value) is ndarray for value in state):
            return False
        given: list[Any] = [*range(len(self._arguments)), *state]
        operands, results = [given[at] for at in self._operands], len(self._call.results)
        use = Use(self._arguments, operands, self._outputs, results, self._free)
        if not (bound := self.program.bind(use)):
            return False
        written = {key: bound.resident[at] for key, at in self._written}
        self._bindings[self._buffers_of(self._state)] = _Binding(bound.run, written, bound.queue)
        if not (state or written or self._call.has_open_loops):
            self._stateless = bound.run
        return True

    def _read_state(self) -> list[Value] | None:
        """Return the state that the call reads, if it is like the first run's."""
        try:
            state = list(map(self._state.__getitem__, self._read_keys))
        except KeyError:  # it has been reset
            return None
        return state if list(map(_shape_of, state)) == self._read_shapes else None

    def _outputs_among(self, results: Sequence[Any]) -> list[Array]:
        return [results[at] if isinstance(at, int) else at.copy() for at in self._outputs]
