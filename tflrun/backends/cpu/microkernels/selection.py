"""Selects the microkernel for each kernel. Layers that a network repeats are emitted only once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from tflrun.backends.cpu.fingerprint import have_same_routine
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.microkernels.balance import write_balance, write_measure
from tflrun.backends.cpu.microkernels.contract import write_contract
from tflrun.backends.cpu.microkernels.maps import write_map
from tflrun.backends.cpu.microkernels.pack import is_plain_packing, write_packing
from tflrun.backends.cpu.microkernels.sparse import write_sparse
from tflrun.backends.cpu.microkernels.window import write_window
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.backends.cpu.transforms.paired import Balance, Measure
from tflrun.ir.kernel import Kernel


def routines_for(
    kernels: Iterable[Kernel], target: Target, module: ModuleBuilder, is_setup: bool = False
) -> Iterator[Routine]:
    """Yield each kernel's routine, after handing its code to `module` to be compiled."""
    written: dict[Hashable, list[tuple[Kernel, Routine]]] = defaultdict(list)
    for kernel in kernels:
        similar = written[kernel.label, kernel.shape, tuple([b.size for b in kernel.reads])]
        # Packing that happens in every run gets a routine of its own, which can join a cascade.
        if is_setup and is_plain_packing(kernel):
            routine = write_packing(kernel, target, kernel.label)
        elif isinstance(kernel.core, Balance | Measure):
            write = write_balance if isinstance(kernel.core, Balance) else write_measure
            routine = write(kernel, target, kernel.label)
        elif reused := _reuse(similar, kernel):
            routine = reused
        else:
            routine = _write(kernel, target)
            similar.append((kernel, routine))
        module.add(routine.body, routine.declarations)
        yield routine


def _reuse(candidates: Iterable[tuple[Kernel, Routine]], kernel: Kernel) -> Routine | None:
    """Return the routine of a kernel that differs only in its buffers, bound to this one's."""
    for earlier, routine in candidates:
        if have_same_routine(earlier, kernel):
            instead = dict(zip(earlier.structure.buffers, kernel.structure.buffers, strict=True))
            if routine.kernel.shape != kernel.shape:  # its axes were merged
                kernel = routine.kernel.with_buffers(instead)
            pointers = [(instead.get(buffer, buffer), at) for buffer, at in routine.pointers]
            return replace(routine, kernel=kernel, pointers=pointers)
    return None


def _write(kernel: Kernel, target: Target) -> Routine:
    if kernel.kind == "sequential":
        from tflrun.backends.cpu.microkernels.sequential import write_sequential

        return write_sequential(kernel, target, kernel.kind)
    if kernel.kind == "packed":
        from tflrun.backends.cpu.microkernels.packed import write_packed

        return write_packed(kernel, target)
    if kernel.kind == "attention":
        from tflrun.backends.cpu.microkernels.attention import write_attention

        return write_attention(kernel, target)
    core = kernel.core
    if isinstance(core, Product) and core.tile.strip:
        from tflrun.backends.cpu.microkernels.amx import write_amx

        return write_amx(kernel, target, kernel.label or kernel.kind)
    if isinstance(core, Product):
        write = write_sparse if core.tile.chunk else write_contract
    else:
        write = write_window if core else write_map
    return write(kernel, target, kernel.label or kernel.kind)
