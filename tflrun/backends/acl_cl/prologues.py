"""Moves small kernels into the kernels that read them, where each work-group repeats them.

A barrier across the device takes longer than a token's norm or quantization does. So where the
readers have few rows, each of their work-groups computes such a kernel for itself, into local
memory. The window that a token adds to a cache is written by all that read it, with the same
bytes.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from tflrun.classes import cached_property, dataclass
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.levels import levels
from tflrun.ir.reduction import STEP, reductions
from tflrun.ir.types import FLOAT32, INT32

FEW_ROWS = 8
_MOST_KERNELS = 4
_MOST_LOCAL_BYTES = 20 << 10
_MOST_LOADS = 64  # elements for each work-item
_MOST_REDUCTIONS = 8  # of a kernel; each takes some scratch memory


@dataclass(frozen=True, eq=False)
class Prefaced(Kernel):
    """A kernel with a prologue: independent kernels that run first, in each work-group."""

    prologue: tuple[Kernel, ...] = ()
    local: tuple[Buffer, ...] = ()  # those of their results that no other kernel reads from memory
    # Whether the prologue is instead the one producer of x, which the template computes in parts.
    is_inlined: bool = False

    @staticmethod
    def of(
        kernel: Kernel, prologue: Sequence[Kernel], local: Sequence[Buffer], inlined: bool = False
    ) -> Prefaced:
        own = (kernel.shape, kernel.stores, kernel.core, kernel.nodes, kernel.label, kernel.origin)
        return Prefaced(*own, tuple(prologue), tuple(local), inlined)

    @cached_property
    def reads(self) -> list[Buffer]:
        own = Kernel(self.shape, self.stores, self.core).reads
        reads = [*own, *(buffer for kernel in self.prologue for buffer in kernel.reads)]
        return [buffer for buffer in dict.fromkeys(reads) if buffer not in self.local]

    @cached_property
    def writes(self) -> list[Buffer]:
        writes = (store.buffer for kernel in (self, *self.prologue) for store in kernel.stores)
        return [buffer for buffer in dict.fromkeys(writes) if buffer not in self.local]


def inlined_producer(kernel: Kernel) -> Kernel | None:
    """Return the kernel that this one computes in place of loading its x, if it has one."""
    return kernel.prologue[0] if isinstance(kernel, Prefaced) and kernel.is_inlined else None


def cascaded_layer(kernel: Kernel) -> Kernel | None:
    """Return the contraction that a window computes band by band, if it is a cascade."""
    return inlined_producer(kernel) if kernel.kind == "window" else None


def rows_of(kernel: Kernel) -> int:
    return math.prod(kernel.shape[: kernel.row_rank])


def fits_registers(kernel: Kernel, longest: int) -> bool:
    """Return whether each reduction runs along the row that is stored, of at most this length."""
    columns, found = kernel.size // rows_of(kernel), reductions(kernel.expressions)
    alike = all(r.extent == columns and r.dtype in (FLOAT32, INT32) for r in found)
    return alike and columns <= longest and len(found) <= _MOST_REDUCTIONS


def with_prologues(block: Segment, threads: int, takes: Callable[[Kernel], bool]) -> list[Kernel]:
    """Return a basic block's kernels. `takes` says whether one's template can have a prologue."""
    level = levels(block.kernels)
    writers = Counter(buffer for kernel in block.kernels for buffer in kernel.writes)
    readers: dict[Buffer, list[Kernel]] = defaultdict(list)
    for kernel in block.kernels:
        for buffer in kernel.reads:
            readers[buffer].append(kernel)
    kept = {*block.inputs, *(view.buffer for view in block.outputs)}
    prologues: dict[Kernel, list[Kernel]] = defaultdict(list)

    def has_room(host: Kernel, guest: Kernel) -> bool:
        guests = [*prologues[host], guest]
        local = sum(b.nbytes for k in guests for b in k.writes if b not in kept)
        return len(guests) <= _MOST_KERNELS and local <= _MOST_LOCAL_BYTES

    moved = set()
    for kernel in block.kernels:
        if kernel.core or any(writers[buffer] > 1 for buffer in kernel.writes):
            continue
        hosts = list(dict.fromkeys(k for buffer in kernel.writes for k in readers[buffer]))
        if set(kernel.writes) <= set(block.donated):
            hosts = hosts[:1]  # the other readers come after it
        elif not kept.isdisjoint(kernel.writes):
            continue
        # A kernel that is ready earlier than its readers need it costs them no barrier.
        suits = all(
            level[k] == level[kernel] + 1 and takes(k) and has_room(k, kernel) for k in hosts
        )
        if hosts and suits and _is_small(kernel, threads):
            moved.add(kernel)
            for host in hosts:
                prologues[host].append(kernel)

    def prefaced(kernel: Kernel) -> Kernel:
        if not (prologue := prologues[kernel]):
            return kernel
        local = [buffer for k in prologue for buffer in k.writes if buffer not in kept]
        return Prefaced.of(kernel, prologue, local)

    return [prefaced(kernel) for kernel in block.kernels if kernel not in moved]


def _is_small(kernel: Kernel, threads: int) -> bool:
    # A row stays in registers, so its reductions and its stores share their loads.
    reduced = sum(STEP in load.variables for load in kernel.loads)
    loads = kernel.size * max(reduced, len(kernel.loads) - reduced, 2)
    return (
        rows_of(kernel) <= FEW_ROWS
        and loads <= _MOST_LOADS * threads
        and fits_registers(kernel, kernel.size)
    )
