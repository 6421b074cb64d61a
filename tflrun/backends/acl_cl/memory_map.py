"""Places each buffer of a segment in its program's arena, as `executable.Arena` describes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

from tflrun.backends.acl_cl.executable import Arena, Port
from tflrun.backends.acl_cl.schedule import Phase
from tflrun.backends.memory import Lifetime, assign_offsets, lifetimes
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.types import round_up

_ALIGNMENT = 128  # a cache line, so that no two buffers share one


class MemoryMap:
    """The offset of every buffer. `constants` gives each constant's block and its offset there."""

    counter = 0
    times = _ALIGNMENT

    def __init__(
        self,
        segment: Segment,
        phases: Sequence[Phase],
        constants: Mapping[Buffer, tuple[int, int]],
        blocks: int,
        allocation_bytes: int,
        table_bytes: int,
    ) -> None:
        self.blocks = blocks
        self._allocation_bytes, self._allocations = allocation_bytes, [0]
        self.block_of = {buffer: block for buffer, (block, _) in constants.items()}
        self.offsets = {buffer: offset for buffer, (_, offset) in constants.items()}
        self.donated = {buffer: number for number, buffer in enumerate(segment.donated)}
        self.offsets.update(dict.fromkeys(self.donated, 0))  # each is an allocation of its own
        inputs, results = segment.inputs[len(self.donated) :], segment.outputs[len(self.donated) :]
        outputs = [view.buffer for view in results]
        tables_start = self.times + round_up(4 * len(phases), _ALIGNMENT)
        self._end = inputs_start = tables_start + round_up(table_bytes, _ALIGNMENT)
        self._place(inputs)
        stall_flag = self._take(_ALIGNMENT)
        self._place(buffer for buffer in outputs if buffer not in segment.resident)
        fetched_end = self._end
        self._place(outputs)
        self._place_temporaries(_lifetimes(phases))
        self.arena = Arena(
            self._end,
            tuple(self._allocations),
            tables_start,
            inputs_start,
            stall_flag,
            fetched_end,
            tuple(Port(self.offsets[b], (b.size,), b.dtype) for b in inputs),
            tuple(
                Port(self.offsets[v.buffer], v.shape, v.dtype, v.buffer in segment.resident)
                for v in results
            ),
        )
        self._first_used: dict[Phase, list[Buffer]] = {}
        seen: set[tuple[int, int]] = set()
        for phase in phases:
            new = [b for b in phase.buffers if b in constants and constants[b] not in seen]
            seen.update(constants[buffer] for buffer in new)
            self._first_used[phase] = new

    def new_constants(self, phase: Phase) -> tuple[int, range]:
        """Return a block and its range: the most constants that this phase is the first to use."""
        ranges: dict[int, range] = {}
        for buffer in self._first_used[phase]:
            start = self.offsets[buffer]
            end = start + round_up(buffer.nbytes, _ALIGNMENT)
            known = ranges.get(self.block_of[buffer], range(start, end))
            ranges[self.block_of[buffer]] = range(min(known.start, start), max(known.stop, end))
        return max(ranges.items(), key=lambda item: len(item[1]), default=(0, range(0)))

    def locate(self, offset: int) -> tuple[int, int]:
        """Return the allocation that holds an offset of the arena, and the offset within it."""
        number = bisect_right(self._allocations, offset) - 1
        return number, offset - self._allocations[number]

    def _place(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self.offsets:
                self.offsets[buffer] = self._take(round_up(buffer.nbytes, _ALIGNMENT))

    def _place_temporaries(self, spans: Mapping[Buffer, Lifetime]) -> None:
        """Fill one allocation after another, each with the buffers that end within its limit."""
        while sizes := {buffer: buffer.nbytes for buffer in spans if buffer not in self.offsets}:
            offsets, _ = assign_offsets(sizes, spans, _ALIGNMENT)
            ends = {b: at + round_up(b.nbytes, _ALIGNMENT) for b, at in offsets.items()}
            # A buffer at offset 0 always counts, so that the driver reports one that is too large.
            fitting = [b for b in ends if ends[b] <= self._allocation_bytes or not offsets[b]]
            start = self._take(max(ends[buffer] for buffer in fitting))
            self.offsets.update({buffer: start + offsets[buffer] for buffer in fitting})

    def _take(self, size: int) -> int:
        """Extend the arena, with a new allocation if the last has no room. Return the offset."""
        start, self._end = self._end, self._end + size
        if self._end - self._allocations[-1] > self._allocation_bytes:
            self._allocations.append(start)
        return start


def _lifetimes(phases: Sequence[Phase]) -> dict[Buffer, Lifetime]:
    """Return each buffer's lifetime. One that enters or leaves a loop lives through all of it."""
    spans = lifetimes([phase.buffers for phase in phases])
    for last, phase in enumerate(phases):
        if phase.loop:
            first = last + 1 - phase.loop.length
            for buffer in {b for each in phases[first : last + 1] for b in each.buffers}:
                born, dies = spans[buffer]
                if born < first or dies > last:
                    spans[buffer] = min(born, first), max(dies, last)
    return spans
