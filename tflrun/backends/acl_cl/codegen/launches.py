"""Emits each launch's `kernel` function, which dispatches work-groups to routines."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tflrun.backends.acl_cl.codegen.routine import Routine
from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.schedule import Phase
from tflrun.ir.types import ceil_div

_OFFSET_UNIT = 16  # bytes, so that a 32-bit argument reaches 64 GB
_MOST_PREFETCHED = 16 << 20


@dataclass(frozen=True, eq=False)
class Launch:
    phases: Sequence[Phase]
    groups: int
    allocations: Sequence[str]  # its first parameters: the arena, and the blocks of weights
    body: Sequence[str]
    offsets: Sequence[int] = ()  # the arguments after those
    stamps: int = 0  # where a persistent launch notes its start and the end of each phase
    donated: Sequence[int] = ()  # the numbers of the donated buffers, which are its last arguments

    @property
    def routines(self) -> list[Routine]:
        return [routine for phase in self.phases for routine in phase.routines]

    @property
    def threads(self) -> int:
        return self.phases[0].threads

    @property
    def is_persistent(self) -> bool:
        return len(self.phases) > 1

    @cached_property
    def name(self) -> str:
        return f"launch_{hashlib.sha256(''.join(self.body).encode()).hexdigest()[:12]}"

    @property
    def source(self) -> str:
        offsets = "".join(f", uint offset{n}" for n in range(len(self.offsets)))
        donated = "".join(f", global char* donated{n}" for n in range(len(self.donated)))
        scratch = max(routine.scratch_bytes for routine in self.routines)
        lines = [
            f"kernel __attribute__((reqd_work_group_size({self.threads}, 1, 1)))",
            f"void {self.name}({', '.join(self.allocations)}{offsets}{donated}) {{",
            f"    local uint4 scratch[{max(ceil_div(scratch, 16), 1)}];",
            *(f"    {line}" for line in self.body),
        ]
        return "\n".join(lines) + "\n}\n"


def plan_launches(groups: Sequence[Sequence[Phase]], memory: MemoryMap, units: int) -> list[Launch]:
    launches, stamps = [], memory.stamps
    for phases in groups:
        if len(phases) == 1:
            launches.append(_plain(phases[0], memory))
        else:
            launches.append(_persistent(phases, memory, units, stamps))
            stamps += 4 * (len(phases) + 1)
    return launches


def _plain(phase: Phase, memory: MemoryMap) -> Launch:
    """Return the launch of one phase. Offsets are arguments, so equal layers share its code."""
    offsets: list[int] = []

    def argument(offset: int) -> str:
        offsets.append(offset // _OFFSET_UNIT)
        return f"(size_t)offset{len(offsets) - 1} * {_OFFSET_UNIT}"

    donated = _donated([phase], memory)
    body = ["const int group = get_group_id(0);", *_dispatch(phase, memory, donated, argument)]
    return Launch([phase], phase.groups, _allocations(memory), body, offsets, donated=donated)


def _persistent(phases: Sequence[Phase], memory: MemoryMap, units: int, stamps: int) -> Launch:
    """Return one launch that runs these phases in order, with a barrier after each."""
    groups = min(units, max(phase.groups for phase in phases))
    donated = _donated(phases, memory)
    flag_allocation, flag = memory.locate(memory.arena.stall_flag)
    body = [
        f"global uint* counter = (global uint*)(arena + {memory.counter});",
        f"global uint* stalled = (global uint*)({_arena(flag_allocation)} + {flag});",
        f"global uint* stamps = (global uint*)(arena + {stamps});",
        "uint goal = first_round(counter);",
        "stamp(stamps);",
    ]
    for position, (phase, following) in enumerate(zip(phases, [*phases[1:], None], strict=True), 1):
        for block, ahead in memory.new_constants(following).items() if following else ():
            if len(ahead) <= _MOST_PREFETCHED:
                start = f"{_block(block)} + {ahead.start}"
                threads = groups * phase.threads
                body.append(f"prefetch_constants({start}, {len(ahead)}, {threads});")
        onward = f"group += {groups}" if phase.groups > groups else f"group = {groups}"
        body.append(
            f"ROLLED for (int group = get_group_id(0); group < {phase.groups}; {onward}) {{"
        )
        body += [f"    {line}" for line in _dispatch(phase, memory, donated, str)]
        if phase.groups > groups and any(routine.scratch_bytes for routine in phase.routines):
            body.append("    barrier(CLK_LOCAL_MEM_FENCE);")
        body.append("}")
        if following and phase.groups == following.groups == 1:  # one work-group runs both
            body.append("barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);")
        elif following:
            body.append("wait_for_all(counter, stalled, goal += ROUND);")
        body.append(f"stamp(stamps + {position});")
    return Launch(phases, groups, _allocations(memory), body, stamps=stamps, donated=donated)


def _donated(phases: Sequence[Phase], memory: MemoryMap) -> list[int]:
    used = dict.fromkeys(buffer for phase in phases for buffer in phase.buffers)
    return [memory.donated[buffer] for buffer in used if buffer in memory.donated]


def _allocations(memory: MemoryMap) -> list[str]:
    arena = [f"global char* {_arena(n)}" for n in range(len(memory.arena.allocations))]
    return arena + [f"global const char* {_block(n)}" for n in range(memory.blocks)]


def _arena(number: int) -> str:
    return f"arena{number or ''}"


def _block(number: int) -> str:
    return f"constants{number or ''}"


def _dispatch(
    phase: Phase, memory: MemoryMap, donated: Sequence[int], emit_offset: Callable[[int], str]
) -> list[str]:
    """Emit the calls that give each routine of a phase its range of work-groups."""
    lines: list[str] = []
    first = 0
    for routine in phase.routines:
        pointers = []
        for buffer, start in routine.pointers.starts.items():
            if buffer in memory.donated:
                base, at = f"donated{donated.index(memory.donated[buffer])}", 0
            elif buffer.data is None:
                allocation, at = memory.locate(memory.offsets[buffer])
                base = _arena(allocation)
            else:
                base, at = _block(memory.block_of[buffer]), memory.offsets[buffer]
            offset = emit_offset(at + start * buffer.dtype.itemsize)
            pointers.append(f"({routine.pointers.kind(buffer)})({base} + {offset})")
        call = f"{routine.name}({', '.join(pointers)}, scratch, group - {first});"
        if not memory.donated.keys().isdisjoint(routine.kernel.writes):
            # After a stall the window's position may be wrong, and no repetition would undo that.
            allocation, at = memory.locate(memory.arena.stall_flag)
            flag = f"{_arena(allocation)} + {emit_offset(at)}"
            call = f"{{ if (!*(volatile global uint*)({flag})) {call} }}"
        first += routine.groups
        condition = f"if (group < {first}) " if first < phase.groups else ""
        lines.append(f"{'else ' if lines else ''}{condition}{call}")
    return lines
