"""Unpacks a vector of packed weights in registers, and multiplies it with activations.

A dot takes bytes or 16-bit integers. Each such *container* of packed weights holds one or more
*fields*, and a shift and a mask give a vector of all the first fields, then of all the second:

    bytes of int4:   w1 w0 | w3 w2 | w5 w4 | w7 w6     field 0: w0 w2 w4 w6    field 1: w1 w3 w5 w7

So weights never leave their lane. x is reordered to match, into a *plane* for each field. Flipping
a field's sign bit adds `offset` to it, which needs no sign extension and gives x86's dots the
unsigned operand that they want. `offset` times the sum of x must then come off the totals.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import Frame
from tflrun.backends.cpu.llvm.writer import Value, literal
from tflrun.backends.cpu.microkernels import dots
from tflrun.backends.cpu.target import Target
from tflrun.ir.types import INT8, INT16, INT32, UINT8, DType

WORD_BYTES = 4  # of packed weights, in one lane

_PMADDUBSW = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw", 4: "ssse3.pmadd.ub.sw.128"}
_PACKSSDW = {16: "avx512.packssdw.512", 8: "avx2.packssdw", 4: "sse2.packssdw.128"}
_PAIRS = dots.Dot(INT16, INT16, INT32, 2)

Factors = Iterable[tuple[Value, Value]]  # a field and its x for each total, all as vectors of i32


class Fields(NamedTuple):
    bits: int
    container: DType  # also the type of x
    offset: int

    @staticmethod
    def of(bits: int, target: Target) -> Fields:
        # pmaddubsw saturates, but not on weights of under 8 bits.
        in_bytes = target.byte_dot or (bits < 8 and target.is_avx)
        stays_signed = bits == 8 and in_bytes and not target.is_x86
        return Fields(bits, INT8 if in_bytes else INT16, 0 if stays_signed else 1 << bits - 1)

    @property
    def per_container(self) -> int:
        return 8 * self.container.itemsize // self.bits

    def unpack(self, code: Frame, words: Value) -> list[Value]:
        """Return each field of a vector of words, plus `offset`."""
        width = 8 * self.container.itemsize
        if self.bits < width == 8 and code.target.is_avx and "+gfni" in code.target.features:
            return [self._pick_bits(code, words, place) for place in range(0, width, self.bits)]
        ones = sum(1 << place for place in range(0, 32, width))  # a 1 in each container

        def flipped(value: Value, places: Iterable[int]) -> Value:
            signs = ones * sum(self.offset << place for place in places)
            return code.binary("xor", value, signs) if signs else value

        # AVX-512 masks and flips in one instruction. Others flip all fields at once.
        places, together = range(0, width, self.bits), code.target.family != "avx512"
        words, fields = flipped(words, places if together else ()), []
        for place in places:
            halves = code.convert("bitcast", words, "i16", 2 * words.lanes)
            field = code.binary("lshr", halves, place) if place else halves
            field = code.convert("bitcast", field, "i32", words.lanes)
            if self.bits < width and place + self.bits < 16:
                field = code.binary("and", field, ones * (2**self.bits - 1))
            fields.append(flipped(field, () if together else (0,)))
        return fields

    def accumulate(
        self, code: Frame, totals: Sequence[Value], steps: Iterable[Factors]
    ) -> list[Value]:
        """Add a dot to each total for each step. The steps cover at most four words of weights."""
        if self.container == INT16 or code.target.byte_dot:
            for step in steps:
                totals = [self._dot(code, t, *pair) for t, pair in zip(totals, step, strict=True)]
            return list(totals)
        # Four words give at most 8 * 2 * 15 * 128 in each half of a lane, which fits 16 bits.
        halves: list[Value] = []
        for step in steps:
            products = (_pmaddubsw(code, *pair) for pair in step)
            sums = (code.binary("add", *pair) for pair in zip(halves, products, strict=True))
            halves = list(sums if halves else products)
        ones = code.splat(literal(1, "i16"), halves[0].lanes)
        pairs = zip(totals, halves, strict=True)
        return [dots.accumulate(code, _PAIRS, total, half, ones) for total, half in pairs]

    def _pick_bits(self, code: Frame, words: Value, place: int) -> Value:
        """Shift, mask and flip in one instruction, which multiplies each byte by a bit matrix."""
        rows = sum(1 << place + bit << 8 * (7 - bit) for bit in range(self.bits))
        matrix = code.splat(literal(rows, "i64"), words.lanes // 2)
        factors = [code.convert("bitcast", x, "i8", 4 * words.lanes) for x in (words, matrix)]
        name = f"llvm.x86.vgf2p8affineqb.{32 * words.lanes}"
        field = code.call(name, factors[0], *factors, literal(self.offset, "i8"))
        return code.convert("bitcast", field, "i32", words.lanes)

    def _dot(self, code: Frame, total: Value, field: Value, x: Value) -> Value:
        if self.container == INT8:
            dot = dots.Dot(UINT8 if code.target.is_x86 else INT8, INT8, INT32, 4)
            return dots.fused_dot(code, dot, total, field, x)
        if code.target.is_x86:
            return dots.accumulate(code, _PAIRS, total, field, x)
        halves = (code.convert("bitcast", factor, "i16", 2 * x.lanes) for factor in (field, x))
        products = code.binary("mul", *(code.convert("sext", half, "i32") for half in halves))
        even, odd = (code.shuffle(products, range(n, products.lanes, 2)) for n in (0, 1))
        return code.binary("add", total, code.binary("add", even, odd))


def merge(code: Frame, sums: Sequence[Value]) -> Value:
    """Add neighbouring lanes of two or four vectors into one, with AVX. Sums must fit 16 bits.

    Each 128 bits of the result has the first vector's sums for those bits, then the second's.
    """
    if len(sums) == 1:
        return sums[0]
    half, lanes = len(sums) // 2, sums[0].lanes
    parts = merge(code, sums[:half]), merge(code, sums[half:])
    packed = code.call(f"llvm.x86.{_PACKSSDW[lanes]}", Value("", "i16", 2 * lanes), *parts)
    return dots.pmaddwd(code, packed, code.splat(literal(1, "i16"), 2 * lanes), lanes)


def _pmaddubsw(code: Frame, field: Value, x: Value) -> Value:
    factors = [code.convert("bitcast", factor, "i8", 4 * x.lanes) for factor in (field, x)]
    return code.call(f"llvm.x86.{_PMADDUBSW[x.lanes]}", Value("", "i16", 2 * x.lanes), *factors)
