"""Splits a routine into tasks for the threads, and each task into calls that fit the cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from itertools import chain, pairwise, product
from typing import NamedTuple, TypeVar

from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.target import Target
from tflrun.classes import dataclass
from tflrun.ir.buffer import Buffer
from tflrun.ir.sizes import hint
from tflrun.ir.types import ceil_div, round_up

Span = tuple[int, int]  # a half-open range
_Block = tuple[Span, Span]  # of rows and columns
_Part = TypeVar("_Part", Span, _Block)

_LEAST_TASK_CYCLES = 5000  # handing a task over and waiting for it takes about a fifth of this
_HALVINGS = 4  # of each thread's last task
MEMORY_BYTES_PER_CYCLE = 6
FAR_BYTES_PER_CYCLE = 8  # to and from the caches that cores share
_SHARED_CACHE_BYTES, _FARTHEST_BYTES_PER_CYCLE = 8 << 20, 3  # and past those, to and from memory


class Stream(NamedTuple):
    """Bytes of a buffer that a call prefetches: from `start` on, `step` more with each tile."""

    buffer: Buffer
    start: int
    step: int


class Call(NamedTuple):
    """One call of a routine, for a block of its rows and columns."""

    routine: Routine
    rows: Span
    columns: Span
    origins: Mapping[Buffer, int]  # the element at which each rolling buffer starts
    streams: Sequence[Stream] = ()


class Slide(NamedTuple):
    """Moves the elements of a rolling buffer that are still needed to its start."""

    buffer: Buffer
    source: int
    length: int


Task = list[Call | Slide]


@dataclass
class Phase:
    """Tasks that may run in parallel, between two barriers.

    `held` gives the size, in elements, of each rolling buffer. A cascade has `preludes`, one for
    each task, which a thread skips if it has just run the task before.
    """

    routines: Sequence[Routine]
    tasks: list[Task]
    held: Mapping[Buffer, int] = field(default_factory=dict)
    preludes: Sequence[Task] = ()

    @property
    def private(self) -> Mapping[Buffer, int]:
        """The size of each buffer that every thread has its own copy of."""
        parts = (self.held, *(routine.scratch for routine in self.routines))
        return {buffer: size for part in parts for buffer, size in part.items()}


def split(span: Span, parts: int) -> list[Span]:
    """Split a span into at most `parts` nearly equal ones."""
    first, count = span[0], span[1] - span[0]
    parts = min(parts, count)
    return list(pairwise(first + count * part // parts for part in range(parts + 1)))


def overlapped(computing: float, fetching: float) -> float:
    """Estimate the cycles to compute and fetch at once: prefetching hides most of the shorter."""
    return max(computing, fetching) + 0.3 * min(computing, fetching)


def miss_rate(size: float, target: Target) -> float:
    """Estimate the part of a result of `size` bytes that leaves the cache before it is read."""
    return min(max(2 * size / target.cache_bytes - 0.4, 0), 1)


def spill_cycles(size: float, target: Target) -> float:
    """Estimate the cycles lost to cache misses in writing `size` bytes and reading them again."""
    rate = FAR_BYTES_PER_CYCLE if size < _SHARED_CACHE_BYTES else _FARTHEST_BYTES_PER_CYCLE
    return 2 * size * miss_rate(size, target) / rate


def task_count(cycles: float, threads: int, each: int) -> int:
    """Return a multiple of `threads`, up to `each` times it, unless there is too little work."""
    worthwhile = min(int(cycles // _LEAST_TASK_CYCLES), threads * each)
    return 1 if threads == 1 else worthwhile // threads * threads or max(worthwhile, 1)


def divides_weights(routine: Routine) -> bool:
    """Whether its weights outweigh the rest, so that threads take columns rather than rows."""
    return 2 * routine.weight_bytes > hint(routine.kernel.traffic)


def alone(routine: Routine, threads: int, width: int | None = None) -> Phase:
    """Schedule one routine as a phase of its own, for `width` threads or as many as it is worth.

    Each thread gets neighbouring tasks, so they are ordered to share the larger of the operands.
    """
    cycles = routine.cycles + routine.weight_bytes / MEMORY_BYTES_PER_CYCLE
    tasks = task_count(cycles, threads, each=2)
    # Spare tasks would go to the rest of the pool, and each repeats a whole tensor's reductions.
    has_spares = width in (None, threads) and not routine.kernel.is_one_row
    if width:
        tasks, threads = max(tasks, width) if has_spares else width, width
    columns = (0, routine.columns)
    if divides_weights(routine):
        across = split(columns, tasks)
        down = _split_rows(routine, _more_parts(len(across), tasks, threads), threads)
        blocks = [(row, column) for column in across for row in down]
    else:
        # Every range of rows reads all the weights, so prefer to split the columns.
        few = round_up(ceil_div(routine.rows, routine.band), threads)
        by_columns = routine.weight_bytes and routine.columns > 1
        down = _split_rows(routine, min(tasks, few) if by_columns else tasks, threads)
        more = ceil_div(tasks, len(down)) if by_columns else _more_parts(len(down), tasks, threads)
        blocks = list(product(down, split(columns, more)))
    if has_spares and 1 < threads <= len(blocks):
        least = _LEAST_TASK_CYCLES * routine.rows * routine.columns / max(cycles, 1)
        cuts = [ceil_div(len(blocks) * thread, threads) for thread in range(threads + 1)]
        shares = [blocks[first:end] for first, end in pairwise(cuts)]
        blocks = tapered(shares, lambda block: _halves(block, routine, least))
    return Phase([routine], [calls(routine, *block, {}) for block in blocks])


def calls(routine: Routine, rows: Span, columns: Span, origins: Mapping[Buffer, int]) -> Task:
    """Split a block into calls of at most `routine.band` rows."""
    if rows[1] - rows[0] <= routine.band:
        return [Call(routine, rows, columns, origins)]
    bands = split(rows, ceil_div(rows[1] - rows[0], routine.band))
    return [Call(routine, band, columns, origins) for band in bands]


def tapered(shares: Sequence[list[_Part]], halves: Callable[[_Part], list[_Part]]) -> list[_Part]:
    """Halve each thread's last task a few times, since those are the ones that others steal.

    Threads then finish together, even if some are slower. The pool gives each as many tasks.
    """
    parts, most = list(chain(*shares)), len(shares[0])
    for count in range(most, most + _HALVINGS + 1):
        for share in shares:
            if len(share) < count:
                share[-1:] = halves(share[-1])
        if min(map(len, shares)) < count:
            break
        parts = list(chain(*shares))
    return parts


def _halves(block: _Block, routine: Routine, least: float) -> list[_Block]:
    """Split a block in two, unless it has fewer than `least` pairs of a row and a column."""
    rows, columns = block
    height, width = rows[1] - rows[0], columns[1] - columns[0]
    if height * width < least:
        return [block]
    if height < 2 * routine.least_rows or (routine.weight_bytes and width > 1):
        return [(rows, half) for half in split(columns, 2)]
    return [(half, columns) for half in split(rows, 2)]


def _split_rows(routine: Routine, parts: int, threads: int) -> list[Span]:
    """Split the rows into `parts`, or into fewer if they would be too short."""
    if parts > (most := max(routine.rows // routine.least_rows, 1)) and routine.least_rows > 1:
        even = threads // math.gcd(threads, routine.columns)  # so that threads get equal shares
        parts = most // even * even or most
    return split((0, routine.rows), parts)


def _more_parts(parts: int, tasks: int, threads: int) -> int:
    """Return how often to split the other dimension, if `parts` cannot be shared out evenly."""
    return 1 if parts >= 3 * threads or parts % threads == 0 else ceil_div(tasks, parts)
