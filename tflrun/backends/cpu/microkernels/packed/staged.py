"""A packed product whose rows repay a transposition. The outputs lie across the lanes.

for each panel: transpose and unpack its weights into scratch memory, which stays in the cache
    for each tile of rows: dot the panel with each row's x, and run the epilogue
"""

from collections.abc import Iterator, Sequence

from tflrun.backends.cpu.llvm import access
from tflrun.backends.cpu.llvm.routine import Bindings, Routine, element_of
from tflrun.backends.cpu.llvm.transposes import QUAD, load_columns
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, literals
from tflrun.backends.cpu.microkernels.fields import WORD_BYTES, Factors
from tflrun.backends.cpu.microkernels.packed.writer import PackedWriter
from tflrun.backends.cpu.target import CACHE_LINE, Target
from tflrun.backends.cpu.transforms.packed_operands import InPlace
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import hint
from tflrun.ir.types import ceil_div

_PANEL_VECTORS = 2


class Staged(PackedWriter):
    """The panel is [word, field, vector, lane], and its scales are [block, vector, lane]."""

    def __init__(self, kernel: Kernel, core: InPlace, target: Target) -> None:
        super().__init__(kernel, core, target)
        self.lanes = target.vector_bytes // WORD_BYTES
        self.rows, self.outputs, self.epilogue = self.tiled(self.tile_rows(), self.lanes)
        self.vectors = min(_PANEL_VECTORS, self.outputs.tiles)
        self.panels = ceil_div(self.outputs.tiles, self.vectors)
        size = self.vectors * target.vector_bytes
        self.panel = self.code.scratch(self.words * self.fields.per_container * size)
        self.scales = self.code.scratch(core.blocks * size) if core.scales else self.panel

    def tile_rows(self) -> int:
        return self.code.target.registers // 4

    def routine(self) -> Routine:
        self.write_panels()
        label = f"staged {self.rows.tile}x{self.vectors * self.lanes}"
        return self.finish(label, self.panels, self.lanes, 1)

    def write_panels(self) -> None:
        code, outputs = self.code, self.outputs
        with code.each_column(self.panels) as panel:
            first = code.weighted_sum([(panel, self.vectors)])
            with code.loop(0, self.vectors) as vector:
                tile = code.weighted_sum([(first, 1), (vector.index, 1)])
                last = code.intrinsic("umin", code.materialize(tile), literal(outputs.tiles - 1))
                self._stage(vector.index, outputs.position(code, Offset(last)))
            following = code.weighted_sum([(first.plus(self.vectors), self.lanes)])
            with code.loop(0, self.rows.tiles) as tile_loop:
                bound = self.rows.bind(code, tile_loop.index)
                vectors = [
                    bound | outputs.bind(code, first.plus(n), True) for n in range(self.vectors)
                ]
                self.write_tile(tile_loop.index, vectors, self.row_of(self.core.w, following))

    def write_tile(self, tile: Offset, vectors: Sequence[Bindings], following: Value) -> None:
        """Compute a tile of rows. Meanwhile, prefetch its share of the `following` weights."""
        self.epilogue.finish(self.code, vectors, self._totals(tile, following))

    def prefetch(self, following: Value, tile: Offset, word: Offset, words: int) -> None:
        """Fetch the part of the next panel that falls to these words of this tile."""
        share = ceil_div(self.vectors * self.lanes * WORD_BYTES, hint(self.rows.tiles))  # per word
        at = self.code.weighted_sum([(tile, share * self.words), (word, share)])
        for line in range(0, share * words, CACHE_LINE):
            self.code.prefetch(self.code.advanced(following, "i8", at.plus(line)))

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

    def _totals(self, tile: Offset, following: Value) -> list[Value]:
        code, core, count = self.code, self.core, self.rows.tile * self.vectors
        row, unrolled = self.rows.position(code, tile), min(self.block_words, QUAD)
        with code.loop(
            0, max(core.blocks, 1), self.zeros(element_of(core.dtype), self.lanes, count)
        ) as block:
            with code.loop(0, self.block_words // unrolled, self._starts(row, block.index)) as loop:
                word = code.weighted_sum([(block.index, self.block_words), (loop.index, unrolled)])
                self.prefetch(following, tile, word, unrolled)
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
