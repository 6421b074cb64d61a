"""Cuts a segment into basic blocks: the runs of kernels between its jumps.

Each block is itself a segment without jumps, so passes need not know about control flow.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from tflrun.ir.kernel import Jump, Kernel, Segment
from tflrun.ir.layout import Layout
from tflrun.ir.view import View


def basic_blocks(segment: Segment) -> list[Segment]:
    """Return one block more than there are jumps.

    A block's inputs are the buffers that are written outside it, and its outputs are those that it
    writes and that anything else touches.
    """
    if not segment.jumps:
        return [segment]
    runs = [segment.kernels[first:end] for first, end in pairwise(_bounds(segment))]
    written = [dict.fromkeys(b for kernel in run for b in kernel.writes) for run in runs]
    touched = [dict.fromkeys(b for k in run for b in (*k.reads, *k.writes)) for run in runs]
    writers = Counter(buffer for buffers in written for buffer in buffers)
    writers.update(target for jump in segment.jumps for target, _ in jump.moves)
    writers.update(segment.inputs)
    users = Counter(buffer for buffers in touched for buffer in buffers)
    users.update(buffer for jump in segment.jumps for buffer in jump.buffers)
    users.update(view.buffer for view in segment.outputs)
    return [
        Segment(
            [buffer for buffer in seen if writers[buffer] > (buffer in own)],
            [View(buffer, Layout.dense((buffer.size,))) for buffer in own if users[buffer] > 1],
            run,
            donated=segment.donated,
        )
        for run, own, seen in zip(runs, written, touched, strict=True)
    ]


def each_block(segment: Segment, rewrite: Callable[[Segment], Segment]) -> Segment:
    """Apply a pass to each basic block, and put the segment together again."""
    if not segment.jumps:
        return rewrite(segment)
    kernels: list[Kernel] = []
    jumps = []
    for block, jump in zip(basic_blocks(segment), (*segment.jumps, None), strict=True):
        kernels += rewrite(block).kernels
        if jump:
            jumps.append(replace(jump, position=len(kernels)))
    return replace(segment, kernels=kernels, jumps=jumps)


def loops(segment: Segment) -> Iterator[tuple[Jump, range]]:
    """Yield each backward jump, inner loops first, and the positions of the kernels it repeats."""
    bounds = _bounds(segment)
    for number, jump in enumerate(segment.jumps):
        if jump.distance <= 0:
            yield jump, range(bounds[number + jump.distance], jump.position)


def repeats(segment: Segment) -> list[int]:
    """Return how often each kernel runs. A branch or a loop of unknown length counts as once."""
    counts = [1] * len(segment.kernels)
    for jump, body in loops(segment):
        for position in body:
            counts[position] *= jump.repeats
    return counts


def _bounds(segment: Segment) -> list[int]:
    return [0, *(jump.position for jump in segment.jumps), len(segment.kernels)]
