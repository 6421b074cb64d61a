"""Runs a model over a stream of samples, singly or in batches, and hands the results on."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tflrun.compiler.graph.calls import callees
from tflrun.errors import Error, InputError, ModelError
from tflrun.io.fit.source import Origin
from tflrun.io.samples import Block
from tflrun.ir.types import Array
from tflrun.log import warn
from tflrun.model import Model
from tflrun.ops import operation_of

# Finished results wait for others, since each delivery wakes a thread.
_LONGEST_HOLD = 0.2  # seconds
_MOST_HELD_BYTES = 2 << 20
_ARRAY_BYTES = 200  # beside its elements
_BATCH_TOLERANCE = 1e-3  # of an output's largest value: a batch may sum in another order


class Finished(NamedTuple):
    """The results from sample `start` on: `outputs[sample][output]`."""

    start: int
    outputs: Sequence[Sequence[Array]]
    origins: Sequence[Origin]


Deliver = Callable[[Finished], None]
_Columns = Sequence[Array | Sequence[Array]]  # some samples, as a block holds them


def keeps_state(model: Model) -> bool:
    """Whether a run may depend on those before it. Calling a subgraph is no state in itself."""
    graphs = model._executor.module.graphs
    acting = (node for graph in graphs for node in graph.nodes if operation_of(node).effects)
    return any(graph.state for graph in graphs) or not all(map(callees, acting))


def allowed_batch(model: Model, batch: int) -> int:
    """`batch`, or 1 if the model's file already rules it out."""
    if batch == 1:
        return 1
    fixed = [port for port in model.inputs if port.shape_signature[:1] not in [(-1,), (batch,)]]
    if fixed or keeps_state(model):
        why = f"input {fixed[0].name!r} is fixed at {fixed[0]}" if fixed else "it may keep state"
        warn(f"running one sample at a time, since {why}")
        return 1
    return batch


class Runner:
    """Runs blocks, and gives each sample the outputs that it would have had alone."""

    def __init__(self, model: Model, batch: int = 1, reset_each: bool = False) -> None:
        self._model, self._batch, self._reset_each = model, batch, reset_each
        self._fixed = batch > 1 and any(port.shape_signature[0] > 0 for port in model.inputs)
        self._trusted = self._fixed  # such a model cannot run on one sample, to compare with

    def run(self, blocks: Iterable[Block], deliver: Deliver) -> None:
        """Whatever stops it, what has finished is delivered.

        A block may be taken before the last has finished, so none of them should keep it waiting.
        """
        # Of the samples that are taken and not yet delivered:
        start, origins, done = 0, list[Origin](), list[Sequence[Array]]()

        def taken() -> Iterator[_Columns]:
            nonlocal start
            for number, block in enumerate(blocks):
                start = start if number else block.start
                origins.extend(block.origins)
                yield block.columns

        def results() -> Iterator[Sequence[Array]]:
            try:
                yield from (self._in_batches if self._batch > 1 else self._singly)(taken())
            except Error as error:
                origin = origins[len(done)] if origins else Origin()
                where = origin if origin.file else f"sample {start + len(done)}"
                raise type(error)(f"{where}: {error}") from error

        def hand_over() -> None:
            nonlocal start, origins, done
            if count := len(done):
                deliver(Finished(start, done, origins[:count]))
                start, origins, done = start + count, origins[count:], []

        room, due = 0, time.monotonic() + _LONGEST_HOLD
        try:
            for outputs in results():
                if not done:
                    room = _MOST_HELD_BYTES // sum((a.nbytes + _ARRAY_BYTES for a in outputs), 1)
                done.append(outputs)
                if len(done) > room or time.monotonic() > due:
                    hand_over()
                    due = time.monotonic() + _LONGEST_HOLD
        finally:
            hand_over()

    def _singly(self, parts: Iterable[_Columns]) -> Iterator[Sequence[Array]]:
        samples = chain.from_iterable(zip(*columns, strict=False) for columns in parts)
        return map(self._afresh, samples) if self._reset_each else self._model._run_each(samples)

    def _afresh(self, sample: Sequence[Array]) -> Sequence[Array]:
        self._model.reset()
        return self._model.run(*sample)

    def _in_batches(self, parts: Iterable[_Columns]) -> Iterator[Sequence[Array]]:
        batch = self._batch
        groups = (
            [column[at : at + batch] for column in part]
            for part in parts
            for at in range(0, len(part[0]), batch)
        )
        started: deque[_Columns] = deque()

        def batches() -> Iterator[Sequence[Array]]:
            for group in groups:
                started.append(group)
                if not all(map(_is_uniform, group)):
                    return
                yield [_joined(column, batch) for column in group]

        while self._batch > 1:
            try:
                for outputs in self._model._run_each(batches()):
                    yield from self._divided(outputs, started[0])
                    started.popleft()
            except (InputError, ModelError) as error:
                if self._fixed:
                    raise
                if not self._trusted:
                    warn(f"running one sample at a time, since {error}")
                    self._batch = 1
            if not started:
                return
            yield from self._singly(started)  # which also finds the sample at fault
            started.clear()
        yield from self._singly(groups)

    def _divided(self, outputs: Sequence[Array], group: _Columns) -> list[Sequence[Array]]:
        """A batch's outputs, for each sample of its group."""
        batch = self._batch
        if any(not output.ndim or len(output) % batch for output in outputs):
            raise InputError("the first axis of the model's outputs is not the batch")
        stacks = [out.reshape(batch, len(out) // batch, *out.shape[1:]) for out in outputs]
        results: list[Sequence[Array]] = [[s[i] for s in stacks] for i in range(len(group[0]))]
        if not self._trusted:
            self._compare(results[-1], self._model.run(*(column[-1] for column in group)))
            self._trusted = True
        return results

    @staticmethod
    def _compare(together: Sequence[Array], alone: Sequence[Array]) -> None:
        """A free first axis may be time, or something else that the model mixes along."""
        for a, b in zip(together, alone, strict=True):
            if a.shape == b.shape and b.dtype.kind in "fc":
                slack = _BATCH_TOLERANCE * np.abs(b[np.isfinite(b)]).max(initial=0)
                same = np.allclose(a, b, 0, slack, equal_nan=True)
            else:
                same = np.array_equal(a, b)
            if not same:
                raise InputError("the model gives a sample other results in a batch than alone")


def _is_uniform(column: Array | Sequence[Array]) -> bool:
    return isinstance(column, np.ndarray) or len({sample.shape for sample in column}) == 1


def _joined(column: Array | Sequence[Array], batch: int) -> Array:
    """A short batch is filled with its last sample, so that no new shape has to be built."""
    if isinstance(column, np.ndarray) and len(column) == batch:
        return column.reshape(batch * column.shape[1], *column.shape[2:])
    return np.concatenate([*column, *[column[-1]] * (batch - len(column))])
