"""Groups consecutive routines into cascades, whose intermediate results stay in the cache.

`bands.py` schedules each one.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

from tflrun.backends.cpu.bands import Cascade, Link
from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.reach import Reach, reach
from tflrun.backends.cpu.schedule import Phase, alone, spill_cycles, split, task_count
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.ir.buffer import Buffer
from tflrun.ir.types import ceil_div

_LONGEST = 6  # routines in a cascade
_BARRIER_CYCLES = 1500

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
    users.update(w.buffer for r in routines for w in r.kernel.operands[1:])  # they are needed whole
    routines = _with_producers_adjacent(routines, users, target)
    # Networks repeat their layers, so links and estimates are shared between equal ones.
    reaches: _Reaches = {}
    choices: dict[Hashable, tuple[float, Cascade]] = {}
    links = [_link(*pair, users, target, reaches) for pair in pairwise(routines)]
    best = [0.0]  # the least cycles for each prefix of the routines
    endings: list[tuple[int, Routine | Cascade]] = []  # where its last group starts, and that group
    for end, routine in enumerate(routines, 1):
        cycles = routine.cycles / min(threads, routine.rows * routine.columns)
        options: list[tuple[float, int, Routine | Cascade]] = [(cycles, end - 1, routine)]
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
            cascade = like._replace(routines=routines[first:end], links=between)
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
            last.phase(pool) if isinstance(last, Cascade) else alone(last, pool, widths[last])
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
) -> Iterator[Cascade]:
    """Yield the cascade with a few lengths of band."""
    rows = routines[-1].rows
    fitting = rows * target.cache_bytes / sum(link.buffer.nbytes for link in links)
    # Bands that cover whole rows of every earlier routine leave nothing to slide.
    grain = max(ceil_div(rows, routine.rows) for routine in routines)
    count = task_count(sum(routine.cycles for routine in routines), threads, each=1)
    parts = split((0, ceil_div(rows, grain)), count)
    shares = [(first * grain, min(end * grain, rows)) for first, end in parts]
    longest = max(end - first for first, end in parts)
    for band in sorted({min(max(int(fitting / part / grain), 1), longest) for part in (3, 8)}):
        yield Cascade(routines, links, shares, band * grain, grain)
