"""Attention for the few rows of a decoder's step, with the lanes along whatever is contiguous.

    for each 4 keys: dot them with each row of q
    for each row: add the bias, find the top, and turn the scores into shares
    for each 4 columns of v, or 4 vectors of them: sum the values times each row's shares

Keys are visited a vector at a time. The last vector steps back, and masks the keys that it repeats.
"""

import math
from collections.abc import Callable, Sequence

from tflrun.backends.cpu.llvm.routine import Axis
from tflrun.backends.cpu.llvm.transposes import QUAD, lane_sums
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, literals
from tflrun.backends.cpu.microkernels.attention.writer import (
    FLOAT_BYTES,
    LOWEST,
    MASKED,
    AttentionWriter,
)
from tflrun.backends.cpu.target import Target
from tflrun.ir.attention import Attention
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import divides, hint, is_free
from tflrun.ir.types import ceil_div

_MOST_ROWS, _MOST_IN_TILE = 8, 4
_PREFETCHED_KEYS = 16  # ahead of those that are being scored
_PREFETCHED_COLUMNS = 8  # of v. With the keys last, each is too short a run for the hardware


class FewRows(AttentionWriter):
    label = "attention of few rows"

    @staticmethod
    def suits(kernel: Kernel, target: Target) -> bool:
        core, lanes = kernel.core, _lanes(kernel, target)
        assert isinstance(core, Attention)
        contiguous = core.q.layout.strides[-1] == core.k.layout.strides[-1] == 1
        contiguous &= 1 in core.v.layout.strides[-2:]
        few = not is_free(rows := kernel.shape[-2]) and rows <= _MOST_ROWS
        return contiguous and few and QUAD <= lanes <= core.k.shape[-2]

    def __init__(self, kernel: Kernel, target: Target) -> None:
        *groups, rows, _ = kernel.shape
        # A single group is split, so that two threads have work.
        tiles = max(ceil_div(rows, _MOST_IN_TILE), 2 // hint(math.prod(groups)))
        super().__init__(kernel, target, ceil_div(rows, tiles), _lanes(kernel, target))
        self.vectors = Axis(0, self.keys, self.lanes)
        self.padded = self.vectors.tiles * self.lanes
        self.products = self.floats(self.rows.tile * self.keys)  # [row, key]
        self.shares = self.floats(self.rows.tile * self.padded)  # [row, vector, lane]
        self.seen = self.floats(self.padded)  # all bits set where any row sees the key

    def tile(self) -> None:
        first, end = self.visited(self.lanes)
        self._multiply_keys(first, end)
        factors = self._to_shares(first, end, self._score(first, end))
        by_keys = self.core.v.layout.strides[-2] == 1
        (self._mix_along_keys if by_keys else self._mix_along_width)(first, end, factors)

    def _each_row(self, start: Value, stride: int, at: Offset) -> list[Value]:
        return [self.at(start, [(at, 1)], row * stride) for row in range(self.rows.tile)]

    def _zeros(self, count: int) -> list[Value]:
        return [self.number(0)] * (count * self.rows.tile)

    def _add_products(
        self, sums: Sequence[Value], rows: Sequence[Value], others: Sequence[Value]
    ) -> list[Value]:
        """Add each of `rows` times each of `others` to the sums, which are listed by row."""
        pairs = ((row, other) for row in rows for other in others)
        return [self.code.intrinsic("fmuladd", *p, s) for p, s in zip(pairs, sums, strict=True)]

    def _quad_sums(self, sums: Sequence[Value]) -> list[Value]:
        return [lane_sums(self.code, sums[n : n + QUAD]) for n in range(0, len(sums), QUAD)]

    def _multiply_keys(self, first: Value, end: Value) -> None:
        code, core, quads = self.code, self.core, Axis(0, self.keys, QUAD)
        first, end = (code.binary("mul", bound, self.lanes // QUAD) for bound in (first, end))
        stride = core.k.layout.strides[-2]
        with code.loop(first, code.intrinsic("umin", end, code.number(quads.tiles))) as quad:
            key = quads.position(code, quad.index)
            with code.loop(0, self.depth // self.lanes, self._zeros(QUAD)) as loop:
                at = code.weighted_sum([(loop.index, self.lanes)])
                q = self._each_row(self.of_rows(core.q), core.q.layout.strides[-2], at)
                start = self.at(self.of_group(core.k), [(key, stride), (at, 1)])
                k = [code.advanced(start, "float", n * stride) for n in range(QUAD)]
                for pointer in k:
                    code.prefetch(code.advanced(pointer, "float", _PREFETCHED_KEYS * stride))
                q, k = ([code.load(p, "float", self.lanes) for p in each] for each in (q, k))
                loop.carried = self._add_products(loop.carried, q, k)
            places = self._each_row(self.products, self.keys, key)
            for place, sums in zip(places, self._quad_sums(loop.carried), strict=True):
                code.store(place, sums)

    def _score(self, first: Value, end: Value) -> list[Value]:
        """Store the scores in `shares`, and return each row's top."""
        code, bias, lanes = self.code, self.core.bias, self.lanes
        with code.loop(first, end, [code.splat(LOWEST, lanes)] * self.rows.tile) as loop:
            key, at = (
                self.vectors.position(code, loop.index),
                code.weighted_sum([(loop.index, lanes)]),
            )
            biases = self._zeros(1)
            if bias:
                rows = self._each_row(self.of_rows(bias), bias.layout.strides[-2], key)
                biases = [code.load(row, "float", lanes) for row in rows]
            if not divides(lanes, self.keys):
                repeated = code.binary("sub", code.materialize(at), code.materialize(key))
                new = code.binary(
                    "icmp uge",
                    literals(tuple(range(lanes))),
                    code.convert("trunc", repeated, "i32"),
                )
                biases = [code.select(new, each, MASKED) for each in biases]
            seen, tops = code.splat(literal(0, "i1"), lanes), []
            places = zip(
                self._each_row(self.products, self.keys, key),
                self._each_row(self.shares, self.padded, at),
                strict=True,
            )
            for (source, target), each, top in zip(places, biases, loop.carried, strict=True):
                product = code.reload(source, "float", lanes)
                score = self.score(code.binary("fmul", product, self.number(self.core.scale)), each)
                code.store(target, score)
                seen = code.binary("or", seen, code.binary("fcmp une", each, MASKED))
                tops.append(self.larger(score, top))
            code.store(self.at(self.seen, [(at, 1)]), code.convert("sext", seen, "i32"))
            loop.carried = tops
        return [self._across_lanes(self.larger, top) for top in loop.carried]

    def _to_shares(self, first: Value, end: Value, tops: Sequence[Value]) -> list[Value]:
        """Exponentiate the scores, and return the reciprocal of each row's sum."""
        code = self.code

        def add(a: Value, b: Value) -> Value:
            return code.binary("fadd", a, b)

        with code.loop(first, end, self._zeros(1)) as loop:
            at = code.weighted_sum([(loop.index, self.lanes)])
            places = self._each_row(self.shares, self.padded, at)
            shares = list(
                map(self.share, [code.reload(p, "float", self.lanes) for p in places], tops)
            )
            for place, share in zip(places, shares, strict=True):
                code.store(place, share)
            loop.carried = list(map(add, loop.carried, shares))
        totals = (self._across_lanes(add, total) for total in loop.carried)
        return [code.binary("fdiv", literal(1, "float"), total) for total in totals]

    def _across_lanes(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        while half := value.lanes // 2:
            value = combine(*(self.code.shuffle(value, range(at, at + half)) for at in (0, half)))
        return value

    def _mixed(
        self, sums: Sequence[Value], at: Offset, lanes: int, values: Sequence[Value]
    ) -> list[Value]:
        """Add `lanes` keys' values times their shares. A stale NaN must not meet its share of 0."""
        code = self.code
        seen = code.reload(self.at(self.seen, [(at, 1)]), "i32", lanes)
        shares = [
            code.reload(p, "float", lanes) for p in self._each_row(self.shares, self.padded, at)
        ]
        bits = [code.binary("and", code.load(v, "i32", self.lanes), seen) for v in values]
        return self._add_products(sums, shares, [code.convert("bitcast", v, "float") for v in bits])

    def _mix_along_keys(self, first: Value, end: Value, factors: Sequence[Value]) -> None:
        code, stride = self.code, self.core.v.layout.strides[-1]
        with code.loop(0, self.width // QUAD) as quad:
            column = code.weighted_sum([(quad.index, QUAD)])
            with code.loop(first, end, self._zeros(QUAD)) as loop:
                key = self.vectors.position(code, loop.index)
                start = self.at(self.of_group(self.core.v), [(column, stride), (key, 1)])
                values = [code.advanced(start, "float", n * stride) for n in range(QUAD)]
                for pointer in values:
                    code.prefetch(code.advanced(pointer, "float", _PREFETCHED_COLUMNS * stride))
                at = code.weighted_sum([(loop.index, self.lanes)])
                loop.carried = self._mixed(loop.carried, at, self.lanes, values)
            places = self._each_row(self.results, self.width, column)
            for place, sums, factor in zip(
                places, self._quad_sums(loop.carried), factors, strict=True
            ):
                code.store(place, code.binary("fmul", sums, factor))

    def _mix_along_width(self, first: Value, end: Value, factors: Sequence[Value]) -> None:
        code, lanes, stride = self.code, self.lanes, self.core.v.layout.strides[-2]
        columns = Axis(0, self.width, min(QUAD * lanes, self.width))
        starts = range(0, columns.tile, lanes)
        with code.loop(0, columns.tiles) as tile:
            column = columns.position(code, tile.index)
            with code.loop(first, end, self._zeros(len(starts))) as vector:
                key = self.vectors.position(code, vector.index)
                with code.loop(0, lanes, vector.carried) as lane:
                    parts = [(column, 1), (key, stride), (lane.index, stride)]
                    values = [self.at(self.of_group(self.core.v), parts, at) for at in starts]
                    at = code.weighted_sum([(vector.index, lanes), (lane.index, 1)])
                    lane.carried = self._mixed(lane.carried, at, 1, values)
                vector.carried = lane.carried
            sums = iter(vector.carried)
            for row, factor in zip(
                self._each_row(self.results, self.width, column), factors, strict=True
            ):
                for start in starts:
                    code.store(
                        code.advanced(row, "float", start), code.binary("fmul", next(sums), factor)
                    )


def _lanes(kernel: Kernel, target: Target) -> int:
    """Return the widest vector that divides both the depth and the width."""
    assert isinstance(kernel.core, Attention)
    return math.gcd(target.vector_bytes // FLOAT_BYTES, kernel.core.k.shape[-1], kernel.shape[-1])
