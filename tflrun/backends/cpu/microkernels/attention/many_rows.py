"""Attention with a row in each lane, as an encoder or a decoder's prefill has enough of them.

Elements of k and v are then broadcast, so their layout does not matter, and the softmax needs no
shuffles. It is *online*: when a chunk of keys raises a row's top, the sums so far are scaled down.

    transpose the tile's q
    for each chunk of keys:
        for each 4 keys: score them, and list those that any row sees
        turn the listed scores into shares
        for each 4 columns of v: add the listed keys' values, times their shares
    divide by the sum of the shares, and transpose back
"""

from collections.abc import Sequence
from itertools import product, repeat

from tflrun.backends.cpu.llvm import access
from tflrun.backends.cpu.llvm.routine import Axis
from tflrun.backends.cpu.llvm.transposes import QUAD, as_rows, load_columns
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, literals
from tflrun.backends.cpu.microkernels.attention.writer import (
    FLOAT_BYTES,
    LOWEST,
    MASKED,
    AttentionWriter,
)
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import divides, equals, hint, is_free
from tflrun.ir.types import ceil_div, round_up
from tflrun.ir.view import View

_MOST_CHUNK_KEYS = 128
_PREFETCHED_KEYS = 8  # ahead of those that are being scored


class ManyRows(AttentionWriter):
    """Scratch memory holds *lines*, each with one float for every row of the tile."""

    label = "attention"

    def __init__(self, kernel: Kernel, target: Target) -> None:
        lanes, rows = target.vector_bytes // FLOAT_BYTES, hint(kernel.shape[-2])

        def cost(vectors: int) -> float:  # fewer vectors need more loads for each product
            return round_up(rows, vectors * lanes) * (1 + 0.25 / vectors**2)

        self.vectors = min(range(1, 5 if target.registers == 32 else 4), key=cost)
        super().__init__(kernel, target, self.vectors * lanes, lanes)
        self.columns = Axis(0, self.width, QUAD)
        # A chunk's scores stay in L1 while they meet one column of v after another.
        fitting = target.l1_bytes * 2 // 3 // (self.vectors * target.vector_bytes)
        self.chunk_keys = min(fitting // QUAD * QUAD, _MOST_CHUNK_KEYS)
        lines = (self.depth, self.chunk_keys, self.columns.tiles * QUAD, 1, 1)
        self.q, self.scores, self.sums, self.tops, self.totals = (
            self.floats(count * self.vectors * lanes) for count in lines
        )
        self.listed = self.code.scratch(8 * self.chunk_keys)  # the position of each key in `scores`

    def tile(self) -> None:
        code, steps, zeros = self.code, self.chunk_keys // QUAD, [self.number(0)] * self.vectors
        self._transpose_q()
        self._store(self.tops, Offset(), [code.splat(LOWEST, self.lanes)] * self.vectors)
        self._store(self.totals, Offset(), zeros)
        with code.loop(0, self.columns.tiles * QUAD) as column:
            self._store(self.sums, column.index, zeros)
        first, end = self.visited(QUAD)
        visits = code.binary("add", code.binary("sub", end, first), steps - 1)
        with code.loop(0, code.binary("udiv", visits, steps)) as chunk:
            start = code.materialize(code.weighted_sum([(Offset(first), 1), (chunk.index, steps)]))
            stop = code.intrinsic("umin", code.binary("add", start, steps), end)
            with code.loop(start, stop, [literal(0), *self._line(self.tops, Offset())]) as quad:
                quad.carried = self._score_keys(quad.index, *quad.carried)
            count, *tops = quad.carried
            with code.loop(0, code.intrinsic("umin", count, literal(1)), may_be_empty=True):
                self._mix(count, self._to_shares(count, tops))
        self._transpose_results()

    def _line(self, start: Value, line: Offset) -> list[Value]:
        return [self.code.reload(at, "float", self.lanes) for at in self._places(start, line)]

    def _store(self, start: Value, line: Offset, vectors: Sequence[Value]) -> None:
        for at, vector in zip(self._places(start, line), vectors, strict=True):
            self.code.store(at, vector)

    def _places(self, start: Value, line: Offset) -> list[Value]:
        size = self.vectors * self.lanes
        return [self.at(start, [(line, size)], at) for at in range(0, size, self.lanes)]

    def _columns(self, view: View, first: Offset) -> list[Sequence[Value]]:
        """Load four columns of the tile's rows, as lines. Spare lanes repeat the last row."""
        code, (down, across) = self.code, view.layout.strides[-2:]
        start, by_vector = self.at(self.of_rows(view), [(first, across)]), []
        columns = [code.advanced(start, "float", number * across) for number in range(QUAD)]
        for lane in range(0, self.vectors * self.lanes, self.lanes):
            numbers = tuple(min(lane + n, self.rows.tile - 1) for n in range(self.lanes))
            rows = tuple(number * down for number in numbers)
            if equals(down, 0):
                by_vector.append([code.splat(code.load(at, "float"), self.lanes) for at in columns])
            elif equals(across, 1):
                pointers = [code.advanced(start, "float", row) for row in rows]
                by_vector.append(load_columns(code, pointers, "float"))
            else:
                steps = (
                    code.binary("mul", literals(numbers), down) if is_free(down) else literals(rows)
                )
                by_vector.append([access.gather(code, at, "float", steps, None) for at in columns])
        return list(zip(*by_vector, strict=True))

    def _transpose_q(self) -> None:
        code, depth, scale = self.code, Axis(0, self.depth, QUAD), self.number(self.core.scale)
        with code.loop(0, depth.tiles) as quad:
            first = depth.position(code, quad.index)
            for number, line in enumerate(self._columns(self.core.q, first)):
                self._store(
                    self.q, first.plus(number), [code.binary("fmul", q, scale) for q in line]
                )

    def _add_products(
        self, sums: Sequence[Value], line: Sequence[Value], scalars: Value, stride: int
    ) -> list[Value]:
        """Add a line times each of four scalars to four lines of sums."""
        code, before, after = self.code, iter(sums), []
        for number in range(QUAD):
            scalar = code.load(code.advanced(scalars, "float", number * stride), "float")
            after += [code.intrinsic("fmuladd", vector, scalar, next(before)) for vector in line]
        return after

    def _prefetch(self, view: View, first: Offset, level: int) -> None:
        """Fetch four keys or values. With other heads between them, the hardware would not."""
        (down, across), extent = view.layout.strides[-2:], hint(view.shape[-1])
        if equals(across, 1):
            for key, column in product(range(QUAD), range(0, extent, CACHE_LINE // FLOAT_BYTES)):
                start = self.at(self.of_group(view), [(first.plus(key), down)], column)
                self.code.prefetch(start, level)

    def _score_keys(self, quad: Offset, count: Value, *tops: Value) -> list[Value]:
        """Score four keys, and return the new length of the list, and the new tops."""
        code, core, (down, across) = self.code, self.core, self.core.k.layout.strides[-2:]
        first = Axis(0, self.keys, QUAD).position(code, quad)
        self._prefetch(core.k, first.plus(_PREFETCHED_KEYS), level=1)
        self._prefetch(core.v, first, level=2)
        with code.loop(0, self.depth, [self.number(0)] * (QUAD * self.vectors)) as loop:
            k = self.at(self.of_group(core.k), [(first, down), (loop.index, across)])
            loop.carried = self._add_products(loop.carried, self._line(self.q, loop.index), k, down)
        biases = self._columns(core.bias, first) if core.bias else None
        for number in range(QUAD):
            key, seen = code.materialize(first.plus(number)), literal(1, "i1")
            scores = loop.carried[number * self.vectors :][: self.vectors]
            scores = list(map(self.score, scores, biases[number] if biases else repeat(None)))
            if biases:
                largest = biases[number][0]
                for bias in biases[number][1:]:
                    largest = code.select(code.binary("fcmp une", bias, MASKED), bias, largest)
                seen = access.any_lane(code, code.binary("fcmp une", largest, MASKED))
            if not divides(QUAD, self.keys):
                # The last four step back, over keys that are listed already.
                new = code.materialize(code.weighted_sum([(quad, QUAD)]))
                seen = code.binary("and", seen, code.binary("icmp uge", key, new))
            self._store(self.scores, Offset(count), scores)
            code.store(code.advanced(self.listed, "i64", Offset(count)), key)
            count = code.binary("add", count, code.convert("zext", seen, "i64"))
            tops = tuple(map(self.larger, scores, tops))
        return [count, *tops]

    def _to_shares(self, count: Value, tops: Sequence[Value]) -> list[Value]:
        """Exponentiate the listed scores, and return the factors for the sums so far."""
        code = self.code
        factors = list(map(self.share, self._line(self.tops, Offset()), tops))
        self._store(self.tops, Offset(), tops)
        with code.loop(0, count, [self.number(0)] * self.vectors) as key:
            shares = list(map(self.share, self._line(self.scores, key.index), tops))
            self._store(self.scores, key.index, shares)
            key.carried = [
                code.binary("fadd", *pair) for pair in zip(key.carried, shares, strict=True)
            ]
        terms = zip(self._line(self.totals, Offset()), factors, key.carried, strict=True)
        self._store(self.totals, Offset(), [code.intrinsic("fmuladd", *term) for term in terms])
        return factors

    def _mix(self, count: Value, factors: Sequence[Value]) -> None:
        code, (down, across) = self.code, self.core.v.layout.strides[-2:]
        with code.loop(0, self.columns.tiles) as quad:
            first = self.columns.position(code, quad.index)
            with code.loop(0, count, [self.number(0)] * (QUAD * self.vectors)) as loop:
                key = code.reload(code.advanced(self.listed, "i64", loop.index), "i64", 1)
                v = self.at(self.of_group(self.core.v), [(first, across), (Offset(key), down)])
                shares = self._line(self.scores, loop.index)
                loop.carried = self._add_products(loop.carried, shares, v, across)
            for number in range(QUAD):
                line = code.weighted_sum([(quad.index, QUAD)], number)
                added = loop.carried[number * self.vectors :]
                terms = zip(self._line(self.sums, line), factors, added, strict=False)
                self._store(self.sums, line, [code.intrinsic("fmuladd", *term) for term in terms])

    def _transpose_results(self) -> None:
        code, size = self.code, self.vectors * self.lanes
        with code.loop(0, ceil_div(self.rows.tile, self.lanes)) as vector:
            lane = (vector.index, self.lanes)
            total = code.reload(self.at(self.totals, [lane]), "float", self.lanes)
            factor = code.binary("fdiv", self.number(1), total)
            with code.loop(0, self.columns.tiles) as quad:
                places = (
                    self.at(self.sums, [lane, (quad.index, QUAD * size)], n * size)
                    for n in range(QUAD)
                )
                sums = [
                    code.binary("fmul", code.reload(at, "float", self.lanes), factor)
                    for at in places
                ]
                first = self.columns.position(code, quad.index)
                start = self.at(self.results, [(vector.index, self.lanes * self.width), (first, 1)])
                for number, row in enumerate(as_rows(code, sums)):
                    code.store(code.advanced(start, "float", number * self.width), row)
