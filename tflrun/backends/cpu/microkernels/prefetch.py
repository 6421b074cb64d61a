"""The tiles that meet a panel each fetch a part of the next, so memory works while they do."""

import math
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import Frame
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.grid import Grid
from tflrun.backends.cpu.target import CACHE_LINE
from tflrun.ir.types import ceil_div

_MOST_PREFETCHING_TILES = 128  # with more tiles to a panel, waiting for it once is cheaper


class Ahead(NamedTuple):
    """The part of the next panel that a tile fetches: `share` bytes, in `lines`, with each step."""

    start: Value
    share: Value
    lines: int

    def after(self, code: Frame, steps: Offset) -> Value:
        done = code.binary("mul", self.share, code.settled(steps))
        return code.advanced(self.start, "i8", Offset(done))

    def fetch(self, code: Frame, pointer: Value) -> Value:
        """Returns where the next step's share starts."""
        for line in range(self.lines):
            code.prefetch(code.advanced(pointer, "i8", line * CACHE_LINE))
        return code.advanced(pointer, "i8", Offset(self.share))


def next_panel(code: Frame, grid: Grid, panel: Value, row: Offset, across: Offset) -> Ahead | None:
    w, depth, tiles = grid.core.w, grid.core.tile.depth, grid.tiles_to_a_panel
    resident = w.buffer.nbytes <= code.target.cache_bytes // 4
    if tiles == 1 or (resident and tiles > _MOST_PREFETCHING_TILES):
        return None
    steps = math.prod(w.shape[-6:-3]) // depth
    step_bytes = depth * math.prod(w.shape[-3:]) * w.dtype.itemsize
    lines = ceil_div(step_bytes, tiles * CACHE_LINE)
    first, end = code.operand(0), code.operand(1)
    sharing = code.binary("mul", code.binary("sub", end, first), grid.line)
    share = code.binary("udiv", code.binary("add", sharing, step_bytes - 1), sharing)
    share = code.intrinsic("umin", share, literal(lines * CACHE_LINE))
    turn = code.weighted_sum([(row, grid.line), (Offset(first), -grid.line), (across, 1)])
    before = code.binary("mul", code.binary("mul", share, steps), code.settled(turn))
    return Ahead(code.advanced(panel, "i8", Offset(before, steps * step_bytes)), share, lines)
