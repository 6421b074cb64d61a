"""Gives every buffer a place in memory, and writes the table of calls."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from tflrun.backends.cpu.executable import (
    ARENA,
    DISTANCE,
    FLAGS,
    LITERALS,
    SIZES,
    FreeLayout,
    OpenLoop,
    PhaseEntry,
)
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.llvm.routine import PARAMETER_WORDS, STREAMS, Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, literal
from tflrun.backends.cpu.schedule import Call, Phase, Slide, Task
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.backends.memory import assign_offsets, lifetimes
from tflrun.backends.pages import ALIGNMENT
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Jump, Watch
from tflrun.ir.sizes import FreeSizes, Size, is_free
from tflrun.ir.types import UINT8, round_up
from tflrun.ir.view import View

_Place = tuple[int, int, int]  # a pointer, as the table has it
_ALWAYS = View.of(True).buffer
_NEVER = 2**63 - 1


class Linker:
    """`cells` has the buffers that a program binds; any other goes in the arena or the literals.

    `origins` gives the position in the segment of the kernel that each routine serves.
    """

    def __init__(
        self,
        cells: Mapping[Buffer, int],
        first_slot: int,
        first_routine: int,
        origins: Mapping[Routine, int],
        target: Target,
        threads: int,
        module: ModuleBuilder,
    ) -> None:
        self._target, self._threads, self._module = target, threads, module
        self._first_routine, self._origins = first_routine, origins
        self._constants = {
            buffer: cell for buffer, cell in cells.items() if buffer.data is not None
        }
        self._places: dict[Buffer, _Place] = {b: (cell, 0, 0) for b, cell in cells.items()}
        self._places |= {FLAG_WORDS: (FLAGS, 0, 0), PARAMETER_WORDS: (SIZES, 0, 0)}
        self._first_slot = first_slot
        self._slots: dict[int, dict[int, None]] = defaultdict(dict)  # its buffers' bytes, by cell
        self._literals: dict[bytes, int] = {}
        self._table: list[int] = []
        self._unmoved: dict[Routine, list[int]] = {}  # the pointers of calls outside cascades
        self._jumps: dict[Jump, int] = {}  # the word at which each starts

    @property
    def table(self) -> bytes:
        return np.array(
            [0 if type(word) is Size else word for word in self._table], np.int64
        ).tobytes()

    @property
    def literals(self) -> bytes:
        return b"".join(self._literals)

    def link(
        self, blocks: Sequence[Sequence[Phase]], jumps: Sequence[Jump] = ()
    ) -> tuple[tuple[PhaseEntry, ...], int]:
        """Append basic blocks, and the jumps between them, to the table.

        Return their entries and the size of their arena.
        """
        phases, targets = _laid_out(blocks, jumps)
        arena_bytes = self._place_in_arena(phases, targets)
        first = len(self._table)
        entries = [self._jump(p) if isinstance(p, Jump) else self._append(p) for p in phases]
        starts = [first, *(entry.end for entry in entries)]
        for source, target in targets.items():
            self._table[starts[source] + DISTANCE] = starts[target] - starts[source]
        return tuple(entries), arena_bytes

    def open_loop(self, jump: Jump, watch: Watch, work: int) -> OpenLoop:
        """Describe a loop that has been linked."""
        places = tuple((*self._place(buffer)[:2], buffer.nbytes) for buffer in watch.deciding or ())
        known = watch.deciding is not None and not is_free(*(size for _, _, size in places))
        deciding = places if known else None
        return OpenLoop(watch.operator, self._jumps[jump], work, deciding)

    def free_layout(self, sizes: FreeSizes, outputs: Sequence[View]) -> FreeLayout:
        """Describe what a run must compute from its free sizes, once everything is linked."""
        positions: dict[int, int] = {}

        def placed(numbers: Iterable[int]) -> tuple[int, ...]:
            return tuple(positions.setdefault(number, len(positions)) for number in numbers)

        words = tuple(
            (at, placed([word])[0]) for at, word in enumerate(self._table) if is_free(word)
        )
        slots = tuple((cell, placed(held)) for cell, held in self._slots.items())
        shapes = tuple(placed(view.shape) for view in outputs)
        return FreeLayout(sizes.formulas(positions), words, slots, shapes)

    def _place_in_arena(self, phases: Sequence[Phase | Jump], targets: Mapping[int, int]) -> int:
        touched = [
            [b for b in _touched(phase) if b.data is None and b not in self._places]
            for phase in phases
        ]
        each = {
            buffer: round_up(count * buffer.dtype.itemsize + ALIGNMENT, ALIGNMENT)
            for phase in phases
            if isinstance(phase, Phase)
            for buffer, count in phase.private.items()
        }
        spans = lifetimes(touched)
        # A value that enters a loop or leaves it must last through all its iterations.
        for end, head in ((source, to) for source, to in targets.items() if to <= source):
            for buffer, (first, last) in spans.items():
                if first < head <= last or first <= end < last:
                    spans[buffer] = min(first, head), max(last, end)
        free = {buffer: 1 for buffer in spans if is_free(buffer.size)}
        for buffer, slot in assign_offsets(free, spans, 1)[0].items():
            self._places[buffer] = (self._first_slot + slot, 0, 0)
            self._slots[self._first_slot + slot][buffer.nbytes] = None
        sizes = {
            b: each[b] * self._threads if b in each else b.nbytes for b in spans if b not in free
        }
        offsets, size = assign_offsets(sizes, spans, ALIGNMENT)
        self._places |= {b: (ARENA, offset, each.get(b, 0)) for b, offset in offsets.items()}
        return size

    def _append(self, phase: Phase) -> PhaseEntry:
        tasks = [self._calls(task) for task in phase.tasks]
        for task, prelude in zip(tasks, map(self._calls, phase.preludes), strict=False):
            task[:0] = [-1 - len(prelude), *prelude] if prelude else []
        self._table += [len(tasks), *accumulate(map(len, tasks), initial=len(tasks) + 2)]
        for task in tasks:
            self._table += task
        return PhaseEntry(
            " + ".join(routine.label for routine in phase.routines),
            len(self._table),
            tuple(sorted({self._origins[routine] for routine in phase.routines})),
            tuple(sorted({self._constants[b] for b in _touched(phase) if b in self._constants})),
        )

    def _jump(self, jump: Jump) -> PhaseEntry:
        self._jumps[jump] = len(self._table)
        words = [0, *self._place(jump.condition or _ALWAYS)[:2], 0, 0, _NEVER]
        for target, source in jump.moves:
            words += [*self._place(target)[:2], *self._place(source)[:2], target.nbytes]
        self._table += [0, len(words) + 2, *words]
        return PhaseEntry("jump", len(self._table), (), ())

    def _place(self, buffer: Buffer) -> _Place:
        return self._places.get(buffer) or self._place_literal(buffer)

    def _calls(self, task: Task) -> list[int]:
        return [word for call in task for word in self._call(call)]

    def _call(self, call: Call | Slide) -> list[int]:
        if isinstance(call, Slide):
            size = call.buffer.dtype.itemsize
            cell = self._cell(*_sliding_code(self._target))
            words = [cell, call.source * size, call.length * size, 0, 0, *self._place(call.buffer)]
        else:
            routine = call.routine
            words = [self._cell(routine.body, routine.declarations), *call.rows, *call.columns]
            if routine.streaming_tiles:
                words += self._pointers(_stream_ends(call), {})
            if call.origins:
                words += self._pointers(routine.pointers, call.origins)
            else:
                if routine not in self._unmoved:
                    self._unmoved[routine] = self._pointers(routine.pointers, {})
                words += self._unmoved[routine]
        return [len(words) + 1, *words]

    def _pointers(
        self, pointers: Iterable[tuple[Buffer, int]], origins: Mapping[Buffer, int]
    ) -> list[int]:
        words = []
        for buffer, offset in pointers:
            cell, start, stride = self._place(buffer)
            if buffer in origins:
                offset -= origins[buffer] * buffer.dtype.itemsize
            words += [cell, start + offset, stride]
        return words

    def _cell(self, body: str, declarations: Iterable[str]) -> int:
        return self._first_routine + self._module.add(body, declarations)

    def _place_literal(self, buffer: Buffer) -> _Place:
        assert buffer.data is not None
        content = buffer.data.tobytes().ljust(round_up(buffer.nbytes, ALIGNMENT), b"\0")
        last, last_start = next(reversed(self._literals.items()), (b"", 0))
        start = self._literals.setdefault(content, last_start + len(last))
        return self._places.setdefault(buffer, (LITERALS, start, 0))


def _laid_out(
    blocks: Sequence[Sequence[Phase]], jumps: Sequence[Jump]
) -> tuple[list[Phase | Jump], dict[int, int]]:
    """Return the phases and jumps in order, and from the position of each jump, its target's."""
    phases: list[Phase | Jump] = []
    starts, to_block = [], {}
    for number, (block, jump) in enumerate(zip(blocks, (*jumps, None), strict=True)):
        starts.append(len(phases))
        phases += block
        if jump and (jump.distance != 1 or jump.moves):
            to_block[len(phases)] = number + jump.distance
            phases.append(jump)
    return phases, {position: starts[block] for position, block in to_block.items()}


def _stream_ends(call: Call) -> list[tuple[Buffer, int]]:
    """Return the pointers to both ends of each stream's first step. Unused streams stand still."""
    ends = [(b, start + n * step) for b, start, step in call.streams for n in range(2)]
    return ends + [(FLAG_WORDS, 0)] * (2 * STREAMS - len(ends))


def _touched(phase: Phase | Jump) -> list[Buffer]:
    if isinstance(phase, Jump):
        return phase.buffers
    return [buffer for routine in phase.routines for buffer, _ in routine.pointers]


@functools.cache
def _sliding_code(target: Target) -> tuple[str, list[str]]:
    """Return the routine for a `Slide`. It takes a distance and a size, in bytes, as its rows."""
    code = Frame(target)
    start = code.pointer(Buffer(0, UINT8), Offset())
    source = code.advanced(start, "i8", Offset(code.operand(0)))
    args = (start, source, code.operand(1), literal(0, "i1"))
    code.effect(code.invocation("llvm.memmove.p0.p0.i64", "void", *args))
    return code.body, list(code.declarations)
