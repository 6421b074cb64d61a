"""Fast Fourier transforms of power-of-two lengths. They compute in float64, as LiteRT does.

Each pass of Stockham's algorithm, which needs no bit reversal, is a map. Before a pass, a sequence
is stored as [count, done]: the transforms, each `done` long, of its `count` interleaved parts. The
pass joins `radix` of those into one.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import TRUE, Expr
from tflrun.ir.index import Index, as_index, coordinates
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.types import FLOAT64, Array, Shape
from tflrun.ir.view import View

_RADIX = 8  # its 16 values fit the registers, and every later pass reads whole vectors


class Complex(NamedTuple):
    real: Expr
    imag: Expr

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, real: Expr | float, imag: Expr | float) -> Complex:
        return Complex(self.real * real - self.imag * imag, self.real * imag + self.imag * real)


Sequences = Callable[[Position, Index], Complex]  # an element, by its sequence and its place there


def real_fft(
    build: Builder, batch: Shape, length: int, sample: Callable[[Position, Index], Expr]
) -> Sequences:
    """Transform real sequences, and return their bins from 0 to `length // 2`.

    Even and odd samples become the parts of one complex sequence of half the length. Symmetry then
    separates their transforms.
    """
    half = length // 2
    packed = fft(
        build, batch, half, lambda at, n: Complex(sample(at, 2 * n), sample(at, 2 * n + 1))
    )
    twiddles = _table(-0.5j * np.exp(-2j * np.pi / length * np.arange(half + 1)))

    def bin_(at: Position, k: Index) -> Complex:
        ahead, behind = packed(at, k), packed(at, half - k)
        mirrored = Complex(behind.real, -behind.imag)
        even, odd = (
            ahead.plus(mirrored),
            ahead.minus(mirrored).times(twiddles[0, k], twiddles[1, k]),
        )
        return Complex(even.real * 0.5 + odd.real, even.imag * 0.5 + odd.imag)

    return bin_


def fft(build: Builder, batch: Shape, length: int, element: Sequences) -> Sequences:
    """Transform complex sequences. The result has a bin `length` too, which repeats bin 0."""
    done = 1
    while True:
        radix = min(_RADIX, length // done)
        element = _pass(build, batch, length, element, done, radix)
        if (done := done * radix) == length:
            return element


def _pass(
    build: Builder, batch: Shape, length: int, source: Sequences, done: int, radix: int
) -> Sequences:
    count = length // (done * radix)
    shape = (*batch, count, done)
    *sequence, part, k = coordinates(shape)
    angles = np.outer(np.arange(radix), np.arange(done)) * (-2 * np.pi / (done * radix))
    twiddles = _table(np.exp(1j * angles))
    terms = [source(tuple(sequence), (part + n * count) * done + k) for n in range(radix)]
    if done > 1:
        terms[1:] = (terms[n].times(twiddles[0, n, k], twiddles[1, n, k]) for n in range(1, radix))

    values = _butterfly(terms)
    placed = [((part * radix + n) * done + k, value, TRUE) for n, value in enumerate(values)]
    if count == 1:  # repeating bin 0 lets a reader mirror the bins without a remainder
        placed.append((k + length, values[0], k < 1))
    result = View.new((*batch, 2, length + _RADIX), FLOAT64)
    stores = tuple(
        Store(result.buffer, result.layout.address([*sequence, as_index(n), place]), value[n], mask)
        for place, value, mask in placed
        for n in (0, 1)
    )
    build.kernels.append(Kernel(shape, stores, nodes=(build.node,)))
    return lambda at, n: Complex(result[(*at, 0, n)], result[(*at, 1, n)])


def _butterfly(terms: Sequence[Complex]) -> list[Complex]:
    """Return the transform of a few values, written out by halving."""
    size = len(terms)
    if size == 1:
        return list(terms)
    evens, odds = _butterfly(terms[::2]), _butterfly(terms[1::2])
    for k, odd in enumerate(odds[1:], 1):
        root = cmath.exp(-2j * cmath.pi * k / size)
        odds[k] = Complex(odd.imag, -odd.real) if 4 * k == size else odd.times(root.real, root.imag)
    return [*map(Complex.plus, evens, odds), *map(Complex.minus, evens, odds)]


def _table(numbers: Array) -> View:
    """Return complex constants, with their two parts on a new first axis."""
    return View.of(np.stack([numbers.real, numbers.imag]))
