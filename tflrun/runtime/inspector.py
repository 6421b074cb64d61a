"""What tools may see of a loaded model. `tflrun.model.introspect` returns one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.backends.base import Backend, Settings
from tflrun.backends.binding import Confirm
from tflrun.backends.placement import Placement
from tflrun.backends.table import BackendTable
from tflrun.backends.values import Value
from tflrun.backends.weights import WeightCache
from tflrun.ir.types import Array
from tflrun.runtime.executor import Executor, TimedPhase
from tflrun.runtime.plan import Step
from tflrun.runtime.plan_cache import PlanCache

if TYPE_CHECKING:
    from tflrun.ir.graph import Graph, Module, Tensor
    from tflrun.ir.kernel import Segment
    from tflrun.runtime.tracing import Observer


class Inspector:
    """`module`, `graph` and whatever plans anew parse the model. The rest is known without that."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._session = executor, executor.session
        self.interface, self.subgraph = executor.interface, executor.interface.subgraph
        self.output_producers = executor.interface.output_producers
        self.file, self.content = self._session.file, self._session.file.content
        self.options = self._session.options

    @property
    def metadata(self) -> Mapping[str, memoryview]:
        places = self._executor.interface.metadata
        return {name: self.content[at : at + size] for name, (at, size) in places.items()}

    @property
    def module(self) -> Module:
        return self._session.module

    @property
    def graph(self) -> Graph:
        return self.module.graphs[self.subgraph]

    @property
    def settings(self) -> Settings:
        return self._session.table.settings

    @property
    def preferred_backend(self) -> str:
        return self._session.table.preferred

    @property
    def state(self) -> dict[Hashable, Value]:
        """The variables that have left their initial values, by the `stored_key` of their slots."""
        return self._session.state

    @property
    def steps(self) -> list[Step]:
        """Those of the last run; before any, those of a run with the declared shapes."""
        return list(self._executor.trace)

    @property
    def placements(self) -> list[Placement]:
        return self._executor.placements

    def give_carried(self, position: int, value: Array) -> None:
        """Set a carried input for the next run. `position` is among all the subgraph's inputs."""
        (carried,) = (each for each in self.interface.carried if each.position == position)
        self.state[carried.key] = np.array(carried.port.accept(value), order="C")

    def backend(self, name: str) -> Backend:
        return self._executor.cache.backend(name)

    def weights(self, backend: Backend) -> WeightCache:
        return self._session.weights(backend, self._executor.interface)

    @property
    def is_restored(self) -> bool:
        """Whether its plans came from the cache."""
        return self._executor.cache.restored

    def compile(self, wait: bool = True) -> None:
        """Do the building that the first run would. Unless `wait`, a GPU's is only started."""
        self._executor.compile(wait)

    def store_plans(self) -> None:
        """Store the plans of a model that will not run, so that its next load is quick too."""
        if self._executor.cache.unsaved:
            self._executor.cache.save()

    def execute(self, inputs: Sequence[Array]) -> list[Array]:
        """Run on arrays of the right types, even in shapes that the model does not declare free."""
        return self._executor.execute(inputs)

    def queue(self, inputs: Sequence[Array]) -> Confirm:
        """Run for the effect on the state, which holds once the returned function gives True."""
        return self._executor.queue(inputs)

    def run_each(self, samples: Iterator[Sequence[Any]]) -> Iterator[list[Array]]:
        """Run each sample in turn, reading ahead. No other thread may use the model meanwhile."""
        return self._executor.run_each(samples)

    def profile(self, inputs: Sequence[Array]) -> list[TimedPhase]:
        with self._session.lock:
            timeline = self._executor.timeline = []
            try:
                self._executor.execute(inputs)
            finally:
                self._executor.timeline = None
        return timeline

    def signature(self, name: str | None, must_run: bool = True) -> Inspector:
        """Open another signature on the same state. None is the first subgraph."""
        cache = PlanCache(self._session, name)
        if must_run:
            cache.plan_declared_shapes()
        return Inspector(Executor(cache))

    def replan(self, also_returning: Sequence[Tensor] = (), exact: bool = True) -> None:
        """Plan again from `module`, which a tool may have changed, and keep the IR of each step.

        From now on, `execute` gives the tensors `also_returning` after the outputs. If
        `exact`, no size is ever free.
        """
        graphs = list(self.module.graphs)
        graphs[self.subgraph] = replace(self.graph, outputs=(*self.graph.outputs, *also_returning))
        module = replace(self.module, graphs=graphs)
        cache = PlanCache(self._session, self._executor.cache.signature, module)
        cache.frees_sizes = not exact
        cache.plan_declared_shapes()
        self._executor.switch_to(cache)

    def keep_shapes_exact(self) -> None:
        """Compile for each shape from now on, even if a stored plan has free sizes for it."""
        self._executor.cache.frees_sizes = False

    def segments(self) -> list[tuple[Backend, Segment]]:
        """Return the fused IR of `steps`. It is kept only from a `replan` on."""
        parts = [step.partition for step in self.steps if step.partition]
        return [(part.backend, part.segment) for part in parts if part.backend and part.segment]

    def traced(self, observer: Observer, backend: str | None = None) -> Inspector:
        """Return a copy with state of its own, which calls `observer` after each step.

        It has the same `module`. With `backend`, it puts every operator there.
        """
        from tflrun.runtime.tracing import TracingExecutor

        session = self._session.with_own_state()
        table = self._session.table
        session.table = BackendTable(
            backend or table.preferred,
            {} if backend else table.overrides,
            table.settings,
            table.strict and not backend,
            table.indexed,
            table.automatic and not backend,
        )
        if not backend:
            session.table.opened = {n: b for n, b in table.opened.items() if isinstance(b, str)}
        # The observer is to see each iteration of a loop, so the executor must run it.
        cache = PlanCache(session, self._executor.cache.signature, self.module, lowers_calls=False)
        return Inspector(TracingExecutor(cache, observer))
