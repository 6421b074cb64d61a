"""Has a cascade's products prefetch the input and the result of its next band.

Those two tensors are too large for the cache. Windows, maps and Winograd's transforms do so little
arithmetic that they would wait for them, while products leave the memory idle.
"""

from collections.abc import Collection, Iterator, Sequence
from math import ceil
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import STREAMS, Routine
from tflrun.backends.cpu.reach import Reach, reach
from tflrun.backends.cpu.schedule import Call, Span, Stream
from tflrun.backends.cpu.target import Target
from tflrun.ir.buffer import Buffer

_Work = Sequence[tuple[Routine, Span]]


class _Far(NamedTuple):
    """A tensor that does not fit the cache, and the routine that goes through it."""

    buffer: Buffer
    routine: Routine
    reach: Reach


class Lookahead:
    """Gives streams to the calls of one cascade."""

    def __init__(
        self, routines: Sequence[Routine], rolling: Collection[Buffer], target: Target
    ) -> None:
        self._far: list[_Far] = []
        if any(routine.streaming_tiles for routine in routines):
            far = (each for r in routines for each in _far_tensors(r, rolling, target))
            self._far = sorted(far, key=lambda each: -each.buffer.nbytes)[:STREAMS]

    def added_to(self, band: list[Call], coming: _Work) -> list[Call]:
        """Share out what the coming band needs among this band's products, by their times."""
        if not (needs := list(self._needs(band, coming))):
            return band
        cycles = list(map(_streaming_cycles, band))
        total, done, calls = sum(cycles), 0.0, []
        for call, own in zip(band, cycles, strict=True):
            if own:
                routine, (first, end) = call.routine, call.rows
                share = own / total / ((end - first) * routine.columns * routine.streaming_tiles)
                streams = [
                    Stream(buffer, start + int(size * done), ceil(size * share))
                    for buffer, start, size in needs
                ]
                call, done = call._replace(streams=streams), done + own / total
            calls.append(call)
        return calls

    def _needs(self, band: list[Call], coming: _Work) -> Iterator[tuple[Buffer, int, int]]:
        """Yield the start and the size, in bytes, of what only the coming band touches."""
        for buffer, routine, (firsts, ends) in self._far:
            if rows := dict(coming).get(routine):
                touched = (ends[call.rows[1] - 1] for call in band if call.routine is routine)
                first, size = max([firsts[rows[0]], *touched]), buffer.dtype.itemsize
                yield buffer, first * size, max(ends[rows[1] - 1] - first, 0) * size


def _far_tensors(routine: Routine, rolling: Collection[Buffer], target: Target) -> Iterator[_Far]:
    kernel = routine.kernel
    weights = [view.buffer for view in kernel.operands[1:]]
    for buffer in (*kernel.reads, *kernel.writes):
        if buffer.nbytes < target.cache_bytes // 2 or buffer in rolling or buffer in weights:
            continue
        # A part of a concatenation would bring in the other parts too.
        stores = sum(store.buffer is buffer for store in kernel.stores)
        is_part = stores and 2 * stores * kernel.size <= buffer.size
        if not is_part and (rows := reach(routine, buffer)):
            yield _Far(buffer, routine, rows)


def _streaming_cycles(call: Call) -> float:
    routine, (first, end) = call.routine, call.rows
    return routine.cycles * (end - first) / routine.rows if routine.streaming_tiles else 0
