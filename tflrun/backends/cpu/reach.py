"""Finds the part of a buffer that each row of a routine reads or writes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tflrun.backends.cpu.llvm.access import family
from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.ir.buffer import Buffer
from tflrun.ir.index import Index, coordinate, coordinates
from tflrun.ir.kernel import Contract, Window


class Reach(NamedTuple):
    """For each row of a routine, the range of a buffer that it touches. Both are sorted."""

    first: Sequence[int]
    end: Sequence[int]


def reach(routine: Routine, buffer: Buffer) -> Reach | None:
    """Bound the addresses that each row touches, or return None if they are not affine in it."""
    axes, at = routine.row_axes, coordinates(routine.kernel.shape)
    if routine.rows < 2 or not axes or routine.kernel.is_one_row:
        return None
    firsts, ends = [], []
    families = defaultdict(list)
    for address in _addresses(routine, buffer):
        families[family(address)].append(address)
    for alike in families.values():
        address = min(alike, key=lambda each: each.offset)
        spread = max(each.offset for each in alike) - address.offset
        start, low, high = np.zeros((), np.int64), address.low, address.high + spread
        for axis in axes:
            if (stride := address.stride(at[axis.number])) is None:
                return None
            last = axis.extent - axis.tile  # where the last tile starts
            positions = np.minimum(np.arange(0, axis.extent, axis.tile), last)
            start = np.add.outer(start, stride * positions)
            # Within one row, the axis spans a tile instead of its whole extent.
            low, high = low - min(stride * last, 0), high - max(stride * last, 0)
        firsts.append(start.ravel() + low)
        ends.append(start.ravel() + high + 1)
    if not firsts:
        return None
    first = np.minimum.accumulate(reduce(np.minimum, firsts)[::-1])[::-1]
    end = np.maximum.accumulate(reduce(np.maximum, ends))
    # Few of the rows are ever looked up, so views cost less than lists would.
    return Reach(*(np.minimum(np.maximum(each, 0), buffer.size).data for each in (first, end)))


def _addresses(routine: Routine, buffer: Buffer) -> Iterator[Index]:
    kernel, core = routine.kernel, routine.kernel.core
    if buffer in kernel.writes:
        yield from (store.address for store in kernel.stores if store.buffer is buffer)
        return
    yield from (load.address for load in kernel.loads if load.payload is buffer)
    if isinstance(core, Contract | Window) and core.x.buffer is buffer:
        *leading, y, x, _ = coordinates(kernel.shape)
        y, x = (
            core.sliding.source(axis, index, coordinate(f"tap{axis}", core.sliding.size[axis]))
            for axis, index in enumerate((y, x))
        )
        if x.low < 0 or x.high >= core.x.shape[-2]:
            x = coordinate("column", core.x.shape[-2])  # padding reads nothing of other lines
        yield core.x.layout.address([*leading, y, x, coordinate("channel", core.x.shape[-1])])
