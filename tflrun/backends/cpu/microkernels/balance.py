"""The routines that balance the operands of paired products, as `transforms/paired.py` explains.

Their sizes are data, so each is compiled once for all layers.
"""

import functools
import math
from collections.abc import Sequence

from tflrun.backends.cpu.cost_model import BALANCING_CYCLES, TRIPLE
from tflrun.backends.cpu.executable import NEEDS_DIRECT
from tflrun.backends.cpu.llvm.access import store_run
from tflrun.backends.cpu.llvm.routine import PARAMETER_WORDS, Axis, Frame, Routine, tile_count
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, literals
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.paired import Balance, Measure
from tflrun.backends.cpu.transforms.retry_flags import FLAG_WORDS
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel
from tflrun.ir.sizes import fitted, hint, is_free
from tflrun.ir.types import FLOAT32, INT64, ceil_div, round_up
from tflrun.ir.view import View

_LANES = 16  # only AVX-512 pairs channels
_BLOCK = _LANES // TRIPLE * TRIPLE  # the channels of the whole triples in a vector
_ROWS = 4  # at once, so that their latencies overlap
_GAIN = 2.0**24  # in both factors, or the squares of small activations would underflow
_LEAST_SIZE = 2.0**-100  # of a channel, so that its factors are finite
_LEAST_SQUARES = 2.0**-106  # in a row with less, the correction has lost digits to underflow


def write_balance(kernel: Kernel, target: Target, label: str) -> Routine:
    core = kernel.core
    assert isinstance(core, Balance)
    _, lines, count, channels = core.x.shape
    axes = [Axis(1, lines), Axis(2, count, fitted(_ROWS, count))]
    table = [hint(count), hint(axes[1].tiles), *map(hint, core.x.layout.strides[1:3])]
    table += [kernel.shape[-1], channels, ceil_div(channels, _BLOCK), round_up(channels, TRIPLE)]
    # Weights have no flag to set. Their routine is the same, and sets one in its scratch memory.
    scratch = {} if FLAG_WORDS in kernel.writes else {Buffer(2, FLAG_WORDS.dtype): 2}
    pointers = _pointers(kernel, table) + [(buffer, 0) for buffer in scratch]
    if is_free(count):  # there is then a single line
        code, pointers = _balancing_code(target, axes[1]), [*pointers, (PARAMETER_WORDS, 0)]
    else:
        code = _shared_balancing_code(target, axes[1].tile)
    rows, cycles = hint(tile_count(axes)), hint(kernel.size) / _LANES * BALANCING_CYCLES
    return Routine(kernel, label, *code, pointers, rows, axes, 1, cycles, 0, rows, scratch=scratch)


def write_measure(kernel: Kernel, target: Target, label: str) -> Routine:
    core = kernel.core
    assert isinstance(core, Measure)
    _, _, rows, channels = core.x.shape
    table = [rows, core.x.layout.strides[2], channels, ceil_div(channels, _LANES)]
    pointers, cycles = _pointers(kernel, table), core.x.size / _LANES
    return Routine(kernel, label, *_measuring_code(target), pointers, 1, (), 1, cycles, 0, 1)


def _pointers(kernel: Kernel, table: Sequence[int]) -> list[tuple[Buffer, int]]:
    read = [View.of(table, INT64), *kernel.operands]
    starts = [(view.buffer, view.layout.offset * view.dtype.itemsize) for view in read]
    return starts + [(buffer, 0) for buffer in kernel.writes]


class _Code(Frame):
    """A function whose pointers are a table of sizes, and then arrays of four-byte elements."""

    def __init__(self, target: Target, sizes: int, arrays: int) -> None:
        super().__init__(target)
        table = self.pointer(Buffer(0, INT64), Offset())
        self.sizes = [self.load(self.advanced(table, "i64", n), "i64") for n in range(sizes)]
        self.arrays = [self.pointer(Buffer(0, FLOAT32), Offset()) for _ in range(arrays)]
        self.zeros = self.splat(_float(0), _LANES)

    def moved(self, pointer: Value, count: Offset, stride: Value | int = 1) -> Value:
        distance = self.binary("mul", self.materialize(count), stride)
        return self.advanced(pointer, "float", Offset(distance))

    def within(self, length: Value, vector: Offset, step: int = _LANES) -> Value:
        """Return which of a vector's first `step` lanes lie within a row."""
        left = self.binary("sub", length, self.binary("mul", self.materialize(vector), step))
        count = self.convert("trunc", self.intrinsic("smin", left, literal(step)), "i32")
        return self.binary("icmp slt", literals(tuple(range(_LANES))), count)

    def read(self, pointer: Value, mask: Value) -> Value:
        return self.here("float", _LANES, self.masked_load(pointer, mask, self.zeros))

    def total(self, vector: Value) -> Value:
        while half := vector.lanes // 2:
            halves = (self.shuffle(vector, range(start, start + half)) for start in (0, half))
            vector = self.binary("fadd", *halves)
        return vector


def _float(number: float) -> Value:
    return literal(number, "float")


@functools.cache
def _shared_balancing_code(target: Target, tile: int) -> tuple[str, list[str]]:
    return _balancing_code(target, Axis(2, 2 * tile, tile))


