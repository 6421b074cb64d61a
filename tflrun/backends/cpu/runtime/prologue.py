"""Records the integer arithmetic that a bound call does before its kernels.

Checking guards, solving for free sizes and laying out buffers are the same few operations on 64-bit
words in every run. Python code that is given `Word`s in place of ints records them as instructions,
and `@run_prologue` in bound_call.ll interprets those. An overflow fails like a guard.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum

from tflrun.backends.cpu.executable import WORD


class _Op(IntEnum):
    """An instruction is an opcode and four addresses: a target and the operands a, b and c."""

    MULTIPLY_ADD = 0  # a * b + c
    FLOOR_DIVIDE = 1  # a // b; it fails unless b is positive
    MAXIMUM = 2  # of a and b
    LOAD_32 = 3  # the int32 at the address a + b
    LOAD_64 = 4
    WITHIN = 5  # a; it fails unless b <= a <= c


_LOADS = {4: _Op.LOAD_32, 8: _Op.LOAD_64}
LOADED_SIZES = tuple(_LOADS)
_MOST = 2**63 - 1


class Word:
    """An integer in memory, whose value is known only when the prologue runs."""

    def __init__(self, prologue: Prologue, address: int) -> None:
        self.prologue, self.address = prologue, address

    def __add__(self, other: Term) -> Word:
        return self.prologue.compute(_Op.MULTIPLY_ADD, self, 1, other)

    def __sub__(self, other: Term) -> Word:
        return self.prologue.compute(_Op.MULTIPLY_ADD, other, -1, self)

    def __mul__(self, other: Term) -> Word:
        return self if other == 1 else self.prologue.compute(_Op.MULTIPLY_ADD, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Term) -> Word:
        return self.prologue.compute(_Op.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: Term) -> Word:
        return self.prologue.compute(_Op.FLOOR_DIVIDE, other, self)


Term = Word | int


class Prologue:
    """Its words and records last as long as `memory` does."""

    def __init__(self) -> None:
        self.instructions: list[int] = []
        self.memory: list[object] = []
        self._constants: dict[int, int] = {}  # the address of each
        self._computed: dict[tuple[int, ...], Word] = {}

    def record(self, *words: int) -> int:
        """Put these numbers in memory, one after another, and return their address."""
        self.memory.append(array := (ctypes.c_int64 * len(words))(*words))
        return ctypes.addressof(array)

    def at(self, address: int) -> Word:
        return Word(self, address)

    def compute(self, op: _Op, a: Term, b: Term, c: Term = 0) -> Word:
        """Return an instruction's result. Words must not be overwritten before their last use."""
        key = (op, *map(self._address, (a, b, c)))
        if key not in self._computed:
            self._computed[key] = result = self.at(self.record(0))
            self.instructions += [op, result.address, *key[1:]]
        return self._computed[key]

    def maximum(self, a: Term, b: Term) -> Word:
        return self.compute(_Op.MAXIMUM, a, b)

    def element(self, array: Word, position: int, itemsize: int = WORD) -> Word:
        """Return a signed integer from the array whose address is in a word."""
        return self.compute(_LOADS[itemsize], array, position * itemsize)

    def require(self, value: Term, low: Term = 0, high: Term = _MOST) -> None:
        """Decline the call unless low <= value <= high."""
        self.compute(_Op.WITHIN, value, low, high)

    def store(self, address: int, value: Term) -> None:
        self.instructions += [_Op.MULTIPLY_ADD, address, *map(self._address, (value, 1, 0))]

    def _address(self, term: Term) -> int:
        if isinstance(term, Word):
            return term.address
        if abs(term) > _MOST:
            return self.compute(_Op.MULTIPLY_ADD, _MOST, _MOST).address  # which overflows
        if term not in self._constants:
            self._constants[term] = self.record(term)
        return self._constants[term]
