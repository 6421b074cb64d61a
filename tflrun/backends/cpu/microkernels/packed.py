"""Writes the routines for products that read their weights in place, one output's after another's.

Few rows are bound by memory. Their routine *streams* the weights, with the depth across the lanes:

    for each vector of outputs, for each row:
        for each few outputs, for each vector of the depth: unpack weights, and dot them with x
        add up the lanes of each output's total, and run the epilogue

More rows repay a transposition. Their routine *stages* a panel, with the outputs across the lanes:

    for each panel: transpose and unpack its weights into scratch memory, which stays in the cache
        for each tile of rows: dot the panel with each row's x, and run the epilogue
"""

from collections.abc import Iterator, Sequence

from tflrun.backends.cpu.llvm import access
from tflrun.backends.cpu.llvm.arithmetic import convert
from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.routine import Axis, Frame, Routine, element_of
from tflrun.backends.cpu.llvm.transposes import QUAD, lane_sums, load_columns
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, literals
from tflrun.backends.cpu.microkernels.epilogue import Epilogue
from tflrun.backends.cpu.microkernels.fields import WORD_BYTES, Factors, Fields
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.backends.cpu.transforms.packed_operands import InPlace
from tflrun.ir.expr import variable
from tflrun.ir.kernel import Kernel
from tflrun.ir.packed import from_half_bits
from tflrun.ir.sizes import fitted, hint
from tflrun.ir.types import FLOAT16, FLOAT32, INT16, ceil_div
from tflrun.ir.view import View

_STREAMS = 2  # outputs whose weights are read side by side; more of them confuse the prefetchers
_PREFETCH_BYTES = 2048  # ahead of the stream: the hardware's own prefetching stops at each page
_PANEL_VECTORS = 2


def write_packed(kernel: Kernel, target: Target) -> Routine:
    assert isinstance(kernel.core, InPlace)
    return (_Streamed if kernel.core.streamed else _Staged)(kernel, kernel.core, target).routine()


class _Product:
    """What both routines share. Positions along the depth count words of packed weights."""

    def __init__(self, kernel: Kernel, core: InPlace, target: Target) -> None:
        self.kernel, self.core, self.code = kernel, core, Frame(target)
        self.fields = Fields.of(core.bits, target)
        self.words = core.w.shape[1] // WORD_BYTES  # in a row
        self.block_words = self.words // max(core.blocks, 1)

    def tiled(self, rows: int, outputs: int) -> tuple[Axis, Axis, Epilogue]:
        shape, rank = self.kernel.shape, len(self.kernel.shape)
        down = Axis(rank - 2, shape[-2], fitted(rows, shape[-2]))
        across = Axis(rank - 1, shape[-1], outputs)
        axes = [Axis(rank, 1), down, across]
        return down, across, Epilogue(self.kernel, axes, self.core.dtype, sums=False)

    def row_of(self, view: View, row: Offset) -> Value:
        at = self.code.weighted_sum([(row, view.shape[1])], view.layout.offset)
        return self.code.pointer(view.buffer, at)

    def plane(self, x: Value, field: int, word: Offset) -> Value:
        """Point to the elements of a row of x that meet one field of a word."""
        return self.code.advanced(x, "i32", word.plus(field * self.words))

    def zeros(self, element: str, lanes: int, count: int) -> list[Value]:
        return [self.code.splat(literal(0, element), lanes)] * count

    def as_float(self, scales: Value) -> Value:
        if scales.element == "float":
            return scales
        if self.code.target.family != "plain":
            return convert(self.code, scales, FLOAT16, FLOAT32)
        bits = variable("bits", INT16)
        return Emitter(self.code, scales.lanes, {}, {bits: scales}).value(from_half_bits(bits))

    def add_block(self, total: Value, block: Value, scale: Value) -> Value:
        block = self.code.convert("sitofp", block, "float")
        return self.code.intrinsic("fmuladd", block, scale, total)

    def finish(self, label: str, columns: int, lanes: int, dot_cycles: float) -> Routine:
        dots = hint(self.kernel.size) * self.words * self.fields.per_container / lanes
        weight_bytes = sum(view.buffer.nbytes for view in (self.core.w, self.core.scales) if view)
        label = f"int{self.core.bits} {label}"
        return self.code.finish(self.kernel, label, [], columns, dots * dot_cycles, weight_bytes)


