"""Prefetches the next panel of weights, and the streams of a call. Each tile fetches a share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import STREAMS, Frame
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.grid import Grid
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.ir.sizes import hint
from tflrun.ir.types import ceil_div

_MOST_PREFETCHING_TILES = 128  # with more tiles to a panel, one stall costs less than this


class Prefetch(NamedTuple):
    """A tile's part of what comes next. Each step fetches `share` bytes, in `lines` lines."""

    start: Value
    share: Value
    lines: int

    def after(self, code: Frame, steps: Offset) -> Value:
        """Return where the share starts once `steps` steps are done."""
        done = code.binary("mul", self.share, code.materialize(steps))
        return code.advanced(self.start, "i8", Offset(done))

    def fetch(self, code: Frame, pointer: Value) -> Value:
        """Prefetch one step's share, and return where the next one starts."""
        for line in range(self.lines):
            code.prefetch(code.advanced(pointer, "i8", line * CACHE_LINE))
        return code.advanced(pointer, "i8", Offset(self.share))


def is_worth_prefetching(grid: Grid, target: Target) -> bool:
    """Whether a layer's tiles should prefetch its weights."""
    if target.compact:
        return False
    resident = hint(grid.core.w.buffer.nbytes) <= target.cache_bytes // 4
    tiles = hint(grid.tiles_to_a_panel)
    return tiles > 1 and not (resident and tiles > _MOST_PREFETCHING_TILES)


def next_panel(
    code: Frame, grid: Grid, panel: Value, row: Offset, across: Offset
) -> Prefetch | None:
    """Plan a tile's prefetches, or return None if they would not pay."""
    w, depth, tiles = grid.core.w, grid.core.tile.depth, hint(grid.tiles_to_a_panel)
    if not is_worth_prefetching(grid, code.target):
        return None
    steps = math.prod(w.shape[-6:-3]) // depth
    step_bytes = depth * math.prod(w.shape[-3:]) * w.dtype.itemsize
    lines = ceil_div(step_bytes, tiles * CACHE_LINE)
    first, end = code.operand(0), code.operand(1)
    sharing = code.binary("mul", code.binary("sub", end, first), grid.line)
    share = code.binary("udiv", code.binary("add", sharing, step_bytes - 1), sharing)
    share = code.intrinsic("umin", share, literal(lines * CACHE_LINE))
    tile = code.weighted_sum([(row, grid.line), (Offset(first), -grid.line), (across, 1)])
    before = code.binary("mul", code.binary("mul", share, steps), code.materialize(tile))
    return Prefetch(code.advanced(panel, "i8", Offset(before, steps * step_bytes)), share, lines)


def next_of_streams(code: Frame, steps: int) -> list[Prefetch]:
    """Plan a tile's part of each of the call's streams, for a hot loop of this many steps.

    A burst of prefetches waits for memory, so only what exceeds a line a step is fetched at once.
    """
    planned = []
    for number in range(STREAMS if code.streaming_tiles else 0):
        ends = code.stream(number)
        first, end = (code.reload(pointer, "i64", 1) for pointer in ends)
        size = code.binary("sub", end, first)
        code.store(ends[0], end)
        code.store(ends[1], code.binary("add", end, size))
        share = code.binary("udiv", code.binary("add", size, steps - 1), steps)
        share = code.intrinsic("umin", share, literal(CACHE_LINE))
        planned.append(Prefetch(code.convert("inttoptr", first, "ptr"), share, lines=1))
        excess = code.binary("add", first, steps * CACHE_LINE)
        with code.when(code.binary("icmp ult", excess, end)), code.loop(0, 2, [excess]) as line:
            code.prefetch(code.convert("inttoptr", line.carried[0], "ptr"))
            line.carried = [code.binary("add", line.carried[0], CACHE_LINE)]
            line.again = code.binary("icmp ult", line.carried[0], end)
    return planned


def fetch_all(
    code: Frame, prefetches: Sequence[Prefetch], pointers: Sequence[Value]
) -> list[Value]:
    """Make one step of each prefetch, and return where the next ones start."""
    return [each.fetch(code, at) for each, at in zip(prefetches, pointers, strict=True)]
