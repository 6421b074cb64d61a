"""Emits each launch's `kernel` function, which dispatches work-groups to routines."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from tflrun.backends.acl_cl.codegen.routine import Routine, template
from tflrun.backends.acl_cl.executable import OFFSET_UNIT
from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.schedule import Phase
from tflrun.classes import cached_property, dataclass
from tflrun.ir.types import ceil_div

_MOST_PREFETCHED = 16 << 20
_HEADER = 4  # slots of a table's entry, before the routines' buffers


@dataclass(frozen=True, eq=False)
class Launch:
    phases: Sequence[Phase]
    groups: int
    allocations: Sequence[str]  # its first parameters: the arena, and the blocks of weights
    body: Sequence[str]
    offsets: Sequence[int]  # the arguments after those. A persistent launch then takes two ranges
    donated: Sequence[int]  # the numbers of the donated buffers, which are its last arguments
    definitions: str = ""  # what the body needs, apart from the routines
    table: Sequence[int] = ()
    times: int = 0  # where a persistent launch adds up the cycles of each phase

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
        code = "".join([self.definitions, *self.body])
        return f"launch_{hashlib.sha256(code.encode()).hexdigest()[:12]}"

    @property
    def source(self) -> str:
        offsets = "".join(f", uint offset{n}" for n in range(len(self.offsets)))
        copies = ", Copy inputs, Copy results" * self.is_persistent
        numbers = range(len(self.donated))  # runtime/donation.py says how these are passed
        donated = "".join(f", global char* home{n}, uint place{n}" for n in numbers)
        located = "global char* donated{0} = (home{0} ? home{0} : home0) + (size_t)place{0} * {1};"
        body = [*(located.format(n, OFFSET_UNIT) for n in numbers), *self.body]
        scratch = max(routine.local_bytes for routine in self.routines)
        lines = [
            self.definitions,
            f"kernel __attribute__((reqd_work_group_size({self.threads}, 1, 1)))",
            f"void {self.name}({', '.join(self.allocations)}{offsets}{copies}{donated}) {{",
            f"    local uint4 scratch[{max(ceil_div(scratch, 16), 1)}];",
            *(f"    {line}" for line in body),
        ]
        return "\n".join(lines) + "\n}\n"


def table_bytes(groups: Sequence[Sequence[Phase]]) -> int:
    return sum(8 * _width(phases) * len(phases) for phases in groups if len(phases) > 1)


def plan_launches(groups: Sequence[Sequence[Phase]], memory: MemoryMap, units: int) -> list[Launch]:
    launches, times, table = [], memory.times, memory.arena.tables_start
    for phases in groups:
        if len(phases) == 1:
            launches.append(_plain(phases[0], memory))
        else:
            launches.append(_persistent(phases, memory, units, table, times))
            times, table = times + 4 * len(phases), table + table_bytes([phases])
    return launches


class _Arguments:
    """A launch's pointers: the arena, the blocks of weights, and the donated buffers it uses."""

    def __init__(self, phases: Sequence[Phase], memory: MemoryMap) -> None:
        self._memory, self._first_block = memory, len(memory.arena.allocations)
        arenas = [f"arena{n or ''}" for n in range(self._first_block)]
        blocks = [f"constants{n or ''}" for n in range(memory.blocks)]
        used = dict.fromkeys(buffer for phase in phases for buffer in phase.buffers)
        self.donated = [memory.donated[buffer] for buffer in used if buffer in memory.donated]
        self.names = [*arenas, *blocks, *(f"donated{n}" for n in range(len(self.donated)))]
        self.allocations = [f"global char* {name}" for name in arenas]
        self.allocations += [f"global const char* {name}" for name in blocks]

    def of_block(self, block: int) -> int:
        return self._first_block + block

    def addresses(self, routine: Routine) -> Iterator[tuple[int, int]]:
        """Yield the argument and the offset from it of each of a routine's global pointers."""
        memory = self._memory
        for buffer in routine.buffers:
            if buffer in memory.donated:
                number, at = len(self.allocations) + self.donated.index(memory.donated[buffer]), 0
            elif buffer.data is None:
                number, at = memory.locate(memory.offsets[buffer])
            else:
                number, at = self.of_block(memory.block_of[buffer]), memory.offsets[buffer]
            yield number, at + routine.pointers.starts[buffer] * buffer.dtype.itemsize


