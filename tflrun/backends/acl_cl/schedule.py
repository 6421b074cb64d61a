"""Groups kernels into phases, and phases into launches.

A launch costs several microseconds however little it does. So independent kernels form one
phase, and where the device allows it, small phases share a persistent launch with barriers between.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tflrun.backends.acl_cl.codegen.routine import Routine
from tflrun.backends.acl_cl.codegen.selection import Selector
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel

_MOST_POINTERS = 200  # of a phase, however many arguments the device allows
_MOST_SIBLINGS = 8
# Programs are built in parallel, so a launch ends once it has this many distinct routines.
_MOST_PERSISTENT_FUNCTIONS = 8
_MOST_PERSISTENT_ROUTINES = 256  # compiling a launch takes more than linear time in its calls
# With more work than this for each unit, a launch's cost is negligible: the kernel runs alone.
_LARGE_FLOPS = 12_000_000
_LARGE_BYTES = 110_000


@dataclass(frozen=True, eq=False)
class Phase:
    """Routines that do not depend on each other, and run together between two barriers."""

    routines: Sequence[Routine]
    large: bool = False

    @property
    def groups(self) -> int:
        return sum(routine.groups for routine in self.routines)

    @property
    def threads(self) -> int:
        return self.routines[0].threads

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for routine in self.routines for buffer in routine.pointers.names]


def schedule(
    kernels: Sequence[Kernel], traits: Traits, selector: Selector, group_limits: Mapping[int, int]
) -> list[Phase]:
    """`group_limits` has the largest work-group of some kernels, by their `origin`."""

    def phase(members: Sequence[Kernel], threads: int, large: bool = False) -> Phase:
        threads = min(threads, *(group_limits.get(kernel.origin, threads) for kernel in members))
        total = sum(map(_effort, members))
        shares = [max(traits.units * _effort(kernel) // total, 1) for kernel in members]
        routines = [
            selector.routine(kernel, replace(traits, threads=threads, units=units))
            for kernel, units in zip(members, shares, strict=True)
        ]
        return Phase(routines, large)

    if not traits.is_gpu:  # where a launch is cheap, and compiling a merged kernel is not
        return [phase([kernel], traits.threads) for kernel in kernels]
    phases = []
    for level in _levels(kernels):
        large = [kernel for kernel in level if _is_large(kernel, traits)]
        phases += [phase([kernel], min(traits.threads, 128), large=True) for kernel in large]
        small = [kernel for kernel in level if not _is_large(kernel, traits)]
        phases += [phase(siblings, traits.threads) for siblings in _batches(small, traits)]
    return phases


def group_into_launches(phases: Sequence[Phase], persistent: bool) -> list[list[Phase]]:
    """Group phases by launch. With `persistent`, consecutive small phases share one."""
    made: list[list[Phase]] = []
    functions: set[str] = set()
    calls = 0
    for phase in phases:
        names = {routine.name for routine in phase.routines}
        open_ended = persistent and made and not made[-1][-1].large and not phase.large
        known = names <= functions or len(functions) < _MOST_PERSISTENT_FUNCTIONS
        has_room = known and calls < _MOST_PERSISTENT_ROUTINES
        if open_ended and has_room and made[-1][-1].threads == phase.threads:
            made[-1].append(phase)
            functions |= names
            calls += len(phase.routines)
        else:
            made.append([phase])
            functions, calls = names, len(phase.routines)
    return made


def _levels(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Group the kernels by the earliest phase in which all that they read is ready."""
    ready: dict[Buffer, int] = defaultdict(int)
    levels: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        level = max((ready[buffer] for buffer in kernel.reads), default=0)
        levels[level].append(kernel)
        for buffer in kernel.writes:
            ready[buffer] = max(ready[buffer], level + 1)
    return [levels[level] for level in sorted(levels)]


def _batches(kernels: Sequence[Kernel], traits: Traits) -> Iterator[list[Kernel]]:
    # A routine may add one pointer to its kernel's, for a zero point's correction.
    most_pointers = min(_MOST_POINTERS, traits.offsets - _MOST_SIBLINGS)
    batch: list[Kernel] = []
    for kernel in sorted(kernels, key=_effort, reverse=True):
        pointers = sum(len(k.reads) + len(k.writes) for k in (*batch, kernel))
        if batch and (len(batch) == _MOST_SIBLINGS or pointers > most_pointers):
            yield batch
            batch = []
        batch.append(kernel)
    if batch:
        yield batch


def _effort(kernel: Kernel) -> int:
    """Estimate a kernel's time, in units of one multiply-add on the matrix units."""
    return kernel.flops * (1 if kernel.kind == "contract" else 24) + 100 * kernel.size


def _is_large(kernel: Kernel, traits: Traits) -> bool:
    touched = (*kernel.reads, *kernel.writes)
    moved = sum(buffer.nbytes for buffer in touched if buffer.data is None)
    return kernel.flops > _LARGE_FLOPS * traits.units or moved > _LARGE_BYTES * traits.units
