"""Turns a segment into a blueprint. Only a start with a cold cache imports it.

There are four phases, and these are their modules:

    prepare    Each core gets operands in the form that it reads, from kernels that are plain maps.
               drafts, operands, window_operands; dots, tiling
               Some are rearranged first: depth, few_outputs, kept_terms, unpacked,
               winograd (schemes, outliers)
    write      Each kernel becomes a routine in LLVM IR.
               selection picks maps (lanes), contract or amx (grid, prefetch), or window. They stand
               on epilogue, emitter, access, arithmetic, routine and writer; after legalize, with
               elementary, integers and native
    schedule   Routines become tasks for the threads: schedule, chains
    link       Buffers get their places, and the IR is compiled: link
"""

from collections.abc import Sequence

from tflrun.backends.cpu.chains import arrange
from tflrun.backends.cpu.executable import Blueprint, Variant
from tflrun.backends.cpu.link import Linker
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.microkernels.selection import routines_for
from tflrun.backends.cpu.schedule import alone
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.drafts import Drafts
from tflrun.backends.cpu.transforms.few_outputs import pixels_to_a_vector, with_pixels_as_outputs
from tflrun.backends.cpu.transforms.few_rows import as_reduction, is_better_unpacked
from tflrun.backends.cpu.transforms.operands import as_product
from tflrun.backends.cpu.transforms.repeated_terms import with_repeated_term_kept
from tflrun.backends.cpu.transforms.split_depth import in_passes
from tflrun.backends.cpu.transforms.window_operands import prepare_window
from tflrun.backends.cpu.transforms.winograd import add_winograd, choose_schemes
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment, Window


def compile_segment(
    segment: Segment,
    buffers: Sequence[Buffer],
    target: Target,
    threads: int,
    variant: Variant = Variant.FAST,
) -> Blueprint:
    """`buffers` are the segment's, as `fingerprint` orders them."""
    outputs = [view.buffer for view in segment.outputs]
    with ModuleBuilder(target, threads) as module:
        drafts = _prepare(segment, target, variant).needed_for(outputs)
        origins = dict(
            zip(routines_for(drafts, target, module), (d.origin for d in drafts), strict=True)
        )
        setup, routines = _by_when(list(origins), segment)
        kept = [*outputs, *(buffer for routine in setup for buffer in routine.kernel.writes)]
        stages = arrange(routines, kept, target, threads)
        linker = Linker(buffers, len(segment.inputs) + len(outputs), target, threads, module)
        return linker.link([alone(routine, threads) for routine in setup], stages, origins)


def _prepare(segment: Segment, target: Target, variant: Variant) -> Drafts:
    winograd = variant in (Variant.FAST, Variant.CHECKED)
    drafts = Drafts()
    for drafts.origin, kernel in enumerate(segment.kernels):
        if kernel.kind == "reduce":
            drafts.add(kernel.kind, with_repeated_term_kept(kernel, drafts))
        elif kernel.core is None:
            drafts.add(kernel.kind, kernel)
        elif isinstance(kernel.core, Window):
            drafts.add(kernel.kind, prepare_window(kernel, drafts))
        elif is_better_unpacked(kernel):
            drafts.add("dot", as_reduction(kernel))
        elif variant is not Variant.DIRECT and (pixels := pixels_to_a_vector(kernel, target)) > 1:
            wide = with_pixels_as_outputs(kernel, pixels, drafts)
            drafts.add(f"{pixels} pixels", as_product(wide, drafts, target))
        elif winograd and (schemes := choose_schemes(kernel, target)):
            add_winograd(kernel, schemes, drafts, target, checked=variant is Variant.CHECKED)
        else:
            for part in in_passes(kernel, target):
                drafts.add(kernel.kind, as_product(part, drafts, target))
    return drafts


def _by_when(routines: Sequence[Routine], segment: Segment) -> tuple[list[Routine], list[Routine]]:
    """Those that depend only on constants and need to run once, and the others."""
    changing = {*segment.inputs, *(view.buffer for view in segment.outputs)}
    once, always = [], []
    for routine in routines:
        kernel = routine.kernel
        if changing.isdisjoint([*kernel.reads, *kernel.writes]):
            once.append(routine)
        else:
            always.append(routine)
            changing.update(kernel.writes)
    return once, always
