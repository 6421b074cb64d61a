"""Gives each draft its routine. Networks repeat their layers, and each is written only once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tflrun.backends.cpu.fingerprint import fingerprint
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.microkernels.amx import write_amx
from tflrun.backends.cpu.microkernels.contract import write_contract
from tflrun.backends.cpu.microkernels.maps import write_map
from tflrun.backends.cpu.microkernels.window import write_window
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.drafts import Draft
from tflrun.backends.cpu.transforms.operands import Product
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment


def routines_for(
    drafts: Iterable[Draft], target: Target, module: ModuleBuilder
) -> Iterator[Routine]:
    written: dict[tuple[str, str], tuple[Routine, list[Buffer]]] = {}
    for draft in drafts:
        digest, buffers = fingerprint(Segment((), (), [draft.kernel]))
        if known := written.get((digest, draft.label)):
            routine, instead = known[0], dict(zip(known[1], buffers, strict=True))
            pointers = [(instead.get(buffer, buffer), at) for buffer, at in routine.pointers]
            yield replace(routine, kernel=routine.kernel.with_buffers(instead), pointers=pointers)
        else:
            routine = _write(draft, target)
            module.add(routine.body, routine.declarations)
            written[digest, draft.label] = routine, buffers
            yield routine


def _write(draft: Draft, target: Target) -> Routine:
    core = draft.kernel.core
    if isinstance(core, Product):
        write = write_amx if core.tile.strip else write_contract
    else:
        write = write_window if core else write_map
    return write(draft.kernel, target, draft.label)
