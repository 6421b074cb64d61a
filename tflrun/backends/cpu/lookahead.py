"""Has a phase's products prefetch the input and the result of its next band of rows.

Windows, epilogues and Winograd's transforms do so little arithmetic that they would wait for a
tensor beyond the cache, while the products' hot loops leave the memory idle.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import STREAMS, Routine
from tflrun.backends.cpu.reach import Reach, reach
from tflrun.backends.cpu.schedule import Call, Phase, Stream
from tflrun.backends.cpu.target import Target
from tflrun.ir.buffer import Buffer


class _Far(NamedTuple):
    """A tensor that does not fit the cache, and the routine that goes through it."""

    buffer: Buffer
    routine: Routine
    reach: Reach


def with_lookahead(phase: Phase, target: Target) -> Phase:
    """Return the phase with streams for the calls that take them."""
    if not any(routine.streaming_tiles for routine in phase.routines):
        return phase
    far = sorted(_far_tensors(phase, target), key=lambda each: -each.buffer.nbytes)[:STREAMS]
    streaming: dict[int, Call] = {}
    for band, coming in pairwise(_bands(phase) if far else ()):
        if needs := [need for each in far if (need := _need(each, band, coming))]:
            streaming.update(_with_streams(band, needs))
    tasks = [[streaming.get(id(call), call) for call in task] for task in phase.tasks]
    return replace(phase, tasks=tasks)


def _far_tensors(phase: Phase, target: Target) -> Iterator[_Far]:
    for routine in phase.routines:
        kernel = routine.kernel
        near = {*phase.held, *(weights.buffer for weights in kernel.operands[1:])}
        for buffer in (*kernel.reads, *kernel.writes):
            if buffer.nbytes < target.cache_bytes // 2 or buffer in near:
                continue
            # A part of a concatenation would bring in the other parts too.
            stores = sum(store.buffer is buffer for store in kernel.stores)
            is_part = stores and 2 * stores * kernel.size <= buffer.size
            if not is_part and (rows := reach(routine, buffer)):
                yield _Far(buffer, routine, rows)


def _bands(phase: Phase) -> list[list[Call]]:
    """Group the calls. A cascade's band ends with those of its last routine."""
    bands: list[list[Call]] = []
    last, is_alone = phase.routines[-1], len(phase.routines) == 1
    for call in (call for task in phase.tasks for call in task if isinstance(call, Call)):
        if is_alone or not bands or (bands[-1][-1].routine is last and call.routine is not last):
            bands.append([])
        bands[-1].append(call)
    return bands


def _need(far: _Far, band: Sequence[Call], coming: Sequence[Call]) -> Stream | None:
    """Return what the coming band touches beyond this one's reach, as a single step."""
    buffer, routine, (firsts, ends) = far
    after = [call for call in coming if call.routine is routine]
    if not after or after[0].columns != (0, routine.columns):  # others may write the rest of a row
        return None
    first = firsts[after[0].rows[0]]
    for call in band:
        if call.routine is routine:
            first = max(first, ends[call.rows[1] - 1])
    count, size = ends[after[-1].rows[1] - 1] - first, buffer.dtype.itemsize
    return Stream(buffer, first * size, count * size) if count > 0 else None


def _with_streams(band: Sequence[Call], needs: Sequence[Stream]) -> Iterator[tuple[int, Call]]:
    """Share the needs out among a band's products, by their times. Yield old ids and new calls."""
    products = [call for call in band if call.routine.streaming_tiles]
    cycles = [c.routine.cycles * (c.rows[1] - c.rows[0]) / c.routine.rows for c in products]
    total, done = sum(cycles), 0.0
    for call, own in zip(products, cycles, strict=True):
        routine, rows, columns, origins, _ = call
        tiles = (rows[1] - rows[0]) * (columns[1] - columns[0]) * routine.streaming_tiles
        share = own / total
        streams = [Stream(b, at + int(n * done), ceil(n * share / tiles)) for b, at, n in needs]
        yield id(call), Call(routine, rows, columns, origins, streams)
        done += share
