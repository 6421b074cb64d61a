"""Generates a segment's binary.

    passes     Give each kernel the form that its microkernel needs: transforms/
    emit       Write each kernel as a routine in LLVM IR: microkernels/, on top of llvm/
    schedule   Cut routines into tasks for the threads, and group them into phases
    link       Place the buffers in memory, and write the table of calls

Kernels that depend only on constants are the *setup*. They run once, to pack the weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tflrun.backends.base import RunPasses
from tflrun.backends.cpu.cascades import arrange
from tflrun.backends.cpu.executable import FIRST_BUFFER, Binary, OpenLoop, PackedWeight
from tflrun.backends.cpu.fingerprint import kernel_fingerprint
from tflrun.backends.cpu.link import Linker
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.lookahead import with_lookahead
from tflrun.backends.cpu.microkernels.selection import routines_for
from tflrun.backends.cpu.schedule import alone
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.backends.cpu.transforms.rewriter import Context
from tflrun.backends.cpu.widths import choose_widths
from tflrun.backends.weights import content_key
from tflrun.cache import cache_key
from tflrun.ir.attention import Attention
from tflrun.ir.blocks import basic_blocks, loops, repeats
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Contract, Kernel, Segment
from tflrun.ir.packed import PackedProduct
from tflrun.ir.sizes import hint, is_free


def generate(
    segment: Segment, run_passes: RunPasses, context: Context, cells: Mapping[Buffer, int]
) -> tuple[Binary, str]:
    """Return the binary and its LLVM IR. `cells` are those of the segment's own buffers."""
    with ModuleBuilder(context.target, context.threads) as module:
        binary = _without_code(segment, run_passes, context, cells, module)
        return binary._replace(code=module.finish()), module.source


def _without_code(
    segment: Segment,
    run_passes: RunPasses,
    context: Context,
    cells: Mapping[Buffer, int],
    module: ModuleBuilder,
) -> Binary:
    """Hand the routines to `module`, and return the rest of the binary.

    LLVM is still at work when it returns, which hides the time that freeing its kernels takes.
    """
    target, threads = context.target, context.threads
    setup, blocks = _optimized_blocks(segment, run_passes, context)
    kernels = [kernel for block in blocks for kernel in block.kernels]
    everything = [*setup, *kernels]
    # The setup gives LLVM the least to do, so it comes while LLVM is busy with the rest.
    routines = list(routines_for(kernels, target, module))
    routines[:0] = routines_for(setup, target, module, is_setup=True)
    packed = _packed_weights(setup, kernels, cells, target)
    origins = {routine: k.origin for routine, k in zip(routines, everything, strict=True)}
    ports = [*segment.inputs, *(view.buffer for view in segment.outputs)]
    bound = {b: cells[b] for b in cells if b.data is not None} | {b: cells[b] for b in ports}
    bound |= {buffer: weight.cell for buffer, weight in packed.items()}
    first_slot = FIRST_BUFFER + len(cells) + len(packed)
    first_routine = first_slot + len({b for k in kernels for b in k.writes if is_free(b.size)})
    linker = Linker(bound, first_slot, first_routine, origins, target, threads, module)
    setup_phases, setup_bytes = linker.link([[alone(r, threads) for r in routines[: len(setup)]]])
    remaining, arranged = iter(routines[len(setup) :]), []
    for block in blocks:
        own = list(islice(remaining, len(block.kernels)))
        kept = [*(view.buffer for view in block.outputs), *block.inputs, *packed]
        widths = choose_widths(own, context)
        if segment.sizes or target.compact:  # a cascade's bands need exact shapes, and take time
            arranged.append([alone(routine, threads, widths[routine]) for routine in own])
        else:
            grouped = arrange(own, kept, target, threads, widths)
            arranged.append([with_lookahead(phase, target) for phase in grouped])
    phases, arena_bytes = linker.link(arranged, segment.jumps)
    return Binary(
        b"",
        first_routine,
        len(module),
        linker.table,
        linker.literals,
        arena_bytes,
        phases,
        setup_bytes,
        setup_phases,
        tuple(packed.values()),
        {cells[buffer]: packings for buffer, packings in context.packings.items()},
        {cells[b]: b.nbytes for b in _streamed(kernels) if b in cells and b.data is not None},
        tuple(_open_loops(segment, linker)),
        linker.free_layout(segment.sizes, segment.outputs) if segment.sizes else None,
        any(map(_multiplies_floats, segment.kernels)),
    )


