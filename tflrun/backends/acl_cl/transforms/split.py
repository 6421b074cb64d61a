"""Splits a long reduction of few rows into two kernels, since a row gets only one work-group."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tflrun.backends.acl_cl.backend import OpenCL
from tflrun.backends.acl_cl.traits import Traits
from tflrun.ir.kernel import Kernel, Segment
from tflrun.ir.long_reductions import (
    in_memory,
    in_two_stages,
    steps_are_adjacent,
    with_reductions,
)
from tflrun.ir.reduction import reductions
from tflrun.ir.types import ceil_div

# Below this many terms for each work-item, a second kernel costs more than it saves.
_LONG = 48


def split_long_reductions(segment: Segment, backend: OpenCL) -> Segment:
    traits = backend.device.traits
    return replace(segment, kernels=[part for k in segment.kernels for part in _split(k, traits)])


def _split(kernel: Kernel, traits: Traits) -> Iterator[Kernel]:
    outer = kernel.shape[: kernel.row_rank]
    rows, found = math.prod(outer), reductions(kernel.expressions)
    for reduction in found:
        # Rows that lie side by side in memory are best read eight at a time.
        together = 1 if steps_are_adjacent(reduction) else min(rows, 8)
        busy = ceil_div(rows, together)
        long = reduction.extent * together > _LONG * traits.threads
        if long and 2 * busy <= traits.units and not reduction.body.reduces:
            parts = min(traits.units // busy, reduction.extent // 32)
            partial, total = in_two_stages([reduction], outer, parts)
            yield replace(partial, nodes=kernel.nodes, origin=kernel.origin)
            if any(reduction in reductions([other.body]) for other in found):
                # A variance can be split too, once its mean is in memory.
                stored, total = in_memory(total, outer)
                yield replace(stored, nodes=kernel.nodes, origin=kernel.origin)
            yield from _split(with_reductions(kernel, {reduction: total[0]}), traits)
            return
    yield kernel
