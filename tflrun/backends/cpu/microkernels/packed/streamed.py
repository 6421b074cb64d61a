"""A packed product of few rows, which is bound by memory. The depth lies across the lanes.

for each vector of outputs, for each row:
    for each few outputs, for each vector of the depth: unpack weights, and dot them with x
    add up the lanes of each output's total, and run the epilogue
"""

from collections.abc import Sequence

from tflrun.backends.cpu.llvm.routine import Routine, element_of
from tflrun.backends.cpu.llvm.transposes import lane_sums
from tflrun.backends.cpu.llvm.writer import Offset, Value, literals
from tflrun.backends.cpu.microkernels.fields import WORD_BYTES
from tflrun.backends.cpu.microkernels.packed.writer import PackedWriter
from tflrun.backends.cpu.target import CACHE_LINE
from tflrun.ir.types import ceil_div
from tflrun.ir.view import View

_STREAMS = 2  # outputs whose weights are read side by side; more of them confuse the prefetchers
_CACHED_STREAMS = 4  # weights in the cache need no prefetching, so more can share each load of x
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
        zeros = self.zeros(element_of(self.core.dtype), lanes, self._streams)
        with code.loop(0, whole, zeros) as loop:
            word = code.weighted_sum([(loop.index, lanes)])
            self._prefetch(output, word, lanes)
            loop.carried = self._step(loop.carried, row, output, word, lanes)
        if not rest:
            return loop.carried
        # The last vector steps back, and x is cleared in the lanes that it repeats.
        self._prefetch(output, Offset(None, whole * lanes), rest)
        return self._step(loop.carried, row, output, Offset(None, self.words - lanes), rest)

    def _step(
        self, totals: Sequence[Value], row: Offset, output: Offset, word: Offset, fresh: int
    ) -> list[Value]:
        """Add one vector of the depth to each output's total. Only the last `fresh` lanes count."""
        code, core, lanes = self.code, self.core, totals[0].lanes

        def load(pointer: Value) -> Value:
            mask = literals((0,) * (lanes - fresh) + (-1,) * fresh)
            value = code.load(pointer, "i32", lanes)
            return value if fresh == lanes else code.binary("and", value, mask)

        x = self.row_of(core.x, row)
        planes = [load(self.plane(x, field, word)) for field in range(self.fields.per_container)]
        (start,) = self.zeros("i32", lanes, 1)
        if core.starts:
            start = load(code.advanced(self.row_of(core.starts, row), "i32", word))
        w, after = self.row_of(core.w, output), []
        for number, total in enumerate(totals):
            packed = code.load(
                code.advanced(w, "i32", word.plus(number * self.words)), "i32", lanes
            )
            steps = ([pair] for pair in zip(self.fields.unpack(code, packed), planes, strict=True))
            (sums,) = self.fields.accumulate(code, [start if core.scales else total], steps)
            if core.scales:
                scales = self._scales(core.scales, output.plus(number), word, lanes)
                sums = self.add_block(total, sums, scales)
            after.append(sums)
        return after

    def _scales(self, scales: View, output: Offset, word: Offset, lanes: int) -> Value:
        """Load the scale of each lane's block."""
        code, element, size = self.code, element_of(scales.dtype), self.block_words
        first = code.advanced(self.row_of(scales, output), element, code.divided(word, size))
        values = code.load(first, element, ceil_div(lanes, size))
        if values.lanes > 1:  # halves fit a narrower vector, whose shuffles are cheaper
            values = code.shuffle(values, [lane // size for lane in range(lanes)])
        return self.as_float(values)

    def _prefetch(self, output: Offset, word: Offset, words: int) -> None:
        """Fetch as many bytes as a step reads, from further on, in the order of their addresses."""
        code, core = self.code, self.core
        if core.cached:
            return
        ahead = self._streams * self.words + _PREFETCH_BYTES // WORD_BYTES
        at = code.weighted_sum([(word, self._streams)], ahead)
        start = code.advanced(self.row_of(core.w, output), "i32", at)
        for line in range(0, self._streams * words * WORD_BYTES, CACHE_LINE):
            code.prefetch(code.advanced(start, "i8", line), level=1)
        if core.scales:
            blocks, element = code.divided(at, self.block_words), element_of(core.scales.dtype)
            code.prefetch(code.advanced(self.row_of(core.scales, output), element, blocks), level=1)