def _optimized_blocks(
    segment: Segment, run_passes: RunPasses, context: Context
) -> tuple[list[Kernel], list[Segment]]:
    """Run the passes on each basic block. Return the setup, and the blocks without it."""
    setup, blocks, first = [], [], 0
    for block in basic_blocks(segment):
        # A copy that one block has recoded may be stale, or never made, when another one runs.
        passed = run_passes(block, replace(context, recoded={}, prepared={}, duplicates={}))
        numbered = [kernel.tagged(kernel.label, first + kernel.origin) for kernel in passed.kernels]
        constant, rest = _split_off_setup(replace(passed, kernels=numbered, sizes=segment.sizes))
        setup += constant
        blocks.append(replace(passed, kernels=rest))
        first += len(block.kernels)
    return setup, blocks


def _multiplies_floats(kernel: Kernel) -> bool:
    """Intel's cores are very slow to multiply a subnormal float."""
    return isinstance(kernel.core, Contract | Attention) and kernel.core.dtype.kind == "f"


def _streamed(kernels: Sequence[Kernel]) -> Iterator[Buffer]:
    for core in (kernel.core for kernel in kernels):
        if isinstance(core, PackedProduct):
            yield from (view.buffer for view in (core.w, core.scales) if view)


def _open_loops(segment: Segment, linker: Linker) -> Iterator[OpenLoop]:
    counts = repeats(segment)
    for jump, body in loops(segment):
        if jump.watch:
            work = hint(sum(segment.kernels[at].work * counts[at] for at in body))
            yield linker.open_loop(jump, jump.watch, work)


def _split_off_setup(segment: Segment) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels that depend only on constants, and the others.

    Programs share what the setup writes, so no run may write any part of it. The constant part of a
    concatenation therefore stays out of the setup.
    """
    changing = {*segment.inputs, *(view.buffer for view in segment.outputs), FLAG_WORDS}
    if segment.sizes:
        changing.update(
            b for kernel in segment.kernels if kernel.has_free_sizes for b in kernel.writes
        )
    while True:
        setup, rest, known = [], [], len(changing)
        for kernel in segment.kernels:
            if changing.isdisjoint(kernel.reads) and changing.isdisjoint(kernel.writes):
                setup.append(kernel)
            else:
                rest.append(kernel)
                changing.update(kernel.writes)
        if len(changing) == known:
            return setup, rest


class _Recipe(NamedTuple):
    digest: str = ""
    constants: tuple[int, ...] = ()  # cells
    kernels: frozenset[int] = frozenset()  # positions in the setup


def _packed_weights(
    setup: Sequence[Kernel], kernels: Sequence[Kernel], cells: Mapping[Buffer, int], target: Target
) -> dict[Buffer, PackedWeight]:
    """Describe each buffer that the setup writes and runs read, by all that goes into it."""
    recipes: dict[Buffer, _Recipe] = {}
    for position, kernel in enumerate(setup):
        digest, buffers = kernel_fingerprint(kernel)
        parts, steps = [digest, target.family], {position}
        constants: list[int] = []
        for buffer in buffers:  # also those that it writes, which earlier kernels may write too
            if buffer.data is None:
                earlier = recipes.get(buffer, _Recipe())
                parts.append(earlier.digest)
                constants += earlier.constants
                steps |= earlier.kernels
            elif buffer in cells:
                constants.append(cells[buffer])
            else:
                parts.append(content_key(buffer.data))
        for number, buffer in enumerate(kernel.writes):
            # A constant that is reached twice counts once, and the digest says where it recurs.
            distinct = list(dict.fromkeys(constants))
            pattern = repr((number, [distinct.index(cell) for cell in constants]))
            recipes[buffer] = _Recipe(cache_key(*parts, pattern), tuple(distinct), frozenset(steps))
    read = dict.fromkeys(b for kernel in kernels for b in kernel.reads if b in recipes)
    first = FIRST_BUFFER + len(cells)
    return {
        buffer: PackedWeight(
            cell, buffer.nbytes, *recipes[buffer][:2], tuple(recipes[buffer].kernels)
        )
        for cell, buffer in enumerate(read, first)
    }
