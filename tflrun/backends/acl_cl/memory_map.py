"""Places each buffer of a segment in its program's arena, as `executable.Arena` describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tflrun.backends.acl_cl.executable import Arena, Port
from tflrun.backends.acl_cl.schedule import Phase
from tflrun.backends.memory import assign_offsets, lifetimes
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.types import round_up

_ALIGNMENT = 128  # a cache line, so that no two buffers share one


class MemoryMap:
    """The offset of every buffer. `constants` gives each constant's block and its offset there."""

    counter = 0
    stamps = _ALIGNMENT

    def __init__(
        self,
        segment: Segment,
        phases: Sequence[Phase],
        constants: Mapping[Buffer, tuple[int, int]],
        blocks: int,
    ) -> None:
        self.blocks = blocks
        self.block_of = {buffer: block for buffer, (block, _) in constants.items()}
        self.offsets = {buffer: offset for buffer, (_, offset) in constants.items()}
        outputs = [view.buffer for view in segment.outputs]
        inputs_start = self.stamps + round_up(8 * len(phases), _ALIGNMENT)
        stall_flag = self._place(segment.inputs, inputs_start)
        fetched = [buffer for buffer in outputs if buffer not in segment.resident]
        fetched_end = self._place(fetched, stall_flag + _ALIGNMENT)
        temporaries_start = self._place(outputs, fetched_end)

        spans = lifetimes([phase.buffers for phase in phases])
        sizes = {buffer: buffer.nbytes for buffer in spans if buffer not in self.offsets}
        offsets, size = assign_offsets(sizes, spans, _ALIGNMENT)
        self.offsets.update({buffer: temporaries_start + at for buffer, at in offsets.items()})
        self.arena = Arena(
            temporaries_start + size,
            inputs_start,
            stall_flag,
            fetched_end,
            tuple(Port(self.offsets[b], (b.size,), b.dtype) for b in segment.inputs),
            tuple(
                Port(self.offsets[v.buffer], v.shape, v.dtype, v.buffer in segment.resident)
                for v in segment.outputs
            ),
        )
        self._first_used: dict[Phase, list[Buffer]] = {}
        seen: set[tuple[int, int]] = set()
        for phase in phases:
            new = [b for b in phase.buffers if b in constants and constants[b] not in seen]
            seen.update(constants[buffer] for buffer in new)
            self._first_used[phase] = new

    def new_constants(self, phase: Phase) -> dict[int, range]:
        """Return, for each block, the range of constants that this phase is the first to use."""
        ranges: dict[int, range] = {}
        for buffer in self._first_used[phase]:
            start = self.offsets[buffer]
            end = start + round_up(buffer.nbytes, _ALIGNMENT)
            known = ranges.get(self.block_of[buffer], range(start, end))
            ranges[self.block_of[buffer]] = range(min(known.start, start), max(known.stop, end))
        return ranges

    def _place(self, buffers: Iterable[Buffer], at: int) -> int:
        for buffer in buffers:
            if buffer not in self.offsets:
                self.offsets[buffer] = at
                at += round_up(buffer.nbytes, _ALIGNMENT)
        return at
