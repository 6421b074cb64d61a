"""Gives each kernel its routine. Networks repeat their layers, and each is written only once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from tflrun.backends.cpu.fingerprint import kernel_fingerprint
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.microkernels.amx import write_amx
from tflrun.backends.cpu.microkernels.contract import write_contract
from tflrun.backends.cpu.microkernels.maps import write_map
from tflrun.backends.cpu.microkernels.pack import is_plain_packing, write_packing
from tflrun.backends.cpu.microkernels.window import write_window
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel


def routines_for(
    kernels: Iterable[Kernel], target: Target, module: ModuleBuilder
) -> Iterator[Routine]:
    """Yield each kernel's routine, after handing its code to `module` to be compiled."""
    written: dict[Hashable, list[_Written]] = defaultdict(list)
    constants: set[Buffer] = set()  # those that are computed from other constants
    for kernel in kernels:
        if is_constant := all(b.data is not None or b in constants for b in kernel.reads):
            constants.update(kernel.writes)
        this = _Written(kernel)
        similar = written[kernel.label, kernel.shape, tuple([b.size for b in kernel.reads])]
        # Packing that happens in every run gets a routine of its own, which can be chained.
        if is_constant and is_plain_packing(kernel):
            routine = write_packing(kernel, target, kernel.label)
        elif same := next((w for w in similar if w.fingerprint[0] == this.fingerprint[0]), None):
            routine = same.routine_for(this)
        else:
            routine = this.routine = _write(kernel, target)
            similar.append(this)
        module.add(routine.body, routine.declarations)
        yield routine


class _Written:
    """A kernel and its routine. Only a kernel that has look-alikes needs its fingerprint."""

    routine: Routine

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @property
    def fingerprint(self) -> tuple[str, list[Buffer]]:
        return kernel_fingerprint(self.kernel)

    def routine_for(self, other: "_Written") -> Routine:
        """Return the routine, bound to the buffers of another kernel with this fingerprint."""
        routine, kernel = self.routine, other.kernel
        instead = dict(zip(self.fingerprint[1], other.fingerprint[1], strict=True))
        if routine.kernel.shape != kernel.shape:  # its axes were merged
            kernel = routine.kernel.with_buffers(instead)
        pointers = [(instead.get(buffer, buffer), at) for buffer, at in routine.pointers]
        return replace(routine, kernel=kernel, pointers=pointers)


def _write(kernel: Kernel, target: Target) -> Routine:
    core = kernel.core
    if isinstance(core, Product):
        write = write_amx if core.tile.strip else write_contract
    else:
        write = write_window if core else write_map
    return write(kernel, target, kernel.label or kernel.kind)
