"""Runs a model over a stream of samples, singly or in batches, and delivers the results."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.io.blocks import Block
from tflrun.io.fit.source import Chunk, Origin
from tflrun.ir.types import Array
from tflrun.log import warn
from tflrun.model import Model, introspect

# Results are delivered in groups, since each delivery wakes the writing thread. Up to three groups
# are in memory at once, depending on which thread is ahead.
_LONGEST_HOLD = 0.2  # seconds
_MOST_HELD_BYTES = 1 << 19
_ARRAY_BYTES = 200  # an array's overhead
_BATCH_TOLERANCE = 1e-3  # of an output's largest value: a batch may sum in another order


class Finished(NamedTuple):
    """Consecutive results from sample `start` on, as `outputs[sample][output]`."""

    start: int
    outputs: Sequence[Sequence[Array]]
    origins: Sequence[Origin]


Deliver = Callable[[Finished], None]
_Columns = Sequence[Chunk]  # a chunk of samples for each input


def allowed_batch(model: Model, batch: int) -> int:
    """Return `batch`, or 1 with a warning if the model's shapes or state rule batching out."""
    if batch == 1:
        return 1
    fixed = [port for port in model.inputs if port.shape_signature[:1] not in [(-1,), (batch,)]]
    if fixed or introspect(model).interface.keeps_state:
        why = f"input {fixed[0].name!r} is fixed at {fixed[0]}" if fixed else "it may keep state"
        warn(f"running one sample at a time, since {why}")
        return 1
    return batch


class Runner:
    """Runs blocks, and gives each sample the outputs that it would have had alone."""

    def __init__(self, model: Model, batch: int = 1, reset_each: bool = False) -> None:
        self._model, self._batch, self._reset_each = model, batch, reset_each
        self._fixed = batch > 1 and any(port.shape_signature[0] > 0 for port in model.inputs)
        # The first batch is checked against a single run, unless the batch size is fixed.
        self._verified = self._fixed

    def run(self, blocks: Iterable[Block], deliver: Deliver) -> None:
        """Run the blocks and deliver the results. Finished ones are delivered even after an error.

        The next block may be taken before the current one finishes, so `blocks` should not wait.
        """
        # These cover the samples that have been taken but not yet delivered.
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

        def flush() -> None:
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
                    flush()
                    due = time.monotonic() + _LONGEST_HOLD
        finally:
            flush()

    def _singly(self, parts: Iterable[_Columns]) -> Iterator[Sequence[Array]]:
        samples = chain.from_iterable(zip(*columns, strict=False) for columns in parts)
        return (
            map(self._reset_and_run, samples)
            if self._reset_each
            else introspect(self._model).run_each(samples)
        )

    def _reset_and_run(self, sample: Sequence[Array]) -> Sequence[Array]:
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
                for outputs in introspect(self._model).run_each(batches()):
                    yield from self._split(outputs, started[0])
                    started.popleft()
            except (InputError, ModelError) as error:
                if self._fixed:
                    raise
                if not self._verified:
                    warn(f"running one sample at a time, since {error}")
                    self._batch = 1
            if not started:
                return
            yield from self._singly(started)  # which also finds the sample at fault
            started.clear()
        yield from self._singly(groups)

    def _split(self, outputs: Sequence[Array], group: _Columns) -> list[Sequence[Array]]:
        """Split a batch's outputs into those of each sample."""
        batch = self._batch
        if any(not output.ndim or len(output) % batch for output in outputs):
            raise InputError("the first axis of the model's outputs is not the batch")
        stacks = [out.reshape(batch, len(out) // batch, *out.shape[1:]) for out in outputs]
        results: list[Sequence[Array]] = [[s[i] for s in stacks] for i in range(len(group[0]))]
        if not self._verified:
            self._compare(results[-1], self._model.run(*(column[-1] for column in group)))
            self._verified = True
        return results

    @staticmethod
    def _compare(together: Sequence[Array], alone: Sequence[Array]) -> None:
        """Raise if batching changed a result: a free first axis may be time, not a batch."""
        for a, b in zip(together, alone, strict=True):
            if a.shape == b.shape and b.dtype.kind in "fc":
                slack = _BATCH_TOLERANCE * np.abs(b[np.isfinite(b)]).max(initial=0)
                same = np.allclose(a, b, 0, slack, equal_nan=True)
            else:
                same = np.array_equal(a, b)
            if not same:
                raise InputError("a sample's results in a batch differ from its results alone")


def _is_uniform(column: Chunk) -> bool:
    return isinstance(column, np.ndarray) or len({sample.shape for sample in column}) == 1


def _joined(column: Chunk, batch: int) -> Array:
    """Join samples into a batch. A short one repeats its last, to avoid compiling a new shape."""
    if isinstance(column, np.ndarray) and len(column) == batch:
        return column.reshape(batch * column.shape[1], *column.shape[2:])
    return np.concatenate([*column, *[column[-1]] * (batch - len(column))])
