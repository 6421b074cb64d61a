"""Writes the `kernel` function of each launch: it only hands work-groups to tasks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tflrun.backends.acl_cl.codegen.task import Task
from tflrun.backends.acl_cl.memory_map import MemoryMap
from tflrun.backends.acl_cl.schedule import Chain, Wave
from tflrun.ir.types import ceil_div

_OFFSET_UNIT = 16  # bytes, so that a 32-bit argument reaches 64 GB
_MOST_PREFETCHED = 16 << 20
_ALLOCATIONS = "global char* arena, global const char* constants"


@dataclass(frozen=True, eq=False)
class Launch:
    chain: Chain
    groups: int
    body: Sequence[str]
    offsets: Sequence[int] = ()  # its arguments, after the two allocations
    stamps: int = 0  # where a chain notes its start and the end of each wave

    @property
    def tasks(self) -> list[Task]:
        return [task for wave in self.chain for task in wave.tasks]

    @property
    def threads(self) -> int:
        return self.chain[0].tasks[0].threads

    @property
    def is_resident(self) -> bool:
        return len(self.chain) > 1

    @cached_property
    def name(self) -> str:
        return f"launch_{hashlib.sha256(''.join(self.body).encode()).hexdigest()[:12]}"

    @property
    def source(self) -> str:
        offsets = "".join(f", uint offset{n}" for n in range(len(self.offsets)))
        scratch = max(task.scratch_bytes for task in self.tasks)
        lines = [
            f"kernel __attribute__((reqd_work_group_size({self.threads}, 1, 1)))",
            f"void {self.name}({_ALLOCATIONS}{offsets}) {{",
            f"    local uint4 scratch[{max(ceil_div(scratch, 16), 1)}];",
            *(f"    {line}" for line in self.body),
        ]
        return "\n".join(lines) + "\n}\n"


def plan_launches(chains: Sequence[Chain], memory: MemoryMap, units: int) -> list[Launch]:
    launches, stamps = [], memory.stamps
    for chain in chains:
        if len(chain) == 1:
            launches.append(_plain(chain[0], memory))
        else:
            launches.append(_resident(chain, memory, units, stamps))
            stamps += 4 * (len(chain) + 1)
    return launches


def _plain(wave: Wave, memory: MemoryMap) -> Launch:
    """Offsets are arguments, so that equal layers are one kernel."""
    offsets: list[int] = []

    def argument(offset: int) -> str:
        offsets.append(offset // _OFFSET_UNIT)
        return f"(size_t)offset{len(offsets) - 1} * {_OFFSET_UNIT}"

    body = ["const int group = get_group_id(0);", *_dispatch(wave, memory, argument)]
    return Launch([wave], wave.groups, body, offsets)


def _resident(chain: Chain, memory: MemoryMap, units: int, stamps: int) -> Launch:
    groups = min(units, max(wave.groups for wave in chain))
    body = [
        f"global uint* counter = (global uint*)(arena + {memory.counter});",
        f"global uint* stalled = (global uint*)(arena + {memory.stalled});",
        f"global uint* stamps = (global uint*)(arena + {stamps});",
        "uint goal = first_round(counter);",
        "stamp(stamps);",
    ]
    for position, (wave, following) in enumerate(zip(chain, [*chain[1:], None], strict=True), 1):
        ahead = memory.constants[following] if following else range(0)
        if 0 < len(ahead) <= _MOST_PREFETCHED:
            threads = groups * wave.tasks[0].threads
            body.append(f"prefetch_constants(constants + {ahead.start}, {len(ahead)}, {threads});")
        onward = f"group += {groups}" if wave.groups > groups else f"group = {groups}"
        body.append(f"ROLLED for (int group = get_group_id(0); group < {wave.groups}; {onward}) {{")
        body += [f"    {line}" for line in _dispatch(wave, memory, str)]
        if wave.groups > groups and any(task.scratch_bytes for task in wave.tasks):
            body.append("    barrier(CLK_LOCAL_MEM_FENCE);")
        body.append("}")
        if (
            following and wave.groups == following.groups == 1
        ):  # nobody else has anything to wait for
            body.append("barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);")
        elif following:
            body.append("wait_for_all(counter, stalled, goal += ROUND);")
        body.append(f"stamp(stamps + {position});")
    return Launch(chain, groups, body, stamps=stamps)


def _dispatch(wave: Wave, memory: MemoryMap, spelled: Callable[[int], str]) -> list[str]:
    lines: list[str] = []
    first = 0
    for task in wave.tasks:
        pointers = []
        for buffer, start in task.pointers.starts.items():
            offset = spelled(memory.offsets[buffer] + start * buffer.dtype.itemsize)
            base = "arena" if buffer.data is None else "constants"
            pointers.append(f"({task.pointers.kind(buffer)})({base} + {offset})")
        call = f"{task.name}({', '.join(pointers)}, scratch, group - {first});"
        first += task.groups
        condition = f"if (group < {first}) " if first < wave.groups else ""
        lines.append(f"{'else ' if lines else ''}{condition}{call}")
    return lines
