"""Runs plans: the one loop that takes a subgraph from its inputs to its outputs."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from tflrun.backends.base import Program, Retry, Timing
from tflrun.backends.binding import Confirm
from tflrun.backends.placement import Placement
from tflrun.backends.values import Value, Values, frozen, on_host
from tflrun.errors import BackendError, InputError, ModelError
from tflrun.ir.types import Array
from tflrun.limits import CYCLE_CHECK_INTERVAL, Budget
from tflrun.log import warn
from tflrun.process_settings import single_run
from tflrun.runtime.bound_steps import BoundSteps
from tflrun.runtime.free_guards import PARAMETERS
from tflrun.runtime.plan import Call, Plan, Step
from tflrun.runtime.plan_cache import PlanCache
from tflrun.runtime.ports import bind, bind_some
from tflrun.runtime.replay import Replay

if TYPE_CHECKING:
    from tflrun.runtime.step_replay import StepReplay

# For each step, on average. A longer run gains little, and loses more when its replay gives up.
_MOST_REPLAYED_WORK = 20_000_000
_MOST_REPLAYED_STEPS = 1024  # compiling a far longer function would take seconds
_MOST_STEP_REPLAYS = 64


class TimedPhase(NamedTuple):
    """A phase of a program, or an operator in NumPy. Its start is on `time.perf_counter`."""

    step: Step
    timing: Timing


class Executor:
    """Runs one signature. It is also the `Runtime` that control-flow operators call back."""

    may_replay = True

    def __init__(self, cache: PlanCache) -> None:
        self.cache, self.session, self.interface = cache, cache.session, cache.interface
        self.resources = self.session.resources
        self.trace: dict[Step, None] = dict.fromkeys(cache.forecast)  # the last run's, in order
        self.timeline: list[TimedPhase] | None = None  # if it is a list, runs add their times
        self._lock, self._state = self.session.lock, self.session.state
        self._budget = Budget(self.interface.stored_bytes)
        self._replay: Replay | StepReplay | None = None  # of the last run
        self._replays: dict[Program | None, Replay | None] = {}
        self._step_replays: dict[Hashable, StepReplay] = {}
        self._bound: dict[int, dict[int, BoundSteps]] = defaultdict(dict)  # by subgraph and start
        self._first_runs: list[Step] = []  # the steps that this run was the first to take
        self._names = [port.name for port in self.interface.inputs]
        self._noted: set[Placement] = set()

    def run(self, ordered: Sequence[Any], named: Mapping[str, Any] | None = None) -> list[Array]:
        """Check a caller's inputs, and run on them."""
        with self._lock:
            if replay := self._replay:
                given = self._in_order(ordered, named) if named else ordered
                if given is not None and (outputs := replay.run(given)) is not None:
                    return outputs
        inputs, carried = self._bind(ordered, named or {})
        try:
            return self._execute_from(carried, inputs) if carried else self.execute(inputs)
        except ModelError as error:
            # A model that fails on shapes other than those it declares was given a bad input.
            for port, array in zip(self.interface.inputs, inputs, strict=True):
                if array.shape != port.shape:
                    given = f"input {port.name!r} has shape {list(array.shape)}"
                    declared = (
                        f"the model declares {list(port.shape) if port.has_rank else 'no rank'}"
                    )
                    raise InputError(f"{error} ({given}; {declared})") from error
            raise

    def execute(self, inputs: Sequence[Array]) -> list[Array]:
        """Run on arrays of the right types, whatever their shapes. The results are the caller's."""
        with self._lock:
            replay = None if self.timeline is not None else self._replay
            if replay and (replayed := replay.run(inputs)) is not None:
                return replayed
            previous, self.trace, self._replay = self.trace, {}, None
            if self.interface.carried:
                self._require_carried_to_fit()
            self._budget.restart(inputs)
            try:
                plan = self.cache.plan(self.interface.subgraph)
                values, last = self._evaluate(plan, inputs)
                outputs: list[Any] = [*map(values.__getitem__, plan.outputs)]
                if not (last and last.gives_outputs):
                    outputs = _unshared(outputs, inputs)
            except MemoryError as error:
                raise BackendError(f"out of memory. {error}") from error
            finally:
                self._budget.inputs = ()
            if last and self.may_replay:
                # Making a replay is wasted on a step that takes turns with others.
                may_recur = last in previous or last in self._first_runs
                # A step that ran only as a retry is not the one to start the next run with.
                if last.call and len(self.trace) == 1 and may_recur and last in plan.steps[0]:
                    self._replay = self._replay_of_call(plan, last, inputs)
                if not (self._replay or self._first_runs or self.timeline is not None):
                    self._replay = self._replay_of_steps(plan)
            if self._first_runs:
                self._after_first_runs()
            return outputs

    def run_each(self, samples: Iterator[Sequence[Any]]) -> Iterator[list[Array]]:
        """Run each sample in turn. A GPU starts one before the results of the last are yielded.

        The caller must hold the session's lock whenever it advances the iterator.
        """
        unfinished: deque[Sequence[Any]] = deque()
        for sample in samples:
            if isinstance(self._replay, Replay) and self._replay.can_overlap:
                yield from self._replay.run_overlapped(chain([sample], samples), unfinished)
            else:
                unfinished.append(sample)
            while unfinished:
                yield self.run(unfinished.popleft())

    def queue(self, inputs: Sequence[Array]) -> Confirm:
        """Run for the effect on the state alone. A GPU may do that while the caller goes on.

        Until the run is confirmed, the state may be wrong, and so may the results of later runs.
        """
        with self._lock:
            if isinstance(self._replay, Replay) and (confirm := self._replay.queue(inputs)):
                return confirm
        self.run(inputs)
        return lambda: True

    def compile(self, wait: bool = True) -> None:
        """Build or load the forecast's programs now. A backend's failure is left to the run."""
        with self._lock, suppress(BackendError):
            self._budget.restart(())
            for steps in list(self.cache.plan(self.interface.subgraph).steps.values()):
                if steps and steps[0] in self.cache.forecast and not steps[0].has_run:
                    self._prepare(steps[0], wait)

    def switch_to(self, cache: PlanCache) -> None:
        """Run other plans for the same signature from now on."""
        self.cache, self.trace, self._replay = cache, dict.fromkeys(cache.forecast), None
        self._bound.clear()
        self._forget_replays()

    @property
    def placements(self) -> list[Placement]:
        """Return each operator of the last run, those of the signature's own subgraph first."""
        entry = self.interface.subgraph
        with self._lock:
            ran = [placement for step in self.trace for placement in step.placements]
            subgraphs = {entry, *(placement.subgraph for placement in ran)}
            folded = [placement for i in subgraphs for placement in self.cache.plan(i).folded]
        # An operator in a loop may have been placed in several ways: the worst is the one to know.
        ranked = sorted([*folded, *ran], key=lambda p: (bool(p.reason), bool(p.backend)))
        found = {(p.subgraph != entry, p.subgraph, p.index): p for p in ranked}
        return [found[key] for key in sorted(found)]

    def call(self, subgraph: int, inputs: Sequence[Value]) -> list[Array]:
        plan = self._plan_taking(subgraph, inputs)
        values, _ = self._evaluate(plan, inputs)
        return [on_host(values[tensor]) for tensor in plan.outputs]

    @single_run(False)  # its subgraphs run many times
    def loop(self, condition: int, body: int, inputs: Sequence[Value]) -> list[Array]:
        """Run a WHILE that no segment holds. Its values stay on their devices meanwhile."""
        from tflrun.ops.control_flow import truth
        from tflrun.runtime.loops import LoopHistory

        test, plan = self._plan_taking(condition, inputs), self._plan_taking(body, inputs)
        if plan.output_types != plan.input_types:
            raise ModelError("its body gives other types than it takes")
        # A value that only changes places would not outlast the next iteration on its device.
        moved = [i for i, t in enumerate(plan.outputs) if t in plan.inputs and t != plan.inputs[i]]
        count, spent, history = 0, self._budget.spent, None
        while True:
            values, _ = self._evaluate(test, inputs)
            if not truth(*[on_host(values[tensor]) for tensor in test.outputs]):
                return [on_host(value) for value in inputs]
            count += 1
            self._budget.iterate(1)
            if count % CYCLE_CHECK_INTERVAL == 0:
                graphs = self.session.module.graphs
                history = history or LoopHistory(graphs[condition], graphs[body])
                history.check(inputs)
            values, _ = self._evaluate(plan, inputs)
            inputs = [values[tensor] for tensor in plan.outputs]
            for position in moved:
                inputs[position] = on_host(inputs[position])
            spent = self._budget.discount_iteration(spent)

    def _replay_of_call(self, plan: Plan, step: Step, inputs: Sequence[Array]) -> Replay | None:
        """Reuse a replay if it has no state that could be out of date, since binding is slow."""
        if plan.state or step.program not in self._replays:
            self._replays[step.program] = Replay.of(plan, step, inputs, self._state, self._budget)
        return self._replays[step.program]

    def _replay_of_steps(self, plan: Plan) -> StepReplay | None:
        """Return a replay of the run that has just ended, if it was short and can have one."""
        steps, replays, bound = self.trace, self._step_replays, self._bound[plan.subgraph]
        is_short = self._budget.spent <= _MOST_REPLAYED_WORK * len(steps)
        if self.interface.carried or len(steps) > _MOST_REPLAYED_STEPS or not is_short:
            return None
        from tflrun.runtime.step_replay import StepReplay, can_replay

        if not can_replay(plan, steps, bound):
            return None
        key = tuple([step.outline for step in steps])
        if key not in replays and len(replays) < _MOST_STEP_REPLAYS:
            replays[key] = StepReplay(self, plan, bound, self._budget)
        return replays.get(key)

    def _forget_replays(self) -> None:
        self._replays.clear()
        self._step_replays.clear()

    def _in_order(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> list[Any] | None:
        """Return the arguments by position, if the names are exactly those of the last inputs."""
        names = self._names[len(ordered) :]
        try:
            return [*ordered, *map(named.__getitem__, names)] if len(names) == len(named) else None
        except KeyError:
            return None

    def _bind(
        self, ordered: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[list[Array], dict[Hashable, Value]]:
        """Return the inputs, and the values that are given for carried ones, by their slots."""
        interface = self.interface
        if not interface.carried:
            return bind(interface.inputs, ordered, named), {}
        keys = {carried.position: carried.key for carried in interface.carried}
        given = bind_some(interface.all_inputs, ordered, named, optional=keys)
        inputs = [array for position, array in given.items() if position not in keys]
        return inputs, {key: frozen(given[at]) for at, key in keys.items() if at in given}

    def _execute_from(self, carried: dict[Hashable, Value], inputs: Sequence[Array]) -> list[Array]:
        """Run with these carried values. If the run fails, those that it had before come back."""
        with self._lock:
            before = {key: on_host(self._state[key]) for key in carried if key in self._state}
            try:
                self._state.update(carried)
                return self.execute(inputs)
            except BaseException:
                for key in carried:
                    self._state.pop(key, None)
                self._state.update(before)
                raise

    def _require_carried_to_fit(self) -> None:
        """An output with a free axis may have grown beyond what its input takes."""
        for carried in self.interface.carried:
            value, port = self._state.get(carried.key), carried.port
            if value is not None and not port.fits(value.shape):
                problem = f"the value carried to it has shape {list(value.shape)}"
                raise InputError(f"input {port.name!r} must be {port}, but {problem}")

    def _evaluate(self, plan: Plan, inputs: Sequence[Value]) -> tuple[Values, Step | None]:
        """Run a subgraph, and return its values and its last step."""
        values: Values = dict(zip(plan.inputs, inputs))  # noqa: B905
        if plan.constants:
            values.update(plan.constants)
        for key, before, _, initial, passed_on in plan.state:
            value = self._state.get(key, initial)
            values[before] = on_host(value) if passed_on else value  # the run may overwrite it
        position, step = 0, None
        bindings = self._bound[plan.subgraph] if self.timeline is None else {}
        while position < plan.length:
            if (here := bindings.get(position)) and (bound := here.run(values)):
                step = bound.step
                self._budget.charge(bound.work)
            elif not (step := self._find_and_run(plan, position, values)):
                continue
            self.trace[step] = None
            for tensor in step.released:
                values.pop(tensor, None)
            position = step.end
        if plan.state:  # in one update, so that neither Ctrl-C nor a fork sees half of it
            self._state.update({slot.key: frozen(values[slot.after]) for slot in plan.state})
        return values, step

    def _find_and_run(self, plan: Plan, start: int, values: Values) -> Step | None:
        """Run the step that suits these values, and return it; or None if planning must repeat."""
        variants, budget = plan.steps.get(start), self._budget
        if variants and variants[0].guards.hold(values):
            step = variants[0]
        else:
            with budget:
                step = self.cache.step(plan, start, values, budget.inputs)
        try:
            if step.has_run:
                ran = self._run_step(step, values)
                if ran is step and self.may_replay and step.call:
                    bindings = self._bound[plan.subgraph]
                    if start not in bindings:
                        bindings[start] = BoundSteps(plan)
                    if bindings[start].add(step, values):
                        self._step_replays.clear()  # they would never try the new binding
                return ran
            self._bound[plan.subgraph].pop(start, None)
            self._forget_replays()
            return self._run_step(step, values) if self._prepare(step) else None
        except BackendError as error:
            if self.session.table.strict or step.call is None:
                raise
            self._abandon(step.call.backend, error)
            return None

    def _run_step(self, step: Step, values: Values) -> Step:
        """Add a step's results to `values`, and return it, or the step that ran in its place."""
        if (call := step.call) and (program := step.program):
            self._budget.charge(call.work)
            try:
                if self.timeline is None and call.has_open_loops:
                    with self._budget:
                        results = program.run(_operands(call, values))
                elif self.timeline is None:
                    results = program.run(_operands(call, values))
                else:
                    start = time.perf_counter()
                    with self._budget:
                        results, timings = program.profile(_operands(call, values))
                    self.timeline += [
                        TimedPhase(step, t._replace(start=start + t.start)) for t in timings
                    ]
            except Retry as retry:
                return self._retry(step, retry, values)
            if call.checks:
                call.raise_failed_checks(results, values[PARAMETERS] if step.guards.free else ())
            call.store(results, values)
        elif operator := step.operator:
            start = time.perf_counter()
            with self._budget:
                operator.run(values, self)
            if self.timeline is not None and not operator.calls_subgraphs:  # those time themselves
                timing = Timing("reference", start, time.perf_counter() - start)
                self.timeline.append(TimedPhase(step, timing))
        if step.constants:
            values.update(step.constants)
        return step

    def _retry(self, step: Step, retry: Retry, values: Values) -> Step:
        with self._budget:
            other = self.cache.for_retry(step, retry, values)
        return Executor._run_step(self, other, values)

    def _prepare(self, step: Step, wait: bool = True) -> bool:
        if step.call:  # work out of all proportion is refused before it is compiled
            self._budget.charge(step.call.work)
            self._budget.spent -= step.call.work
        if not wait and self.cache.start_compiling(step):
            return False
        step.has_run = self.cache.prepare(step)
        if step.has_run:
            self._first_runs.append(step)
        return step.has_run

    def _after_first_runs(self) -> None:
        """Report new fallbacks, and store what has been compiled."""
        by_cause: dict[tuple[str | None, str], list[str]] = {}
        for placement in (p for step in self._first_runs for p in step.placements):
            if placement.reason and placement not in self._noted:
                self._noted.add(placement)
                by_cause.setdefault((placement.backend, placement.reason), []).append(placement.op)
        self._first_runs.clear()
        for (backend, reason), ops in by_cause.items():
            kinds = sorted(set(ops))
            shown = ", ".join(kinds) if len(kinds) <= 4 else f"{len(ops)} operators"
            warn(f"{shown} fell back to {backend} ({reason})")
        if self.cache.unsaved:
            self.cache.save()

    def _plan_taking(self, subgraph: int, inputs: Sequence[Value]) -> Plan:
        """Kernels are compiled for the types that a subgraph declares, and must get no others."""
        plan = self.cache.plan(subgraph)
        if tuple([value.dtype for value in inputs]) != plan.input_types:
            raise ModelError(f"the values do not match the inputs of subgraph {subgraph}")
        return plan

    def _abandon(self, backend: str, error: BackendError) -> None:
        """Close a backend that has failed to build or run a step, so that planning avoids it."""
        self.session.table.close(backend, str(error).partition("\n")[0])
        self._state.update({key: on_host(value) for key, value in self._state.items()})
        self._first_runs = [step for step in self._first_runs if step in self.trace]
        self.cache.forget_steps()
        self._forget_replays()
        for bindings in self._bound.values():
            bindings.clear()


def _operands(call: Call, values: Mapping[int, Any]) -> list[Value]:
    return [values[t] if order is None else values[t].transpose(order) for t, order in call.inputs]


def _unshared(results: Sequence[Value], inputs: Sequence[Array]) -> list[Array]:
    """Copy only what the caller could otherwise see change, or could not change."""
    taken, owned = set(map(id, inputs)), []
    for array in map(on_host, results):
        flags = array.flags
        if id(array) in taken or not (flags.owndata and flags.writeable and flags.c_contiguous):
            array = array.copy()
        taken.add(id(array))
        owned.append(array)
    return owned
