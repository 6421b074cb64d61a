"""What the two routines for attention share.

Both work on one tile of a group's rows at a time, visit only the keys between the tile's `first`
and `last`, and read keys and values where they lie. The tile's results pass through scratch
memory, [rows, width], to the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tflrun.backends.cpu.llvm.arithmetic import first_if_beyond
from tflrun.backends.cpu.llvm.elementary import exp_of_negative
from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.legalize import legal
from tflrun.backends.cpu.llvm.routine import Axis, Frame, Routine, tile_count
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.backends.cpu.microkernels.epilogue import Epilogue
from tflrun.backends.cpu.target import Target
from tflrun.ir.attention import Attention
from tflrun.ir.expr import Expr, variable
from tflrun.ir.functions import tanh
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import fitted, hint
from tflrun.ir.types import FLOAT32, ceil_div
from tflrun.ir.view import View

FLOAT_BYTES = 4
MASKED = literal(-math.inf, "float")
LOWEST = literal(-3.4028234663852886e38, "float")  # as a row's top, it keeps exp(MASKED - top) at 0


class AttentionWriter:
    """Writes a routine whose columns are the tiles. A subclass computes one, in `tile`."""

    label: str

    def __init__(self, kernel: Kernel, target: Target, rows: int, lanes: int) -> None:
        assert isinstance(kernel.core, Attention)
        self.kernel, self.core, self.code = kernel, kernel.core, Frame(target)
        self.lanes, (self.keys, self.depth) = lanes, self.core.k.shape[-2:]
        *groups, count, self.width = kernel.shape
        self.groups = [Axis(number, extent) for number, extent in enumerate(groups)]
        self.rows = Axis(len(groups), count, fitted(rows, count))
        self.results = self.floats(rows * self.width)
        self._place: list[Offset] = []  # the tile's group, and then its first row

    def tile(self) -> None:
        raise NotImplementedError

    def routine(self) -> Routine:
        code, kernel, rank = self.code, self.kernel, len(self.kernel.shape)
        width = Axis(rank - 1, self.width, min(self.lanes, self.width))
        rows = Axis(rank - 2, self.rows.extent)
        epilogue = Epilogue(kernel, [Axis(rank, 1), rows, width], FLOAT32, sums=False)
        tiles = tile_count([*self.groups, self.rows])
        with code.each_column(tiles) as column:
            bound = code.unravel(code.divided(column, self.rows.tiles), self.groups)
            first = self.rows.position(code, code.divided(column, self.rows.tiles, "urem"))
            self._place = [*(bound.get(axis.name, Offset()) for axis in self.groups), first]
            self.tile()
            with code.loop(0, self.rows.tile) as row, code.loop(0, width.tiles) as vector:
                parts = [(row.index, self.width), (width.position(code, vector.index), 1)]
                total = code.reload(self.at(self.results, parts), "float", width.tile)
                bound[rows.name] = code.weighted_sum([(first, 1), (row.index, 1)])
                epilogue.finish(code, [bound | width.bind(code, vector.index)], [total])
        cycles = hint(kernel.size) * hint(self.core.depth) / self.lanes
        return code.finish(kernel, self.label, [], tiles, cycles)

    def floats(self, count: int) -> Value:
        return self.code.scratch(count * FLOAT_BYTES)

    def at(self, start: Value, parts: Sequence[tuple[Offset, int]], constant: int = 0) -> Value:
        return self.code.advanced(start, "float", self.code.weighted_sum(parts, constant))

    def of_group(self, view: View) -> Value:
        """Point to the tile's keys or values."""
        return self._pointer(view, self._place[:-1])

    def of_rows(self, view: View) -> Value:
        """Point to the tile's first row of an operand that has rows."""
        return self._pointer(view, self._place)

    def visited(self, step: int) -> tuple[Value, Value]:
        """Return the range of steps of `step` keys that the tile must visit. It is never empty."""
        code, core = self.code, self.core
        if not core.first or not core.last:
            return literal(0), code.number(ceil_div(self.keys, step))
        bounds = []
        for view, combine in ((core.first, "smin"), (core.last, "smax")):
            start, stride = self.of_rows(view), view.layout.strides[-1]
            with code.loop(0, self.rows.tile if stride else 1, [code.load(start, "i32")]) as row:
                bound = code.load(self.at(start, [(row.index, stride)]), "i32")
                row.carried = [code.intrinsic(combine, row.carried[0], bound)]
            bounds.append(code.binary("udiv", code.convert("zext", row.carried[0], "i64"), step))
        return bounds[0], code.binary("add", code.intrinsic("umax", *bounds), 1)

    def score(self, product: Value, bias: Value | None) -> Value:
        """Cap a scaled product, and add its bias. A masked score is -inf for any product."""
        code, cap = self.code, self.core.cap
        if cap:
            product = self._apply(lambda x: tanh(x) * cap, product)
        if bias is None:
            return product
        seen = code.binary("fcmp une", bias, MASKED)
        return code.select(seen, code.binary("fadd", product, bias), MASKED)

    def larger(self, score: Value, top: Value) -> Value:
        """Skip NaN, which reaches the result through its own share."""
        return first_if_beyond(self.code, "max", score, top)

    def share(self, score: Value, top: Value) -> Value:
        return self._apply(exp_of_negative, self.code.binary("fsub", score, top))

    def number(self, value: float) -> Value:
        return self.code.splat(literal(FLOAT32.type(value), "float"), self.lanes)

    def _apply(self, formula: Callable[[Expr], Expr], value: Value) -> Value:
        x = variable("x", FLOAT32)
        return Emitter(self.code, value.lanes, {}, {x: value}).value(legal([formula(x)])[0])

    def _pointer(self, view: View, place: Sequence[Offset]) -> Value:
        parts = zip(place, view.layout.strides, strict=False)
        return self.code.pointer(view.buffer, self.code.weighted_sum(parts, view.layout.offset))
