"""Cuts a segment with counted loops into straight runs of kernels, for the scheduler.

A loop's jump copies each variable's new value over its old one, which would cost a phase. Instead
the body is repeated in pairs, and the second of a pair has the two buffers swapped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tflrun.ir.blocks import basic_blocks
from tflrun.ir.buffer import Buffer
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import Jump, Kernel, Segment, Store
from tflrun.ir.layout import Layout
from tflrun.ir.view import View, load


class Run(NamedTuple):
    """Basic blocks that run in order, `repeats` times."""

    blocks: Sequence[Segment]
    repeats: int = 1


def runs(segment: Segment) -> Iterator[Run]:
    """The only jumps must be those of `control.counted_loop`, and none within another's body."""
    for block, jump in zip(basic_blocks(segment), (*segment.jumps, None), strict=True):
        if jump is None or jump.distance:
            yield Run([block])
            continue
        copies = replace(block, kernels=[_copy(*move, block.kernels[-1]) for move in jump.moves])
        if len({source for _, source in jump.moves}) < len(jump.moves):
            yield Run([block, copies], jump.repeats)
            continue
        if jump.repeats > 1:
            yield Run([block, _swapped(block, jump)], jump.repeats // 2)
        if jump.repeats % 2:
            yield Run([block, copies])


def _copy(target: Buffer, source: Buffer, like: Kernel) -> Kernel:
    (at,) = coordinates((source.size,))
    store = Store(target, at, load(source, at))
    return Kernel((source.size,), (store,), None, like.nodes, origin=like.origin)


def _swapped(body: Segment, jump: Jump) -> Segment:
    other = dict(jump.moves) | {source: target for target, source in jump.moves}
    return replace(
        body,
        outputs=[*body.outputs, *(View(b, Layout.dense((b.size,))) for b in other)],
        kernels=[kernel.with_buffers(other) for kernel in body.kernels],
    )
