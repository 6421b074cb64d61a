"""Free sizes: extents that a kernel takes as parameters, instead of having them in its code.

A `Size` stands wherever an int would, and is a polynomial in the free extents of a segment's
inputs. Lowerings and passes need not know. Arithmetic gives another `Size`. A comparison is
answered for the *hint*, the value in the run that is being planned, and leaves a condition that
later runs must meet. Anything else, such as `range` or `float`, raises `NeedsConstant`.

A condition that other lengths would fail costs another compilation. So code that merely optimizes
asks `below`, `equals` and `divides`, which say no when the answer varies. Cost models read `hint`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tflrun.classes import cached_property
from tflrun.ir.size_formulas import Monomial, Polynomial, SizeFormulas
from tflrun.ir.types import Array

_GROWTH = 16  # tiles and tasks are chosen for the hint, and suit sizes up to this many times it
_PROBES = 256

if TYPE_CHECKING:
    _Number = int  # so that shapes keep their type
else:
    _Number = object  # C code would read a subclass of int as its hint, and leave no condition


class NeedsConstant(Exception):
    """A free size was used where only a number will do."""


class Size(_Number):
    """An integer that is known only at run time. Equal polynomials are one object."""

    __array_ufunc__ = None  # makes `numpy_scalar + size` call `__radd__`
    __hash__ = object.__hash__

    scope: FreeSizes
    terms: Polynomial
    hint: int

    @cached_property
    def probes(self) -> Array:
        """Its values at other lengths. They only predict whether a condition is worth making."""
        return np.asarray(_value(self.terms, self.scope.probes))

    def __add__(self, other: Any) -> Any:
        terms = _terms_of(other)
        return NotImplemented if terms is None else self.scope.sum([*self.terms, *terms])

    def __mul__(self, other: Any) -> Any:
        terms = _terms_of(other)
        return NotImplemented if terms is None else self.scope.sum(_product(self.terms, terms))

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        return math.prod([self] * exponent)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else self + -_integer(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self.scope.quotient(self, _integer(other))

    def __rfloordiv__(self, other: Any) -> Any:
        return self.scope.quotient(_integer(other), self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def bit_length(self) -> int:
        """Answer for the hint. The condition that this leaves holds for an octave."""
        bits = self.hint.bit_length()
        if not 1 << bits >> 1 <= self < 1 << bits:
            raise NeedsConstant
        return bits

    def __bool__(self) -> bool:
        return not self.scope.is_zero(self)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else not self - other

    def __lt__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else self.scope.is_negative(self - other)

    def __le__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else self - 1 < other

    def __gt__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else not self <= other

    def __ge__(self, other: Any) -> Any:
        return NotImplemented if _terms_of(other) is None else not self < other

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsConstant

    __int__ = __float__ = __array__ = __round__ = __invert__ = __rdivmod__ = __index__
    __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __rtruediv__ = __index__
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __truediv__ = __index__

    def __repr__(self) -> str:
        return self.scope.text(self.terms)


class FreeSizes:
    """The free sizes of one segment, and the conditions that its code puts on them.

    A monomial is a product of *atoms*. An atom is a parameter, or a quotient that does not cancel.
    """

    def __init__(self) -> None:
        self.atoms: list[int | tuple[int, int]] = []  # a parameter's number, or a quotient's parts
        self.probes: list[Array] = []  # of each atom
        self.bounds: list[list[int]] = []  # of each parameter, inclusive
        self.hints: list[int] = []  # of each parameter
        self._values: list[int] = []  # of each atom, at the hints
        self._known: dict[object, Size] = {}  # by a polynomial, a parameter's hint, or a quotient
        self._not_negative: dict[Size, None] = {}
        self._not_zero: dict[Size, None] = {}
        self._allowed = np.ones(_PROBES, bool)  # the probes that meet every condition

    def parameter(self, hint: int) -> Size:
        """Return the parameter for an extent. Extents that are equal now are taken to stay so."""
        if hint not in self._known:
            rng = np.random.default_rng(len(self.bounds))
            probes = hint + (rng.random(_PROBES) ** 3 * (_GROWTH - 1) * hint).astype(np.int64)
            probes[0] = hint
            self._known[hint] = self._atom(len(self.bounds), hint, probes)
            self.hints.append(hint)
            self.bounds.append([2, _GROWTH * hint])  # an extent of 1 broadcasts, so it is no size
        return self._known[hint]

    def number_of(self, parameter: Size) -> int:
        atom = self.atoms[parameter.terms[0][0][0]]
        assert isinstance(atom, int)
        return atom

    def sum(self, terms: Iterable[tuple[Monomial, int]]) -> int:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        key = tuple(sorted([term for term in total.items() if term[1]], key=_rank, reverse=True))
        if not key or not key[0][0]:
            return key[0][1] if key else 0
        if key not in self._known:
            size = self._known[key] = Size()
            size.scope, size.terms, size.hint = self, key, _value(key, self._values)
        return self._known[key]

    def quotient(self, numerator: int, divisor: int) -> int:
        """Return numerator // divisor."""
        if divisor < 0:
            numerator, divisor = -numerator, -divisor
        whole, rest = self.divided(numerator, divisor)
        if type(rest) is int and (type(divisor) is int or not rest):
            return whole + (rest and rest // divisor)
        if isinstance(rest, Size) and type(divisor) is int:
            if rest.terms[0][1] < 0:
                return whole - self.quotient(divisor - 1 - rest, divisor)
            common = math.gcd(divisor, *(c for monomial, c in rest.terms if monomial))
            whole += (constant := dict(rest.terms).get((), 0)) // divisor
            rest = self.divided(rest - constant, common)[0] + constant % divisor // common
            divisor //= common
        value = hint(rest) // hint(divisor)
        if below(rest, (value + 1) * divisor) and below(value * divisor - 1, rest):
            return whole + value
        if (rest, divisor) not in self._known:
            probes = _probes(rest) // np.maximum(_probes(divisor), 1)
            self._known[rest, divisor] = self._atom((rest, divisor), value, probes)
        atom: int = self._known[rest, divisor]
        return whole + atom

    def is_negative(self, size: int) -> bool:
        """Answer for the hint, and make that answer a condition."""
        negative = hint(size) < 0
        if isinstance(margin := -1 - size if negative else size, Size):
            self._require_not_negative(margin)
        return negative

    def is_zero(self, size: Size) -> bool:
        """Answer for the hint, and make that answer a condition."""
        if not size.hint:
            return bool(size >= 0 >= size)
        if size not in self._not_zero:
            self._not_zero[size] = None
            self._allowed &= size.probes != 0
        return False

    def stays_negative(self, size: Size) -> bool:
        """Return whether it is negative at every probe, and if so make that a condition."""
        return not (self._allowed & (size.probes >= 0)).any() and size < 0

    def conditions(self) -> list[int]:
        """Return the sizes that must not be negative, except those that `bounds` settle."""
        signs = [size for size in self._not_negative if self.limits(size)[0] < 0]
        ranges = {size: self.limits(size) for size in self._not_zero}
        return signs + [size * size - 1 for size, (low, high) in ranges.items() if low <= 0 <= high]

    def formulas(self, results: Iterable[int]) -> SizeFormulas:
        """Return some sizes as data, from which a run can compute them."""
        atoms = [
            atom if isinstance(atom, int) else (polynomial(atom[0]), polynomial(atom[1]))
            for atom in self.atoms
        ]
        return SizeFormulas(tuple(atoms), tuple(map(polynomial, results)))

    def text(self, terms: Polynomial) -> str:
        def factor(number: int) -> str:
            atom = self.atoms[number]
            return f"n{atom}" if isinstance(atom, int) else f"floor({atom[0]}, {atom[1]})"

        parts = ["*".join([str(c)] * (c != 1 or not m) + [*map(factor, m)]) for m, c in terms]
        text = " + ".join(parts).replace("+ -", "- ")
        return f"({text})" if len(parts) > 1 else text

    def _atom(self, atom: int | tuple[int, int], value: int, probes: Array) -> Size:
        self.atoms.append(atom)
        self._values.append(value)
        self.probes.append(probes)
        size = self.sum([((len(self.atoms) - 1,), 1)])
        assert isinstance(size, Size)
        return size

    def divided(self, numerator: int, divisor: int) -> tuple[int, int]:
        """Return (q, r) with numerator = q * divisor + r, by long division of polynomials."""
        (leading, scale), whole = polynomial(divisor)[0], 0
        while True:
            for monomial, coefficient in polynomial(numerator):
                if (
                    coefficient
                    and not coefficient % scale
                    and Counter(leading) <= Counter(monomial)
                ):
                    left = tuple((Counter(monomial) - Counter(leading)).elements())
                    step = self.sum([(left, coefficient // scale)])
                    whole, numerator = whole + step, numerator - step * divisor
                    break
            else:
                return whole, numerator

    def _require_not_negative(self, size: Size) -> None:
        if size in self._not_negative:
            return
        self._not_negative[size] = None
        self._allowed &= size.probes >= 0
        (monomial, slope), *others = size.terms
        atom = self.atoms[monomial[0]]
        if len(monomial) == 1 and isinstance(atom, int) and not any(m for m, _ in others):
            constant, bounds = sum(c for _, c in others), self.bounds[atom]
            if slope > 0:
                bounds[0] = max(bounds[0], -(constant // slope))
            else:
                bounds[1] = min(bounds[1], constant // -slope)

    def limits(self, size: int) -> tuple[int, int]:
        """Bound a size by interval arithmetic."""
        low = high = 0
        for monomial, coefficient in polynomial(size):
            ends = [coefficient]
            for number in monomial:
                ends = [end * factor for end in ends for factor in self._atom_range(number)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _atom_range(self, number: int) -> list[int]:
        atom = self.atoms[number]
        if isinstance(atom, int):
            return self.bounds[atom]
        return [a // max(b, 1) for a in self.limits(atom[0]) for b in self.limits(atom[1])]


def is_free(*numbers: object) -> bool:
    return any(type(number) is Size for number in numbers)


def integer(number: Any) -> int:
    """Return a NumPy integer as an int, and a size as it is."""
    return number if type(number) is Size else int(number)


def hint(number: int) -> int:
    """Return a size's value in the run being planned, for estimates. It adds no condition."""
    return number.hint if type(number) is Size else number


def largest(number: int) -> int:
    """Return a bound on a size at every length that the guards allow."""
    return number.scope.limits(number)[1] if type(number) is Size else number


def below(a: int, b: int) -> bool:
    """Return whether a < b can be relied on. False promises nothing."""
    gap = a - b
    return gap.scope.stays_negative(gap) if type(gap) is Size else gap < 0


def equals(a: int, b: int) -> bool:
    """Return whether a == b at every length. False promises nothing."""
    return a is b if type(a) is Size or type(b) is Size else a == b


def divides(divisor: int, number: int) -> bool:
    """Return whether `divisor` divides `number` at every length. False promises nothing."""
    for size in (divisor, number):
        if type(size) is Size:
            return equals(size.scope.divided(number, divisor)[1], 0)
    return not number % divisor


def common_divisor(a: int, b: int) -> int:
    """Return the greatest common divisor or, among free sizes, some common divisor."""
    if type(a) is not Size and type(b) is not Size:
        return math.gcd(a, b)
    for one, other in ((a, b), (b, a)):
        if not equals(one, 0) and divides(one, other):
            return abs(one)
    return math.gcd(*(coefficient for _, coefficient in (*polynomial(a), *polynomial(b))))


def fitted(tile: int, extent: int) -> int:
    """Return a constant tile, of at most `tile` positions, that is no longer than the extent."""
    if type(extent) is not Size:
        return min(tile, extent)
    tile = tile if tile <= extent.hint else 1 << extent.hint.bit_length() - 1
    return min(tile, extent)


def slice_of(cut: slice, extent: int) -> tuple[int, int, int]:
    """Return the start, the length and the step of a Python slice of an axis."""
    step = 1 if cut.step is None else integer(cut.step)
    first, last = (0, extent) if step > 0 else (extent - 1, -1)

    def bound(given: int | None, default: int) -> int:
        if given is None:
            return default
        place = integer(given) + (extent if given < 0 else 0)
        return max(min(first, last), min(place, max(first, last)))

    start = bound(cut.start, first)
    return start, max(-((start - bound(cut.stop, last)) // step), 0), step


def polynomial(number: int) -> Polynomial:
    return number.terms if type(number) is Size else (((), number),)


def _terms_of(other: Any) -> Polynomial | None:
    """Return None for an expression, whose own operators take sizes."""
    if isinstance(other, float | np.floating | np.ndarray):
        raise NeedsConstant
    return polynomial(integer(other)) if isinstance(other, int | np.integer | Size) else None


def _integer(other: Any) -> int:
    if _terms_of(other) is None:
        raise NeedsConstant
    return integer(other)


def _product(a: Polynomial, b: Polynomial) -> list[tuple[Monomial, int]]:
    return [(tuple(sorted(m + n)), c * d) for m, c in a for n, d in b]


def _rank(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """Order monomials by degree first, so that long division ends."""
    return len(term[0]), term[0][::-1]


def _value(terms: Polynomial, atoms: list[Any]) -> Any:
    return sum(math.prod([atoms[atom] for atom in monomial], start=c) for monomial, c in terms)


def _probes(number: int) -> Any:
    return number.probes if type(number) is Size else number