def _plain(phase: Phase, memory: MemoryMap) -> Launch:
    """Return the launch of one phase. Offsets are arguments, so equal layers share its code."""
    arguments, offsets = _Arguments([phase], memory), list[int]()

    def address(number: int, offset: int) -> str:
        offsets.append(offset // OFFSET_UNIT)
        return f"{arguments.names[number]} + (size_t)offset{len(offsets) - 1} * {OFFSET_UNIT}"

    body = ["const int group = get_group_id(0);"]
    if any(buffer in memory.donated for r in phase.routines for buffer in r.kernel.writes):
        # After a stall the window's position may be wrong, and no repetition would undo that.
        flag = address(*memory.locate(memory.arena.stall_flag))
        body.append(f"if (*(global uint*)({flag})) return;")
    body += _dispatch(
        phase, (address(*at) for r in phase.routines for at in arguments.addresses(r))
    )
    return Launch([phase], phase.groups, arguments.allocations, body, offsets, arguments.donated)


def _persistent(
    phases: Sequence[Phase], memory: MemoryMap, units: int, table_start: int, times: int
) -> Launch:
    """Return one launch that runs these phases in order, as `persistent.cl` describes."""
    arguments, width = _Arguments(phases, memory), _width(phases)
    groups = min(units, max(phase.groups for phase in phases))
    cases = {(phase.names, phase.groups): phase for phase in phases}
    numbers = {key: number for number, key in enumerate(cases)}
    table: list[int] = []
    for position, phase in enumerate(phases):
        # A phase's weights are requested while the one before it is awaited.
        later = phases[position + 2 : position + 3]
        block, ahead = memory.new_constants(*later) if later else (0, range(0))
        addresses = [(arguments.of_block(block) if ahead else 0, ahead.start)]
        addresses += [at for routine in phase.routines for at in arguments.addresses(routine)]
        entry = [numbers[phase.names, phase.groups], min(phase.groups, groups)]
        entry += phase.loop or (0, 0)
        # One work-group that follows itself has nobody to tell.
        again = [phases[position + 1 - phase.loop.length]] if phase.loop else []
        is_alone = all(each.groups == 1 for each in (*phases[position : position + 2], *again))
        entry += [min(len(ahead), _MOST_PREFETCHED), int(groups > 1 and not is_alone)]
        entry += [word for number, at in addresses for word in (number, at // OFFSET_UNIT)]
        table += entry + [0] * (2 * width - len(entry))

    parameters = {"GROUPS": groups, "THREADS": phases[0].threads, "WIDTH": width}
    definitions = [f"#define {name} {value}" for name, value in parameters.items()]
    definitions.append(_switch(cases.values(), groups))
    flag_argument, flag = memory.locate(memory.arena.stall_flag)
    flag_base = arguments.names[flag_argument]
    body = [
        f"local Slot arguments[{len(arguments.names)}], entries[2 * WIDTH];",
        "local Gate gate;",
        "if (THREAD == 0) {",
        *(
            f"    arguments[{n}].address = (global char*){x};"
            for n, x in enumerate(arguments.names)
        ),
        "}",
        "barrier(CLK_LOCAL_MEM_FENCE);",
        "run_phases((global const uint2*)(arena + offset0), offset1,",
        f"           (global uint*)(arena + {memory.counter}),",
        f"           (global uint*)({flag_base} + (size_t)offset2 * {OFFSET_UNIT}),",
        "           (global uint*)(arena + offset3), inputs, results,",
        "           arguments, entries, &gate, scratch);",
    ]
    return Launch(
        phases,
        groups,
        arguments.allocations,
        body,
        [table_start, len(phases), flag // OFFSET_UNIT, times],
        arguments.donated,
        "\n".join([*definitions, template("persistent")]),
        table,
        times,
    )


def _width(phases: Sequence[Phase]) -> int:
    return _HEADER + max(len(phase.buffers) for phase in phases)


def _switch(cases: Iterable[Phase], groups: int) -> str:
    lines = [
        "INLINE void run_phase(local const Slot* entry, local void* scratch, local Gate* gate) {"
    ]
    lines.append("    switch (entry[0].words.x) {")
    for number, phase in enumerate(cases):
        calls = _dispatch(phase, (f"entry[{slot}].address" for slot in count(_HEADER)), ", gate")
        onward = f"group += {groups}" if phase.groups > groups else f"group = {groups}"
        if phase.groups > groups and any(routine.local_bytes for routine in phase.routines):
            calls.append("barrier(CLK_LOCAL_MEM_FENCE);")
        lines += [
            f"    case {number}:",
            "        ROLLED",
            f"        for (int group = group_anew(); group < {phase.groups}; {onward}) {{",
            *(f"            {call}" for call in calls),
            "        }",
            "        break;",
        ]
    return "\n".join([*lines, "    }", "}"])


def _dispatch(phase: Phase, addresses: Iterator[str], gate: str = "") -> list[str]:
    """Emit the calls that give each routine of a phase its range of work-groups."""
    lines: list[str] = []
    first = 0
    for routine in phase.routines:
        pointers = []
        for buffer, start in routine.pointers.starts.items():
            if (offset := routine.local_offsets.get(buffer)) is None:
                address = next(addresses)
            else:
                address = f"(local char*)scratch + {offset + start * buffer.dtype.itemsize}"
            pointers.append(f"({routine.pointers.kind(buffer)})({address})")
        # The literal is folded early. NVIDIA's assembler folds `min(a - 1, b)` wrongly if it is the
        # first to find that an argument is constant.
        group = f"group - {first}" if routine.groups > 1 else "0"
        call = f"{routine.name}({', '.join(pointers)}, scratch, {group}{gate});"
        first += routine.groups
        condition = f"if (group < {first}) " if first < phase.groups else ""
        lines.append(f"{'else ' if lines else ''}{condition}{call}")
    return lines
