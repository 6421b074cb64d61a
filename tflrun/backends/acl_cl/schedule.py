"""Groups kernels into phases.

A phase costs microseconds however little it does, so independent kernels share one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tflrun.backends.acl_cl.codegen.routine import Routine
from tflrun.backends.acl_cl.codegen.selection import Selector, takes_inlined_operand, takes_prologue
from tflrun.backends.acl_cl.executable import Loop
from tflrun.backends.acl_cl.inlined_operands import with_inlined_operands
from tflrun.backends.acl_cl.loops import runs
from tflrun.backends.acl_cl.prologues import (
    Prefaced,
    cascaded_layer,
    inlined_producer,
    with_prologues,
)
from tflrun.backends.acl_cl.traits import Traits
from tflrun.classes import dataclass
from tflrun.ir.attention import Attention
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.levels import levels

_MOST_POINTERS = 200  # of a phase, however many arguments the device allows
_MOST_SIBLINGS = 8
# With more work than this for each unit, a launch's cost is negligible: the kernel runs alone.
_LARGE_FLOPS = 12_000_000
_LARGE_BYTES = 110_000
_LARGE_THREADS = 128
_USUAL_KEYS = 1024  # that a mask leaves of a longer cache


@dataclass(frozen=True, eq=False)
class Phase:
    """Routines that do not depend on each other, and run together between two barriers."""

    routines: Sequence[Routine]
    large: bool = False
    loop: Loop | None = None  # of phases, which ends with this one

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(routine.name for routine in self.routines)

    @property
    def groups(self) -> int:
        return sum(routine.groups for routine in self.routines)

    @property
    def threads(self) -> int:
        return self.routines[0].threads

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for routine in self.routines for buffer in routine.buffers]


def schedule(
    segment: Segment, traits: Traits, selector: Selector, group_limits: Mapping[int, int]
) -> list[Phase]:
    """`group_limits` has the largest work-group of some kernels, by their `origin`."""
    phases: list[Phase] = []
    for blocks, repeats in runs(segment):
        made = [each for block in blocks for each in _phases(block, traits, selector, group_limits)]
        if repeats > 1 and made:
            made[-1] = replace(made[-1], loop=Loop(len(made), repeats))
        phases += made
    return phases


def _phases(
    block: Segment, traits: Traits, selector: Selector, group_limits: Mapping[int, int]
) -> Iterator[Phase]:
    def phase(members: Sequence[Kernel], threads: int, large: bool = False) -> Phase:
        threads = min(threads, *(group_limits.get(kernel.origin, threads) for kernel in members))
        total = sum(map(_effort, members))
        shares = [max(traits.units * _effort(kernel) // total, 1) for kernel in members]
        routines = [
            selector.routine(kernel, replace(traits, threads=threads, units=units))
            for kernel, units in zip(members, shares, strict=True)
        ]
        return Phase(routines, large)

    def is_usual(kernel: Kernel) -> bool:
        return kernel.origin not in group_limits and not _is_large(kernel, traits)

    def may_inline(kernel: Kernel) -> bool:
        if cascaded_layer(kernel) and _is_large(kernel, traits):
            return kernel.origin not in group_limits and takes_inlined_operand(kernel, for_large)
        return is_usual(kernel) and takes_inlined_operand(kernel, traits)

    kernels, for_large = block.kernels, replace(traits, threads=min(traits.threads, _LARGE_THREADS))
    if not traits.is_gpu:  # where a launch is cheap, and compiling a merged kernel is not
        yield from (phase([kernel], traits.threads) for kernel in kernels)
        return
    if traits.has_warps:
        kernels = with_prologues(
            block, traits.threads, lambda k: is_usual(k) and takes_prologue(k, traits)
        )
        kernels = with_inlined_operands(block, kernels, may_inline)
    by_level: dict[int, list[Kernel]] = defaultdict(list)
    for kernel, level in levels(kernels).items():
        by_level[level].append(kernel)
    for _, members in sorted(by_level.items()):
        plain = [k for k in members if not isinstance(k, Prefaced) or cascaded_layer(k)]
        large = [kernel for kernel in plain if _is_large(kernel, traits)]
        for kernel in large:
            yield phase([kernel], for_large.threads, large=True)
        small = [kernel for kernel in members if kernel not in large]
        yield from (phase(siblings, traits.threads) for siblings in _batches(small, traits))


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
    own = kernel.flops * (1 if kernel.kind in ("contract", "packed") else 24) + 100 * kernel.size
    return own + (_effort(producer) if (producer := inlined_producer(kernel)) else 0)


def _is_large(kernel: Kernel, traits: Traits) -> bool:
    if producer := cascaded_layer(kernel):
        return _is_large(producer, traits)
    # A cache is large, but a token writes only a window of it, and attention skips most of it.
    moved = sum(min(b.nbytes, kernel.size * b.dtype.itemsize) for b in kernel.writes)
    flops, core = kernel.flops, kernel.core
    if not isinstance(core, Attention):
        moved += sum(buffer.nbytes for buffer in kernel.reads if buffer.data is None)
    elif core.bias:
        flops = min(flops, flops * _USUAL_KEYS // core.k.shape[-2])
    return flops > _LARGE_FLOPS * traits.units or moved > _LARGE_BYTES * traits.units