class _Streamed(_Product):
    def routine(self) -> Routine:
        code, element = self.code, element_of(self.core.dtype)
        widest = code.target.vector_bytes // WORD_BYTES
        rows, outputs, epilogue = self.tiled(1, max(widest, 8))
        lanes = min(widest, 1 << self.words.bit_length() - 1)
        spilled = code.stack(outputs.tile * lanes * WORD_BYTES)
        with code.each_column(outputs.tiles) as column, code.loop(0, rows.tiles) as row:
            first = outputs.position(code, column)
            with code.loop(0, outputs.tile // _STREAMS) as group:
                output = code.weighted_sum([(first, 1), (group.index, _STREAMS)])
                at = code.weighted_sum([(group.index, _STREAMS * lanes)])
                for number, total in enumerate(self._totals(row.index, output, lanes)):
                    code.store(code.advanced(spilled, element, at.plus(number * lanes)), total)
            places = (code.advanced(spilled, element, n * lanes) for n in range(outputs.tile))
            sums = lane_sums(code, [code.reload(place, element, lanes) for place in places])
            epilogue.finish(code, [rows.bind(code, row.index) | outputs.bind(code, column)], [sums])
        return self.finish("streamed", outputs.tiles, lanes, 2)

    def _totals(self, row: Offset, output: Offset, lanes: int) -> list[Value]:
        """Return a vector of partial sums for each of a few outputs."""
        code, (whole, rest) = self.code, divmod(self.words, lanes)
        with code.loop(0, whole, self.zeros(element_of(self.core.dtype), lanes, _STREAMS)) as loop:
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
        ahead = _STREAMS * self.words + _PREFETCH_BYTES // WORD_BYTES
        at = code.weighted_sum([(word, _STREAMS)], ahead)
        start = code.advanced(self.row_of(core.w, output), "i32", at)
        for line in range(0, _STREAMS * words * WORD_BYTES, CACHE_LINE):
            code.prefetch(code.advanced(start, "i8", line), level=1)
        if core.scales:
            blocks, element = code.divided(at, self.block_words), element_of(core.scales.dtype)
            code.prefetch(code.advanced(self.row_of(core.scales, output), element, blocks), level=1)


class _Staged(_Product):
    """The panel is [word, field, vector, lane], and its scales are [block, vector, lane]."""

    def __init__(self, kernel: Kernel, core: InPlace, target: Target) -> None:
        super().__init__(kernel, core, target)
        self.lanes = target.vector_bytes // WORD_BYTES
        self.rows, self.outputs, self.epilogue = self.tiled(target.registers // 4, self.lanes)
        self.vectors = min(_PANEL_VECTORS, self.outputs.tiles)
        size = self.vectors * target.vector_bytes
        self.panel = self.code.scratch(self.words * self.fields.per_container * size)
        self.scales = self.code.scratch(core.blocks * size) if core.scales else self.panel

    def routine(self) -> Routine:
        code, outputs = self.code, self.outputs
        panels = ceil_div(outputs.tiles, self.vectors)
        with code.each_column(panels) as panel:
            first = code.weighted_sum([(panel, self.vectors)])
            with code.loop(0, self.vectors) as vector:
                tile = code.weighted_sum([(first, 1), (vector.index, 1)])
                last = code.intrinsic("umin", code.materialize(tile), literal(outputs.tiles - 1))
                self._stage(vector.index, outputs.position(code, Offset(last)))
            following = code.weighted_sum([(first.plus(self.vectors), self.lanes)])
            with code.loop(0, self.rows.tiles) as tile_loop:
                totals = self._tile(tile_loop.index, self.row_of(self.core.w, following))
                bound = self.rows.bind(code, tile_loop.index)
                vectors = [
                    bound | outputs.bind(code, first.plus(n), True) for n in range(self.vectors)
                ]
                self.epilogue.finish(code, vectors, totals)
        return self.finish(
            f"staged {self.rows.tile}x{self.vectors * self.lanes}", panels, self.lanes, 1
        )

    def _at(self, start: Value, step: Offset, vector: Offset) -> Value:
        parts = [(step, self.vectors * self.lanes), (vector, self.lanes)]
        return self.code.advanced(start, "i32", self.code.weighted_sum(parts))

    def _step_of(self, word: Offset, field: int) -> Offset:
        return self.code.weighted_sum([(word, self.fields.per_container)], field)

    def _stage(self, vector: Offset, output: Offset) -> None:
        code, core = self.code, self.core
        w = self.row_of(core.w, output)
        with code.loop(0, self.words // QUAD) as quad:
            word = code.weighted_sum([(quad.index, QUAD)])
            rows = [code.advanced(w, "i32", word.plus(n * self.words)) for n in range(self.lanes)]
            for number, packed in enumerate(load_columns(code, rows, "i32")):
                for field, values in enumerate(self.fields.unpack(code, packed)):
                    step = self._step_of(word.plus(number), field)
                    code.store(self._at(self.panel, step, vector), values)
        if core.scales:
            element, scales = element_of(core.scales.dtype), self.row_of(core.scales, output)
            steps = literals(tuple(range(0, self.lanes * core.blocks, core.blocks)))
            with code.loop(0, core.blocks) as block:
                first = code.advanced(scales, element, block.index)
                values = self.as_float(access.gather(code, first, element, steps, None))
                code.store(self._at(self.scales, block.index, vector), values)

    def _tile(self, tile: Offset, following: Value) -> list[Value]:
        """Return a tile's totals. Meanwhile, prefetch its share of the `following` weights."""
        code, core, count = self.code, self.core, self.rows.tile * self.vectors
        row, unrolled = self.rows.position(code, tile), min(self.block_words, QUAD)
        share = ceil_div(self.vectors * self.lanes * WORD_BYTES, hint(self.rows.tiles))  # per word
        with code.loop(
            0, max(core.blocks, 1), self.zeros(element_of(core.dtype), self.lanes, count)
        ) as block:
            with code.loop(0, self.block_words // unrolled, self._starts(row, block.index)) as loop:
                word = code.weighted_sum([(block.index, self.block_words), (loop.index, unrolled)])
                at = code.weighted_sum([(tile, share * self.words), (word, share)])
                for line in range(0, share * unrolled, CACHE_LINE):
                    code.prefetch(code.advanced(following, "i8", at.plus(line)))
                steps = self._factors(self.row_of(core.x, row), word, unrolled)
                loop.carried = self.fields.accumulate(code, loop.carried, steps)
            if not core.scales:
                block.carried = loop.carried
            else:
                scales = self._reloaded(self.scales, block.index, "float") * self.rows.tile
                block.carried = list(map(self.add_block, block.carried, loop.carried, scales))
        return block.carried

    def _starts(self, row: Offset, block: Offset) -> list[Value]:
        code, starts = self.code, self.core.starts
        if starts is None:
            return self.zeros("i32", self.lanes, self.rows.tile * self.vectors)
        first = code.advanced(self.row_of(starts, row), "i32", block)
        rows = (code.advanced(first, "i32", n * starts.shape[1]) for n in range(self.rows.tile))
        return [self._splat(pointer) for pointer in rows for _ in range(self.vectors)]

    def _factors(self, x: Value, first: Offset, words: int) -> Iterator[Factors]:
        count = self.fields.per_container
        for word, field in (divmod(step, count) for step in range(words * count)):
            weights = self._reloaded(self.panel, self._step_of(first.plus(word), field), "i32")
            rows = (
                self.plane(x, n * count + field, first.plus(word)) for n in range(self.rows.tile)
            )
            yield ((vector, value) for value in map(self._splat, rows) for vector in weights)

    def _reloaded(self, start: Value, step: Offset, element: str) -> list[Value]:
        places = (self._at(start, step, Offset(None, n)) for n in range(self.vectors))
        return [self.code.reload(place, element, self.lanes) for place in places]

    def _splat(self, pointer: Value) -> Value:
        return self.code.splat(self.code.load(pointer, "i32"), self.lanes)
