"""Repeats a run that was one program, at as little cost as Python allows.

Most models are one program, and a small one computes in less time than a plan takes to walk.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from numpy import ndarray

from tflrun.backends.base import Value
from tflrun.errors import BackendError
from tflrun.ir.graph import Graph
from tflrun.ir.types import Array
from tflrun.runtime.stages import SegmentStage, Stage


class Shortcut:
    def __init__(
        self,
        graph: Graph,
        stage: SegmentStage,
        inputs: Sequence[Array],
        state: dict[Hashable, Value],
    ) -> None:
        self._stage, self._state = stage, state
        self._expected = [(position, x.dtype, x.shape) for position, x in enumerate(inputs)]
        read = [slot for slot in graph.state if slot.before in stage.shapes]
        self._read = [(slot.key, slot.initial, stage.shapes[slot.before]) for slot in read]
        given = {t: i for i, t in enumerate([*graph.inputs, *(slot.before for slot in read)])}
        made = {tensor: position for position, tensor in enumerate(stage.results)}
        self._feeds = _unless_all(
            [given[feed.tensor] for feed in stage.feeds], len(inputs) + len(read)
        )
        self._outputs = _unless_all([made[t] for t in graph.outputs], len(stage.segment.outputs))
        self._written = [(s.key, made[s.after]) for s in graph.state if s.after is not s.before]

    @staticmethod
    def of(
        graph: Graph, stage: Stage, inputs: Sequence[Array], state: dict[Hashable, Value]
    ) -> Shortcut | None:
        """For a run on `inputs` that was only this stage, if that made each result separately."""
        if not isinstance(stage, SegmentStage) or stage.pinned or any(stage.orders.values()):
            return None
        kept = [slot.after for slot in graph.state if slot.after is not slot.before]
        wanted = {*graph.outputs, *kept}
        views = dict(zip(stage.results, stage.segment.outputs, strict=False))
        if len(wanted) < len(graph.outputs) + len(kept) or not wanted <= views.keys():
            return None
        if any(views[tensor].buffer in stage.segment.resident for tensor in graph.outputs):
            return None
        return Shortcut(graph, stage, inputs, state)

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs; or None, with nothing changed, where the run must go the long way."""
        if (fed := self._fed(inputs)) is None:
            return None
        try:
            results = self._stage.program.run(fed)
        except (BackendError, MemoryError):
            return None
        return self._kept(results)

    def run_each(
        self, samples: Iterable[Sequence[Any]], unfinished: deque[Sequence[Any]]
    ) -> Iterator[list[Any]]:
        """It ends early where `run` gives None. What it took and did not run is in `unfinished`."""

        def feed() -> Iterator[Sequence[Value]]:
            for inputs in samples:
                unfinished.append(inputs)
                if (fed := self._fed(inputs)) is None:
                    return
                yield fed

        program, segment = self._stage.program, self._stage.segment
        # A run that was started early could not be taken back, if the one before it failed.
        independent = not (self._read or self._written or segment.resident)
        with suppress(BackendError, MemoryError):
            for results in program.run_each(feed()) if independent else map(program.run, feed()):
                outputs = self._kept(results)
                unfinished.popleft()
                yield outputs

    def _fed(self, inputs: Sequence[Any]) -> Sequence[Value] | None:
        """The program's inputs, if these arrays and the state are like those of the first run."""
        if len(inputs) != len(self._expected):
            return None
        for position, dtype, shape in self._expected:
            x = inputs[position]
            if type(x) is not ndarray or x.shape != shape or x.dtype != dtype:
                return None
            if not x.flags.c_contiguous:
                return None
        if self._read:
            inputs = list(inputs)
            for key, initial, shape in self._read:
                inputs.append(value := self._state.get(key, initial))
                if value.shape != shape:
                    return None
        return inputs if self._feeds is None else [inputs[position] for position in self._feeds]

    def _kept(self, results: list[Value]) -> list[Any]:
        """Stores the state among the program's results, and returns the outputs."""
        if self._stage.checks:
            self._stage.verify(results)
        for key, position in self._written:
            self._state[key] = value = results[position]
            if type(value) is ndarray:
                value.setflags(write=False)
        return results if self._outputs is None else [results[at] for at in self._outputs]


def _unless_all(positions: list[int], count: int) -> list[int] | None:
    return None if positions == list(range(count)) else positions
