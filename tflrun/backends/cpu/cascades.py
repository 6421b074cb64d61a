"""Groups consecutive routines into cascades, whose intermediate results stay in the cache.

A cascade runs depth first. For each band of the last routine's rows, the earlier routines compute
just the rows that are still missing. Each thread keeps only a window of every intermediate result,
in a rolling buffer. Routines need not know: they get a pointer to where the whole result would
start.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.reach import Reach, reach
from tflrun.backends.cpu.schedule import (
    FAR_BYTES_PER_CYCLE,
    Phase,
    Slide,
    Span,
    Task,
    alone,
    calls,
    overlapped,
    spill_cycles,
    split,
    task_count,
)
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.backends.pages import ALIGNMENT
from tflrun.ir.buffer import Buffer
from tflrun.ir.types import ceil_div

_LONGEST = 6  # routines in a cascade
_TASKS_PER_THREAD = 4  # so that a fast thread can steal from a slow one
_SAMPLED_BANDS = 4
_CALL_CYCLES = 150
_BARRIER_CYCLES = 1500
_SLID_BYTES_PER_CYCLE = 16


class Link(NamedTuple):
    """The buffer that one routine passes to the next."""

    buffer: Buffer
    written: Reach
    read: Reach
    key: Hashable  # equal for links between equal layers


_Reaches = dict[Hashable, tuple[Reach | None, Reach | None]]


def arrange(
    routines: Sequence[Routine],
    kept: Collection[Buffer],
    target: Target,
    pool: int,
    widths: Mapping[Routine, int],
) -> list[Phase]:
    """Group routines into the phases with the least estimated time, by dynamic programming.

    The `kept` buffers must be stored whole, so they never become rolling buffers. A cascade gets
    the greatest of the routines' `widths`, which are out of a `pool` of threads.
    """
    threads = max(widths.values(), default=1)
    users = Counter([*kept, *(b for r in routines for b in (*r.kernel.reads, *r.kernel.writes))])
    users.update(
        w.buffer for r in routines for w in r.kernel.operands[1:]
    )  # weights are needed whole
    routines = _with_producers_adjacent(routines, users, target)
    # Networks repeat their layers, so links and estimates are shared between equal ones.
    reaches: _Reaches = {}
    choices: dict[Hashable, tuple[float, _Cascade]] = {}
    links = [_link(*pair, users, target, reaches) for pair in pairwise(routines)]
    best = [0.0]  # the least cycles for each prefix of the routines
    endings: list[
        tuple[int, Routine | _Cascade]
    ] = []  # for each, its last group and where it starts
    for end, routine in enumerate(routines, 1):
        cycles = routine.cycles / min(threads, routine.rows * routine.columns)
        options: list[tuple[float, int, Routine | _Cascade]] = [(cycles, end - 1, routine)]
        between: list[Link] = []
        for first in range(end - 2, max(end - _LONGEST, 0) - 1, -1):
            if (link := links[first]) is None:
                break
            between = [link, *between]
            if (key := tuple([link.key for link in between])) not in choices:
                variants = _variants(routines[first:end], between, target, threads)
                timed = [(cascade.cycles(target, threads), cascade) for cascade in variants]
                choices[key] = min(timed, key=lambda option: option[0])
            cycles, like = choices[key]
            cascade = _Cascade(routines[first:end], between, like.spans, like.band)
            options.append((cycles, first, cascade))
        cycles, first, last = min(options, key=lambda option: option[0] + best[option[1]])
        cycles += best[first] + _BARRIER_CYCLES * (threads > 1)
        if end < len(routines) and (link := links[end - 1]):
            cycles += spill_cycles(link.buffer.nbytes / threads, target)
        best.append(cycles)
        endings.append((first, last))
    phases, end = [], len(routines)
    while end:
        end, last = endings[end - 1]
        phases.append(
            last.phase() if isinstance(last, _Cascade) else alone(last, pool, widths[last])
        )
    return phases[::-1]


def _with_producers_adjacent(
    routines: Sequence[Routine], users: Counter[Buffer], target: Target
) -> list[Routine]:
    """Move the producer of each routine's largest input next to it, so that they can cascade."""
    makers = {_passed_on(routine, users, target): routine for routine in routines}
    feeders = {}
    for routine in routines:
        if passed := [buffer for buffer in routine.kernel.reads if buffer in makers]:
            feeders[routine] = makers[max(passed, key=lambda buffer: buffer.nbytes)]
    waiting, backwards = set(feeders.values()), []
    for last in reversed(routines):
        if last not in waiting:
            backwards.append(last)
            while feeder := feeders.get(backwards[-1]):
                backwards.append(feeder)
    return backwards[::-1]


def _passed_on(producer: Routine, users: Counter[Buffer], target: Target) -> Buffer | None:
    """Return a routine's result, if it is too large for the cache and has a single consumer."""
    results = [each for each in producer.kernel.writes if each is not FLAG_WORDS]
    private = len(results) == 1 and users[results[0]] == 2
    return results[0] if private and spill_cycles(results[0].nbytes, target) else None


def _link(
    producer: Routine, consumer: Routine, users: Counter[Buffer], target: Target, reaches: _Reaches
) -> Link | None:
    buffer = _passed_on(producer, users, target)
    if buffer is None or buffer not in consumer.kernel.reads:
        return None
    if (
        key := (producer.layer, consumer.layer, consumer.kernel.reads.index(buffer))
    ) not in reaches:
        reaches[key] = reach(producer, buffer), reach(consumer, buffer)
    written, read = reaches[key]
    return Link(buffer, written, read, key) if written and read else None


