"""A packed product of few rows, which is bound by memory. The depth lies across the lanes.

for each vector of outputs, for each row:
    for each few outputs, for each vector of the depth: unpack weights, and dot them with x
    add up the lanes of each output's total, and run the epilogue
"""

from collections.abc import Sequence

from tflrun.backends.cpu.llvm.routine import Routine, element_of
from tflrun.backends.cpu.llvm.transposes import lane_sums
from tflrun.backends.cpu.llvm.writer import Offset, Value, literals
from tflrun.backends.cpu.microkernels.fields import WORD_BYTES, merge
from tflrun.backends.cpu.microkernels.packed.writer import PackedWriter
from tflrun.backends.cpu.target import CACHE_LINE
from tflrun.ir.view import View

_STREAMS = 2  # outputs whose weights are read side by side; more of them confuse the prefetchers
_CACHED_STREAMS = 4  # for weights in the cache, where it counts more that they share each load of x
_MERGED = 4  # vectors whose sums are added as integers, so that they share one scaling
_PREFETCH_BYTES = 8192  # ahead of the stream: the hardware's own prefetching stops at each page


class Streamed(PackedWriter):
    @property
    def _streams(self) -> int:
        return _CACHED_STREAMS if self.core.cached else _STREAMS

    def routine(self) -> Routine:
        code, element = self.code, element_of(self.core.dtype)
        widest = code.target.vector_bytes // WORD_BYTES
        rows, outputs, epilogue = self.tiled(1, max(widest, 8))
        lanes = min(widest, 1 << self.words.bit_length() - 1)
        spilled = code.stack(outputs.tile * lanes * WORD_BYTES)
        with code.each_column(outputs.tiles) as column, code.loop(0, rows.tiles) as row:
            first = outputs.position(code, column)
            with code.loop(0, outputs.tile // self._streams) as group:
                output = code.weighted_sum([(first, 1), (group.index, self._streams)])
                at = code.weighted_sum([(group.index, self._streams * lanes)])
                for number, total in enumerate(self._totals(row.index, output, lanes)):
                    code.store(code.advanced(spilled, element, at.plus(number * lanes)), total)
            places = (code.advanced(spilled, element, n * lanes) for n in range(outputs.tile))
            sums = lane_sums(code, [code.reload(place, element, lanes) for place in places])
            epilogue.finish(code, [rows.bind(code, row.index) | outputs.bind(code, column)], [sums])
        return self.finish("streamed", outputs.tiles, lanes, 2)

    def _totals(self, row: Offset, output: Offset, lanes: int) -> list[Value]:
        """Return a vector of partial sums for each of a few outputs."""
        code, (whole, rest) = self.code, divmod(self.words, lanes)
        totals = self.zeros(element_of(self.core.dtype), lanes, self._streams)
        merges = self.core.scales and self.core.bits < 8 and self.block_words % _MERGED == 0
        merged = whole // _MERGED * _MERGED if merges and code.target.is_avx else 0
        for first, end, vectors in ((0, merged, _MERGED), (merged, whole, 1)):
            if first < end:
                with code.loop(first // vectors, end // vectors, totals) as loop:
                    word = code.weighted_sum([(loop.index, vectors * lanes)])
                    loop.carried = self._step(loop.carried, row, output, word, lanes, vectors)
                totals = loop.carried
        if not rest:
            return totals
        # The last vector steps back, and x is cleared in the lanes that it repeats.
        return self._step(totals, row, output, Offset(None, self.words - lanes), rest)

    def _step(
        self,
        totals: Sequence[Value],
        row: Offset,
        output: Offset,
        word: Offset,
        fresh: int,
        vectors: int = 1,
    ) -> list[Value]:
        """Add some vectors of the depth to each output's total. Their last `fresh` lanes count."""
        code, core, lanes = self.code, self.core, totals[0].lanes

        def load(pointer: Value) -> Value:
            mask = literals((0,) * (lanes - fresh) + (-1,) * fresh)
            value = code.load(pointer, "i32", lanes)
            return value if fresh == lanes else code.binary("and", value, mask)

        x, w = self.row_of(core.x, row), self.row_of(core.w, output)
        sums: list[list[Value]] = [[] for _ in totals]
        for at in (word.plus(vector * lanes) for vector in range(vectors)):
            self._prefetch(output, at.plus(lanes - fresh), fresh)
            planes = [load(self.plane(x, field, at)) for field in range(self.fields.per_container)]
            starts = totals
            if core.starts:
                starts = [load(code.advanced(self.row_of(core.starts, row), "i32", at))] * len(sums)
            elif core.scales:
                starts = self.zeros("i32", lanes, len(sums))
            for number, start in enumerate(starts):
                place = code.advanced(w, "i32", at.plus(number * self.words))
                fields = self.fields.unpack(code, code.load(place, "i32", lanes))
                steps = ([pair] for pair in zip(fields, planes, strict=True))
                sums[number] += self.fields.accumulate(code, [start], steps)
        if not core.scales:
            return [total for (total,) in sums]
        # The word at which each lane's sum starts, in the order that merging leaves.
        words = [n % vectors * lanes + n // vectors * vectors for n in range(lanes)]
        return [
            self.add_block(
                total, merge(code, parts), self._scales(core.scales, output.plus(n), word, words)
            )
            for n, (total, parts) in enumerate(zip(totals, sums, strict=True))
        ]

    def _scales(self, scales: View, output: Offset, first: Offset, words: Sequence[int]) -> Value:
        """Load the scale of each word's block. The words count from `first`."""
        code, element, size = self.code, element_of(scales.dtype), self.block_words
        start = code.advanced(self.row_of(scales, output), element, code.divided(first, size))
        values = code.load(start, element, max(words) // size + 1)
        if values.lanes > 1:  # halves fit a narrower vector, whose shuffles are cheaper
            values = code.shuffle(values, [word // size for word in words])
        return self.as_float(values)

    def _prefetch(self, output: Offset, word: Offset, words: int) -> None:
        """Fetch as many bytes as a step reads, from further on, in the order of their addresses."""
        code, core = self.code, self.core
        ahead = self._streams * self.words + _PREFETCH_BYTES // WORD_BYTES
        at = code.weighted_sum([(word, self._streams)], ahead)
        start = code.advanced(self.row_of(core.w, output), "i32", at)
        for line in range(0, self._streams * words * WORD_BYTES, CACHE_LINE):
            code.prefetch(code.advanced(start, "i8", line), level=1)
        if core.scales:
            blocks, element = code.divided(at, self.block_words), element_of(core.scales.dtype)
            code.prefetch(code.advanced(self.row_of(core.scales, output), element, blocks), level=1)