def _balancing_code(target: Target, axis: Axis) -> tuple[str, list[str]]:
    """Emit the function. It takes the rows' extent from its table, unless that is free."""
    code, rows = _Code(target, sizes=8, arrays=4), axis.tile
    count, tiles, line_stride, row_stride, pitch, channels, blocks, triples_end = code.sizes
    source, factors, result, flags = code.arrays
    if is_free(axis.extent):
        count, tiles = code.number(axis.extent), code.number(axis.tiles)
    with code.each_row(axis.tiles) as tile:
        line, place = (code.binary(op, code.materialize(tile), tiles) for op in ("udiv", "urem"))
        # The last tile of a line steps back, so that it ends where the line does.
        last = code.binary("sub", count, rows)
        first = code.intrinsic("umin", code.binary("mul", place, rows), last)
        source = code.moved(source, Offset(line), line_stride)
        result = code.moved(result, Offset(line), code.binary("mul", count, pitch))
        sources = [code.moved(source, Offset(first, row), row_stride) for row in range(rows)]
        results = [code.moved(result, Offset(first, row), pitch) for row in range(rows)]

        def scaled(vector: Offset, step: int) -> list[Value]:
            mask = code.within(channels, vector, step)
            starts = (code.moved(start, vector, step) for start in (factors, *sources))
            by, *values = (code.read(start, mask) for start in starts)
            return [code.binary("fmul", value, by) for value in values]

        with code.loop(0, blocks, [code.zeros] * 2 * rows) as sums:
            values = scaled(sums.index, _BLOCK)
            neighbours = [code.shuffle(value, [*range(1, _LANES), 0]) for value in values]
            terms = zip(values * 2, values + neighbours, sums.carried, strict=True)
            sums.carried = [code.intrinsic("fmuladd", *term) for term in terms]
        by_row = zip(sums.carried[:rows], sums.carried[rows:], strict=True)
        totals = [_row_terms(code, squares, products, flags) for squares, products in by_row]
        with code.loop(0, code.binary("udiv", pitch, _LANES)) as vector:
            values = scaled(vector.index, _LANES)
            for start, value, (inverse, *_) in zip(results, values, totals, strict=True):
                balanced = code.binary("fmul", value, inverse)
                code.store(code.moved(start, vector.index, _LANES), balanced)
        for start, (_, *last_triple) in zip(results, totals, strict=True):
            for member, value in enumerate(last_triple):
                code.store(code.moved(start, Offset(triples_end, member)), value)
    return code.body, list(code.declarations)


def _row_terms(code: _Code, squares: Value, products: Value, flags: Value) -> list[Value]:
    """Return a row's inverse norm, its norm and its correction. Set the flag if they are wrong.

    `products` are those of neighbouring channels, of which each triple's first two are a pair.
    """
    pairs = [lane if lane in range(0, _BLOCK, TRIPLE) else _LANES for lane in range(_LANES)]
    squares, correction = code.total(squares), code.total(code.shuffle(products, pairs, code.zeros))
    norm, nonzero = code.intrinsic("sqrt", squares), code.binary("fcmp une", squares, 0)
    inverse = code.select(nonzero, code.binary("fdiv", _float(1), norm), _float(0))
    correction = code.binary("fmul", code.binary("fmul", correction, inverse), inverse)
    small = code.binary("and", nonzero, code.binary("fcmp olt", squares, _float(_LEAST_SQUARES)))
    failed = code.binary("or", small, code.binary("fcmp uge", squares, _float(math.inf)))
    store_run(code, code.advanced(flags, "i32", NEEDS_DIRECT), literal(1, "i32"), failed)
    return [inverse, code.binary("fmul", norm, _float(1 / _GAIN)), correction]


@functools.cache
def _measuring_code(target: Target) -> tuple[str, list[str]]:
    code = _Code(target, sizes=4, arrays=3)
    (rows, row_stride, channels, vectors), (source, for_x, for_w) = code.sizes, code.arrays
    # The sums are kept in memory, so that the weights are read in the order that they are stored.
    with code.loop(0, rows) as row, code.loop(0, vectors) as vector:
        mask, kept = code.within(channels, vector.index), code.moved(for_x, vector.index, _LANES)
        started = code.binary("icmp ne", code.materialize(row.index), 0)
        start = code.moved(source, row.index, row_stride)
        value = code.intrinsic("fabs", code.read(code.moved(start, vector.index, _LANES), mask))
        sums = code.read(kept, code.binary("and", mask, started))
        code.masked_store(kept, code.binary("fadd", sums, value), mask)
    count = code.convert("uitofp", rows, "float")
    signs = literals(tuple((-1) ** (lane // 2) for lane in range(_LANES)))
    gains = code.binary("fmul", code.convert("sitofp", signs, "float"), _float(_GAIN))
    with code.loop(0, vectors) as vector:
        mask = code.within(channels, vector.index)
        places = [code.moved(factors, vector.index, _LANES) for factors in (for_x, for_w)]
        mean = code.binary("fdiv", code.read(places[0], mask), count)
        size = code.binary("fadd", mean, _float(_LEAST_SIZE))
        for place, op in zip(places, ("fmul", "fdiv"), strict=True):
            code.masked_store(place, code.binary(op, gains, size), mask)
    return code.body, list(code.declarations)
