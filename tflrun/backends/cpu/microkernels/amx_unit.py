"""Emits the instructions of AMX, whose eight registers are small matrices.

Four registers hold a tile's totals, two the next bytes of its pixels, and two those of its panel.
The totals reach the vector units through the stack.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from tflrun.backends.cpu.llvm.routine import Frame
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal
from tflrun.ir.types import UINT8
from tflrun.ir.view import View

_X, _W = 4, 6  # the first register of each operand; the totals' is 0
_ROW_BYTES = 64


class Rows(NamedTuple):
    """Where a register's rows lie in memory."""

    start: Value
    stride: int  # in bytes
    once: bool = False  # if so, they are not read again soon, and should push nothing out of L1


class AmxUnit:
    """One or two *strips* of `strip` pixels by one or two vectors, `depth` dots at a time."""

    def __init__(self, code: Frame, strips: int, strip: int, vectors: int, depth: int) -> None:
        self._code, self._strip, self._depth = code, strip, depth
        self._registers = list(product(range(strips), range(vectors)))  # of the totals
        self.pitch = vectors * _ROW_BYTES  # of the totals, and of a dense panel
        self.totals = code.stack(strips * strip * self.pitch)

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Shape the registers, and then release them, or each context switch would save them."""
        row_bytes = [_ROW_BYTES] * 4 + [4 * self._depth] * 2 + [_ROW_BYTES] * 2
        rows = [self._strip] * 6 + [self._depth] * 2
        shapes = View.of(np.frombuffer(struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows), UINT8))
        self._do("ldtilecfg", [], self._code.pointer(shapes.buffer, Offset()))
        yield
        self._do("tilerelease", [])

    def clear(self) -> None:
        for register in range(len(self._registers)):
            self._do("tilezero", [register])

    def multiply(
        self, dot: Literal["tdpbusd", "tdpbsud"], x: Rows, strip_bytes: int, w: Rows
    ) -> None:
        """Add one step to the totals. The name of `dot` has the signedness of x, and then of w."""
        for register, (strip, vector) in enumerate(self._registers):
            if not vector:
                self._load(_X + strip, x, strip * strip_bytes)
            if not strip:
                self._load(_W + vector, w, vector * _ROW_BYTES)
            self._do(dot, [register, _X + strip, _W + vector])

    def store(self) -> None:
        for register, (strip, vector) in enumerate(self._registers):
            at = strip * self._strip * self.pitch + vector * _ROW_BYTES
            start = self._code.advanced(self.totals, "i8", at)
            self._do("tilestored64", [register], start, literal(self.pitch))

    def _load(self, register: int, rows: Rows, offset: int) -> None:
        start = self._code.advanced(rows.start, "i8", offset)
        name = "tileloaddt164" if rows.once else "tileloadd64"
        self._do(name, [register], start, self._code.number(rows.stride))

    def _do(self, name: str, registers: list[int], *operands: Value) -> None:
        numbers = [literal(register, "i8") for register in registers]
        self._code.effect(self._code.invocation(f"llvm.x86.{name}", "void", *numbers, *operands))