def _variants(
    routines: Sequence[Routine], links: Sequence[Link], target: Target, threads: int
) -> Iterator["_Cascade"]:
    """Yield a few ways to split a cascade into tasks and bands."""
    rows = routines[-1].rows
    fitting = rows * target.cache_bytes / sum(link.buffer.nbytes for link in links)
    # Bands that cover whole rows of every earlier routine leave nothing to slide.
    whole = max(ceil_div(rows, routine.rows) for routine in routines)
    most = task_count(sum(routine.cycles for routine in routines), threads, _TASKS_PER_THREAD)
    for count in sorted({min(most, threads), most}):
        spans = [
            (a * whole, min(b * whole, rows)) for a, b in split((0, ceil_div(rows, whole)), count)
        ]
        longest = max(ceil_div(end - first, whole) for first, end in spans)
        for band in sorted({min(max(int(fitting / part / whole), 1), longest) for part in (3, 8)}):
            yield _Cascade(routines, links, spans, band * whole)


class _Band(NamedTuple):
    """One iteration of a cascade: its buffers slide, and then each routine computes some rows."""

    slides: list[Slide]
    work: list[tuple[Routine, Span]]
    origins: dict[Buffer, int]

    def cycles(self, crowded: float) -> float:
        """Estimate its time. `crowded` is the fraction of the weights that the cache has lost."""
        total = 0.0
        for buffer, _, length in self.slides:
            total += _CALL_CYCLES + length * buffer.dtype.itemsize / _SLID_BYTES_PER_CYCLE
        for routine, (first, end) in self.work:
            count = ceil_div(end - first, routine.band)  # of calls
            loading = count * (routine.least_rows - 1) / 6  # in rows
            computing = routine.cycles * (end - first + loading) / routine.rows
            fetching = count * crowded * routine.weight_bytes / FAR_BYTES_PER_CYCLE
            total += count * _CALL_CYCLES + overlapped(computing, fetching)
        return total


class _Cascade(NamedTuple):
    """A cascade. A task computes one span of the last routine, `band` rows at a time."""

    routines: Sequence[Routine]
    links: Sequence[Link]
    spans: Sequence[Span]
    band: int

    def phase(self) -> Phase:
        held: Counter[Buffer] = Counter()
        tasks: list[Task] = [[] for _ in self.spans]
        for task, span in zip(tasks, self.spans, strict=True):
            for band in self._bands(span, held):
                task += band.slides
                for routine, rows in band.work:
                    task += calls(routine, rows, (0, routine.columns), band.origins)
        return Phase(self.routines, tasks, held)

    def cycles(self, target: Target, threads: int) -> float:
        """Estimate the cascade's time from the first few bands of its longest task."""
        first, end = max(reversed(self.spans), key=lambda span: span[1] - span[0])
        held: Counter[Buffer] = Counter()
        bands = list(islice(self._bands((first, end), held), _SAMPLED_BANDS))
        resident = sum(count * buffer.dtype.itemsize for buffer, count in held.items())
        weights = sum(routine.weight_bytes for routine in self.routines)
        crowded = min(max(2 * (resident + weights) / target.cache_bytes - 1.2, 0), 1)
        opening, *later = [band.cycles(crowded) for band in bands]
        sampled = min(len(bands) * self.band, end - first) - self.band
        task = opening + (sum(later) * (end - first - self.band) / sampled if later else 0)
        passed = sum(link.buffer.nbytes for link in self.links) / threads
        spilled = spill_cycles(resident, target) * passed / max(resident, 1) / 2
        # Threads finish at slightly different times, which wastes part of the last task.
        return task * (ceil_div(len(self.spans), threads) + 0.08 * (threads > 1)) + spilled

    def _bands(self, rows: Span, held: Counter[Buffer]) -> Iterator[_Band]:
        """Yield the bands of a task, and grow `held` to the sizes that they need."""
        made = [0] * len(self.links)  # the row at which each producer will continue
        origins: dict[Buffer, int] = {}
        backwards = list(enumerate(self.links))[::-1]
        for start in range(*rows, self.band):
            spans = [(start, min(start + self.band, rows[1]))]
            slides = []
            for number, (buffer, written, read, _) in backwards:
                needed = read.first[spans[0][0]], read.end[spans[0][1] - 1]
                first = max(bisect_right(written.end, needed[0]), made[number])
                end = bisect_left(written.first, needed[1])
                if first >= end:
                    origins.setdefault(buffer, needed[0])
                    held[buffer] = max(held[buffer], needed[1] - origins[buffer])
                    break
                origin = min(needed[0], written.first[first]) // ALIGNMENT * ALIGNMENT
                if made[number]:
                    origin = max(origin, origins[buffer])
                    live = written.end[made[number] - 1] - origin
                    if live > 0 and origin > origins[buffer]:
                        slides.append(Slide(buffer, origin - origins[buffer], live))
                origins[buffer], made[number] = origin, end
                held[buffer] = max(held[buffer], written.end[end - 1] - origin, needed[1] - origin)
                spans.insert(0, (first, end))
            work = list(zip(self.routines[-len(spans) :], spans, strict=True))
            yield _Band(slides, work, dict(origins))
