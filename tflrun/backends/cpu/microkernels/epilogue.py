"""Emits the code around the hot loop of a contraction or a window: the bias, and the epilogue."""

from collections.abc import Sequence
from itertools import product

from tflrun.backends.cpu.llvm.access import LANE
from tflrun.backends.cpu.llvm.arithmetic import emit_operation
from tflrun.backends.cpu.llvm.emitter import Emitter, work
from tflrun.backends.cpu.llvm.legalize import legalize
from tflrun.backends.cpu.llvm.routine import Axis, Bindings, Frame, element_of
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.ir.expr import Expr, rewrite, substitute, variable, walk
from tflrun.ir.index import coordinate
from tflrun.ir.kernel import ACCUMULATOR, Kernel, accumulator
from tflrun.ir.types import DType, round_up

_DOWN, _ACROSS = "down", "across"  # a pixel's place within its tile
_MOST_UNROLLED_WORK = 160  # operations; a tile with more is finished in a loop, from the stack
_MOST_COMPACT_WORK = 18  # with more, that loop is the shorter code
_SIDE_BY_SIDE = 4  # vectors

_Place = tuple[tuple[Offset, Offset], Emitter]  # a pixel within the tile, and its vector's emitter


class Epilogue:
    """The fused operations and stores that follow a core.

    `axes` are the kernel's last three. A tile's totals are listed by pixel, then by vector.
    """

    def __init__(self, kernel: Kernel, axes: Sequence[Axis], dtype: DType, sums: bool = True):
        self._dtype, self._total = dtype, accumulator(dtype)
        self._height, self._width, self._lanes = (axis.tile for axis in axes)
        self._biases: list[Expr] = []
        if sums:
            kernel, self._biases = split_bias(kernel, self._total, {a.name for a in axes[:2]})
        names = zip(axes, (_DOWN, _ACROSS, LANE), strict=True)
        at = {axis.name: axis.start + coordinate(name, axis.tile) for axis, name in names}
        self._biases = substitute(self._biases, at)
        kernel = legalize(kernel).with_expressions(lambda parts: substitute(parts, at))
        self._stores = kernel.stores
        places = product(range(self._height), range(self._width))
        self._pixels = [(Offset(None, down), Offset(None, across)) for down, across in places]
        values = [store.value for store in self._stores]
        self._operations = list(walk(values, lambda expr: ACCUMULATOR in expr.variables))
        self.work = work(values, frozenset([ACCUMULATOR, _DOWN, _ACROSS])) + len(values)

    def initial(self, code: Frame, vectors: Sequence[Bindings], lanes: int) -> list[Value]:
        """Return a tile's initial totals. Starting from the bias saves adding it later."""
        starts = []
        for bound in vectors:
            biases = [Emitter(code, self._lanes, bound).value(bias) for bias in self._biases]
            start = biases.pop() if biases else literal(0, element_of(self._dtype))
            for bias in biases:
                start = emit_operation(code, "add", self._dtype, [start, bias])
            if 1 < start.lanes < lanes:
                start = code.shuffle(start, [lane % start.lanes for lane in range(lanes)])
            starts.append(code.splat(start, lanes))
        return starts * (self._height * self._width)

    def finish(self, code: Frame, vectors: Sequence[Bindings], totals: Sequence[Value]) -> None:
        """Emit a tile's epilogue: unrolled if it is short, else as a loop over spilled totals."""
        most = _MOST_COMPACT_WORK if code.target.compact else _MOST_UNROLLED_WORK
        if self.work * len(totals) <= most or len(self._pixels) == 1:
            places = self._places(code, self._pixels, vectors)
            for start in range(0, len(totals), _SIDE_BY_SIDE):
                batch = slice(start, start + _SIDE_BY_SIDE)
                self._store(code, places[batch], totals[batch])
        else:
            self._finish_in_loop(code, vectors, totals)

    def _finish_in_loop(
        self, code: Frame, vectors: Sequence[Bindings], totals: Sequence[Value]
    ) -> None:
        element, lanes = totals[0].element, totals[0].lanes
        spilled = code.stack(len(totals) * lanes * self._dtype.itemsize)
        for number, total in enumerate(totals):
            code.store(code.advanced(spilled, element, number * lanes), total)
        columns = Axis(0, self._width) if code.target.compact else self._columns(len(vectors))
        with code.loop(0, self._height) as down, code.loop(0, columns.tiles) as across:
            at = down.index, across.index
            self._store(code, *self._reloaded(code, vectors, spilled, lanes, columns, *at))

    def parts(self, vectors: int) -> int:
        """Return how many calls of `finish_part` cover a tile."""
        return self._height * self._columns(vectors).tiles

    def finish_part(
        self, code: Frame, vectors: Sequence[Bindings], sums: Value, part: Offset
    ) -> None:
        """Emit one part of the epilogue, for `sums` in memory that do not include the bias yet."""
        lanes = code.target.vector_bytes // self._dtype.itemsize
        columns = self._columns(len(vectors))
        down, column = Offset(), part
        if self._height > 1:
            down, column = (code.divided(part, columns.tiles, op) for op in ("udiv", "urem"))
        places, totals = self._reloaded(code, vectors, sums, lanes, columns, down, column)
        if self._biases:
            pairs = zip(totals, self.initial(code, vectors, lanes), strict=False)
            totals = [emit_operation(code, "add", self._dtype, pair) for pair in pairs]
        self._store(code, places, totals)

    def _reloaded(
        self,
        code: Frame,
        vectors: Sequence[Bindings],
        totals: Value,
        lanes: int,
        columns: Axis,
        down: Offset,
        column: Offset,
    ) -> tuple[list[_Place], list[Value]]:
        """Load the spilled totals of the few neighbouring pixels that one iteration handles."""
        element, first = element_of(self._dtype), columns.position(code, column)
        pixels = [(down, first.plus(across)) for across in range(columns.tile)]
        pixel = code.weighted_sum([(down, self._width), (first, 1)])
        at = code.weighted_sum([(pixel, len(vectors) * lanes)])
        places, loaded = self._places(code, pixels, vectors), []
        for number in range(len(places)):
            pointer = code.advanced(totals, element, at.plus(number * lanes))
            loaded.append(code.reload(pointer, element, lanes))
        return places, loaded

    def _places(
        self, code: Frame, pixels: Sequence[tuple[Offset, Offset]], vectors: Sequence[Bindings]
    ) -> list[_Place]:
        return list(product(pixels, [Emitter(code, self._lanes, bound) for bound in vectors]))

    def _columns(self, vectors: int) -> Axis:
        """Choose the pixels for each iteration: enough to overlap latencies, with few repeated."""

        def cost(count: int) -> float:
            return round_up(self._width, count) * (1 + 0.6 / min(count * vectors, _SIDE_BY_SIDE))

        counts = range(1, min(self._width, max(8 // vectors, 1)) + 1)
        return Axis(0, self._width, min(counts, key=cost))

    def _store(self, code: Frame, places: Sequence[_Place], totals: Sequence[Value]) -> None:
        """Emit the epilogue for several places, interleaved so that their latencies overlap."""
        emitters = [
            shared.nested(
                {_DOWN: down, _ACROSS: across},
                {self._total: code.shuffle(total, range(self._lanes))},
            )
            for ((down, across), shared), total in zip(places, totals, strict=True)
        ]
        for part, emitter in product(self._operations, emitters):
            emitter.value(part)
        for emitter in emitters:
            emitter.store(self._stores)


def split_bias(kernel: Kernel, total: Expr, pixel: set[str]) -> tuple[Kernel, list[Expr]]:
    """Split off the terms that are added straight to the total and are equal for a tile's pixels.

    Returns the kernel without them, and the terms.
    """
    parts = walk(kernel.expressions, lambda expr: ACCUMULATOR in expr.variables)
    uses = [expr for expr in parts if total in expr.args]
    if len(uses) != 1 or total in kernel.expressions or uses[0].op != "add":
        return kernel, []
    term = uses[0].args[1]
    converted = term.op == "cast" and term.args[0].dtype.kind == "i"
    plain = (term.args[0] if converted else term).op in ("constant", "load")
    if not plain or not term.variables.isdisjoint({*pixel, ACCUMULATOR}):
        return kernel, []
    # Go through a temporary variable, since the next addition may become identical to this one.
    biased = variable("biased", total.dtype)

    def without(parts: Sequence[Expr]) -> list[Expr]:
        parts = rewrite(parts, lambda e: biased if e is uses[0] else e, lambda e: bool(e.variables))
        return substitute(parts, {"biased": total})

    kernel, later = split_bias(kernel.with_expressions(without), total, pixel)
    return kernel, [term, *later]
