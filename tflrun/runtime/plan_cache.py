"""Holds one signature's plans, and brings each step to the point where it can run.

A step comes from the plan store or from the planner. Its program is loaded from its executable if
it has one, and is compiled otherwise.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tflrun.backends.base import Backend, Retry
from tflrun.backends.binding import WorkMeter
from tflrun.backends.table import REFERENCE
from tflrun.backends.values import Values
from tflrun.cache import StaleExecutable
from tflrun.errors import BackendError
from tflrun.ir.types import Array
from tflrun.limits import PYTHON_STEP, spend
from tflrun.process_settings import compiling
from tflrun.runtime.free_guards import PARAMETERS, Parameters
from tflrun.runtime.plan import Plan, Step
from tflrun.runtime.plan_store import PlanStore
from tflrun.runtime.session import Session

if TYPE_CHECKING:
    from tflrun.ir.graph import Module
    from tflrun.runtime.planner import Planner

_HOT_WORK = 40_000_000_000  # about a second of one core, which is what compiling costs
_ALLOWANCE = _HOT_WORK // 32  # the work of bound runs between two that are counted
_MOST_COUNTED = 4096


class PlanCache:
    """`signature` None is the first subgraph.

    A tool may give its own version of the session's module to `plan_from`. Then nothing is read
    from or written to the store, and a step keeps its IR after it is compiled. `lowers_calls` is
    passed on to the `Planner`.
    """

    @compiling()
    def __init__(
        self,
        session: Session,
        signature: str | None,
        plan_from: Module | None = None,
        lowers_calls: bool = True,
    ) -> None:
        self.session, self.signature = session, signature
        self.plans: dict[int, Plan] = {}
        self.forecast: list[Step] = []  # the steps of a run with the declared shapes
        self.unsaved = False
        self._plan_from, self._lowers_calls = plan_from, lowers_calls
        self.frees_sizes = plan_from is None  # a tool that shows or times code wants it exact
        self._spent: dict[Hashable, int] = {}  # the work that free sizes have done, by parameters
        self._parameters: dict[Hashable, Parameters] = {}  # at each start, by the inputs' shapes
        self._data_dependent: set[tuple[int, int]] = set()  # subgraphs and starts
        self._planner: Planner | None = None
        self._store: PlanStore | None = None
        if plan_from is None and session.options.backend != REFERENCE:
            self._store = PlanStore(session.file, session.options, signature)

        stored = self._store.read() if self._store else None
        if not stored:
            session.warm_up(session.options.backend)
        self.interface = stored.interface if stored else session.describe(signature)
        self.restored = False
        if stored:
            session.open_table(self.interface)
        if stored and stored.suit(session.table):
            self.plans, self.forecast, self.restored = stored.plans, stored.forecast_steps(), True
        if self.interface.stored_bytes > len(session.file.content):
            self._store = None  # the key does not cover the files that hold its weights

    @compiling()
    def plan_declared_shapes(self) -> None:
        """Make the forecast, unless it is stored. It raises if the signature cannot run."""
        if not self.restored:
            from tflrun.compiler.graph.refusals import require_runnable

            require_runnable(self.session.module, self.interface.subgraph)
            self.session.open_table(self.interface)
            self._announce_compilation()
            self.forecast = self.planner.forecast(self.interface.subgraph, self.plans)
            self.unsaved = True

    def _announce_compilation(self) -> None:
        """Let a backend's compiler start while the model is lowered."""
        table = self.session.table
        self.session.warm_up(table.preferred)
        if self._store and table.preferred == "acl_cl":
            backend = table.open(table.preferred)
            if isinstance(backend, Backend):
                backend.prepare_to_compile(sum(len(g.nodes) for g in self.session.module.graphs))

    @property
    def planner(self) -> Planner:
        if self._planner is None:
            from tflrun.runtime.planner import Planner

            self._planner = Planner(
                self._plan_from or self.session.module, self.session.table, self._lowers_calls
            )
        return self._planner

    def plan(self, subgraph: int) -> Plan:
        if subgraph not in self.plans:
            with compiling():
                self.plans[subgraph] = self.planner.new_plan(subgraph)
        return self.plans[subgraph]

    def step(self, plan: Plan, start: int, values: Values, run_inputs: Sequence[Array]) -> Step:
        """Return a step whose guards hold, and make it the first to be tried next time."""
        variants = plan.steps.get(start, [])
        for age, step in enumerate(variants):
            if step.guards.hold(values):
                variants.insert(0, variants.pop(age))
                return step
        stop, input_shapes = None, tuple([x.shape for x in run_inputs])
        if self.frees_sizes:
            found = _free_step(variants, values)
            if not found:
                with compiling():
                    stop = self.planner.add_free_step(plan, start, values, self.prepare)
                found = _free_step(plan.steps.get(start, []), values)
            if found and not self._is_hot(*found, input_shapes):
                step, values[PARAMETERS], work = found  # type: ignore[assignment]
                spend(work)
                return step
        with compiling():
            return self.planner.add_step(plan, start, values, input_shapes, stop)

    def _is_hot(self, step: Step, parameters: Parameters, work: int, shapes: Hashable) -> bool:
        """Count a run with free sizes, and return whether exact code would now repay compiling.

        It never would if data decides the sizes, as the same input `shapes` then lead to many.
        """
        assert step.guards.free
        unseen = _renew(step.guards.free.meter, work)
        if len(self._spent) >= _MOST_COUNTED:
            self._spent.clear()
            self._parameters.clear()
        if self._parameters.setdefault((step, shapes), parameters) != parameters:
            self._data_dependent.add((step.subgraph, step.start))
        if (step.subgraph, step.start) in self._data_dependent:
            return False
        key = (step.subgraph, step.start, parameters)
        before = self._spent.pop(key, 0)
        # Free sizes run on the CPU, which must not get a large run that a GPU could have.
        if before + work * (self.session.table.preferred != "cpu") >= _HOT_WORK:
            return True
        self._spent[key] = before + work + unseen + 2 * PYTHON_STEP
        return False

    @compiling()
    def start_compiling(self, step: Step) -> bool:
        """Return whether a step's program is being built in the background, for `prepare`."""
        if step.call and step.partition and step.partition.segment and not step.compiling:
            from tflrun.compiler.pipeline import backend_passes

            backend = self.backend(step.call.backend)
            weights = self.session.weights(backend, self.interface)
            segment = step.partition.segment
            step.compiling = backend.start_compiling(segment, backend_passes(backend), weights)
        return step.compiling is not None

    @compiling()
    def prepare(self, step: Step, variant: str = "") -> bool:
        """Give a step its program or its operator.

        Returns False if a stored step has lost its code and must be planned again; it is dropped.
        """
        if step.in_numpy:
            from tflrun.runtime.host import HostOperator

            step.operator = HostOperator(
                self.session.module.graphs[step.subgraph].nodes[step.start]
            )
        elif step.call and step.program is None:
            backend = self.backend(step.call.backend)
            weights = self.session.weights(backend, self.interface)
            if step.partition and step.partition.segment:
                from tflrun.compiler.pipeline import backend_passes

                segment, passes = step.partition.segment, backend_passes(backend)
                finish, step.compiling = step.compiling, None
                step.program = (
                    finish() if finish else backend.compile(segment, passes, weights, variant)
                )
                if not variant:  # whatever made a run retry may be absent from the next process
                    step.executable, self.unsaved = step.program.executable, True
                step.partition = step.partition if self._plan_from else None
            elif step.executable is not None:
                with suppress(StaleExecutable):
                    step.program = backend.load(step.executable, weights)
            if step.program is None:
                self.plans[step.subgraph].steps[step.start].remove(step)
                return False
        return True

    @compiling()
    def for_retry(self, step: Step, retry: Retry, values: Values) -> Step:
        """Return the step that repeats this one's work with the variant that it asked for."""
        known = step.retries.get(retry.variant)
        # A step with free sizes is repeated by an exact one, which serves only one shape.
        if known is None or (step.guards.free and not known.guards.hold(values)):
            if step.guards.free:
                other = self.planner.new_step(step.subgraph, step.start, values, stop=step.end)
            elif step.partition:
                other = replace(step, executable=None)
                other.partition = step.partition
            else:
                other = self.planner.new_step(step.subgraph, step.start, values)
            self.prepare(other, retry.variant)
            if retry.lasting and (other.end, other.call) == (step.end, step.call):
                step.program = other.program
                return step
            step.retries[retry.variant] = other
        return step.retries[retry.variant]

    def backend(self, name: str) -> Backend:
        if isinstance(opened := self.session.table.open(name), str):
            raise BackendError(opened)  # another signature has seen it fail
        return opened

    def forget_steps(self) -> None:
        for plan in self.plans.values():
            plan.steps.clear()

    def save(self) -> None:
        self.unsaved = False
        # The next process may well meet only one of the shapes that this one gave up on.
        if self._store and not self.planner.has_given_up:
            with compiling():
                self._store.write(self.interface, self.session.table, self.plans, self.forecast)


def _renew(meter: WorkMeter, work: int) -> int:
    """Renew an allowance that does not cover `work`, and return what bound runs did with it.

    Bound runs are not counted one by one. The run that ends the allowance stands for them all.
    """
    if meter.allowance >= work:
        return 0
    unseen = _ALLOWANCE - meter.allowance if meter.last else 0
    meter.last, meter.allowance = 0, _ALLOWANCE
    return unseen


def _free_step(variants: Sequence[Step], values: Values) -> tuple[Step, Parameters, int] | None:
    """Return a step with free sizes whose guards hold, its parameters, and the work of this run."""
    for step in variants:
        guards = step.guards
        if guards.free and guards.fixed_hold(values) and (match := guards.free.match(values)):
            return step, *match
    return None
