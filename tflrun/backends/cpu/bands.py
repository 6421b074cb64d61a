"""Schedules one cascade: its bands, its rolling buffers, and its tasks.

A cascade runs depth first. For each band of the last routine's rows, the earlier routines compute
just the rows that are still missing. Each thread keeps only a window of every intermediate result,
in a rolling buffer. Routines need not know: they get a pointer to where the whole result would
start.

A task goes on from the rows that the task before it left in those buffers. A thread that has not
just run that one first recomputes them, in the task's *prelude*. So tasks can be short enough to
steal, and a thread that keeps its own pays for just one prelude.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.reach import Reach
from tflrun.backends.cpu.schedule import (
    FAR_BYTES_PER_CYCLE,
    Phase,
    Slide,
    Span,
    Task,
    calls,
    overlapped,
    spill_cycles,
    tapered,
)
from tflrun.backends.cpu.target import Target
from tflrun.backends.pages import ALIGNMENT
from tflrun.ir.buffer import Buffer
from tflrun.ir.types import ceil_div

_SAMPLED_BANDS = 4
_CALL_CYCLES = 150
_SLID_BYTES_PER_CYCLE = 16
_LEAST_HALVED_CYCLES = 20_000


class Link(NamedTuple):
    """The buffer that one routine passes to the next."""

    buffer: Buffer
    written: Reach
    read: Reach
    key: Hashable  # equal for links between equal layers


class _Band(NamedTuple):
    """One iteration of a cascade: its buffers slide, and then each routine computes some rows."""

    slides: list[Slide]
    work: list[tuple[Routine, Span]]
    origins: dict[Buffer, int]

    @property
    def calls(self) -> Task:
        parts = (calls(r, rows, (0, r.columns), self.origins) for r, rows in self.work)
        return [call for part in parts for call in part]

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


class Cascade(NamedTuple):
    """Each thread computes one of the `shares` of the last routine's rows, `band` at a time."""

    routines: Sequence[Routine]
    links: Sequence[Link]
    shares: Sequence[Span]
    band: int
    grain: int  # shares, tasks and bands are multiples of this many rows

    def phase(self, pool: int) -> Phase:
        spans = self.shares
        if 1 < pool == len(spans):  # otherwise, spare tasks would go to the rest of the pool
            spans = tapered([[span] for span in spans], self._halves)
        buffers, tasks, preludes = _RollingBuffers(self), [], []
        for span in spans:
            preludes.append(buffers.prelude(span[0]))
            bands = buffers.bands(span)
            tasks.append([step for band in bands for step in (*band.slides, *band.calls)])
        return Phase(self.routines, tasks, buffers.held, preludes)

    def cycles(self, target: Target, threads: int) -> float:
        """Estimate the cascade's time from the first few bands of its longest share."""
        first, end = max(reversed(self.shares), key=lambda span: span[1] - span[0])
        buffers = _RollingBuffers(self)
        bands = list(islice(buffers.bands((first, end)), _SAMPLED_BANDS))
        resident = sum(count * buffer.dtype.itemsize for buffer, count in buffers.held.items())
        weights = sum(routine.weight_bytes for routine in self.routines)
        crowded = min(max(2 * (resident + weights) / target.cache_bytes - 1.2, 0), 1)
        opening, *later = [band.cycles(crowded) for band in bands]
        sampled = min(len(bands) * self.band, end - first) - self.band
        share = opening + (sum(later) * (end - first - self.band) / sampled if later else 0)
        passed = sum(link.buffer.nbytes for link in self.links) / threads
        spilled = spill_cycles(resident, target) * passed / max(resident, 1) / 2
        # Threads finish at slightly different times, and a stolen task needs its prelude.
        return share * (1 + 0.04 * (threads > 1)) + spilled

    def _halves(self, span: Span) -> list[Span]:
        first, end = span
        row_cycles = sum(routine.cycles for routine in self.routines) / self.routines[-1].rows
        if end - first <= self.grain or (end - first) * row_cycles < _LEAST_HALVED_CYCLES:
            return [span]
        middle = first + ceil_div(end - first, 2 * self.grain) * self.grain
        return [(first, middle), (middle, end)]


class _RollingBuffers:
    """Follows what a thread's buffers hold from band to band, and the sizes that they need."""

    def __init__(self, cascade: Cascade) -> None:
        self._routines, self._band = cascade.routines, cascade.band
        self._backwards = list(enumerate(cascade.links))[::-1]
        self._made = [0] * len(cascade.links)  # the row at which each producer will continue
        self._origins: dict[Buffer, int] = {}
        self.held: Counter[Buffer] = Counter()

    def bands(self, rows: Span) -> Iterator[_Band]:
        """Yield the bands for the next rows of the last routine."""
        made, origins, held = self._made, self._origins, self.held
        for start in range(*rows, self._band):
            spans = [(start, min(start + self._band, rows[1]))]
            slides = []
            for number, (buffer, written, read, _) in self._backwards:
                needed = read.first[spans[0][0]], read.end[spans[0][1] - 1]
                first = max(bisect_right(written.end, needed[0]), made[number])
                end = bisect_left(written.first, needed[1])
                if first >= end:
                    origins.setdefault(buffer, needed[0])
                    held[buffer] = max(held[buffer], needed[1] - origins[buffer])
                    break
                origin = _aligned(min(needed[0], written.first[first]))
                if made[number]:
                    origin = max(origin, origins[buffer])
                    live = written.end[made[number] - 1] - origin
                    if live > 0 and origin > origins[buffer]:
                        slides.append(Slide(buffer, origin - origins[buffer], live))
                origins[buffer], made[number] = origin, end
                held[buffer] = max(held[buffer], written.end[end - 1] - origin, needed[1] - origin)
                spans.insert(0, (first, end))
            work = list(zip(self._routines[-len(spans) :], spans, strict=True))
            yield _Band(slides, work, dict(origins))

    def prelude(self, row: int) -> Task:
        """Return the steps that give empty buffers all that these hold for `row` and later ones.

        Recomputing a row takes inputs that have since slid out. So a prelude starts from earlier
        origins, and ends by sliding to the present ones.
        """
        origins, first, end = dict(self._origins), row, row  # the consumer's rows to recompute
        work: list[tuple[Routine, Span]] = []
        slides: Task = []
        for number, (buffer, written, read, _) in self._backwards:
            if not (made := self._made[number]):
                break
            needed = read.first[first] if first < len(read.first) else buffer.size
            top = max(written.end[made - 1], read.end[end - 1])
            first, end = min(bisect_right(written.end, needed), made), made
            if first < end:
                work.insert(0, (self._routines[number], (first, end)))
                needed = min(needed, written.first[first])
            present = origins[buffer]
            origin = origins[buffer] = min(_aligned(needed), present)
            self.held[buffer] = max(self.held[buffer], top - origin)
            if first < end and origin < present:
                slides.append(Slide(buffer, present - origin, written.end[made - 1] - present))
        return _Band([], work, origins).calls + slides


def _aligned(element: int) -> int:
    return element // ALIGNMENT * ALIGNMENT
