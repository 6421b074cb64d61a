"""Index expressions, which track their range and simplify themselves.

Reshaping and fusing produce divisions, remainders and bounds checks. Most cancel, and what is left
shows a backend which accesses are contiguous. An `Index` is an int32 `Expr` with one of these ops:

| op         | args      | payload                  | value                                       |
|------------|-----------|--------------------------|---------------------------------------------|
| constant   |           | the value                |                                             |
| size       |           | a free size              | known when the run starts                   |
| coordinate |           | (name, extent)           | 0 to extent - 1                             |
| linear     | terms     | (coefficients, constant) | the weighted sum                            |
| quotient   | numerator | the divisor              | rounded down; the numerator is at least 0   |
| modulo     | numerator | the divisor              | the remainder of that division              |
| bounded    | any int32 | (low, high)              | the argument, known to lie in that range    |

Any number in a payload may be a free size.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeVar, overload

import numpy as np

from tflrun.ir.expr import FALSE, TRUE, Expr, Term, constant, walk
from tflrun.ir.functions import clamp
from tflrun.ir.sizes import Size, below, common_divisor, divides, equals, hint, integer
from tflrun.ir.types import BOOL, INT32, Shape

Terms = dict["Index", int]
_INTEGERS = (int, np.integer, Size)
_MAX_SORT_KEY = 256
_cached = lru_cache(maxsize=4096)  # only for results that cannot keep a buffer alive
R = TypeVar("R")


def _cached_unless_it_loads(function: Callable[[Index, int], R]) -> Callable[[Index, int], R]:
    """Cache a function of an index, except for an index that would keep a buffer alive."""
    cached = _cached(function)
    return lambda index, number: (function if index.buffers else cached)(index, number)


class Index(Expr):
    __slots__ = ("high", "low", "offset", "sort_key")

    args: tuple[Any, ...]
    low: int
    high: int  # inclusive
    offset: int  # its constant part
    sort_key: str  # orders the terms of a sum the same way in every process

    def _complete(self) -> None:
        self.sort_key = "" if self.op == "constant" else f"{self.op}{self.payload}"
        self.offset = self.payload[1] if self.op == "linear" else 0
        if self.op in ("constant", "size"):
            self.low = self.high = self.offset = self.payload
        elif self.op == "coordinate":
            self.low, self.high = 0, self.payload[1] - 1
            self.variables = frozenset([self.payload[0]])
        elif self.op == "bounded":
            self.low, self.high = self.payload
        else:
            self.sort_key += "".join([arg.sort_key for arg in self.args])
            if len(self.sort_key) > _MAX_SORT_KEY:  # shared arguments would double it at each level
                self.sort_key = (
                    f"{self.sort_key[:_MAX_SORT_KEY]}{zlib.crc32(self.sort_key.encode())}"
                )
            self.divisions += self.op != "linear"
            if self.op == "linear":
                self.low, self.high = _range(self.terms, self.offset)
            elif self.op == "modulo":
                self.low, self.high = 0, self.payload - 1
            else:
                self.low = self.args[0].low // self.payload
                self.high = self.args[0].high // self.payload

    def with_args(self, args: Sequence[Any]) -> Index:
        if self.op == "linear":
            return weighted_sum(zip(args, self.payload[0], strict=True), self.offset)
        if self.op == "bounded":
            return _bounded(args[0], self.low, self.high)
        return (_quotient if self.op == "quotient" else _modulo)(args[0], self.payload)

    @property
    def terms(self) -> Terms:
        """The coefficient of each term, as a new dictionary. The constant part is `offset`."""
        if self.op == "linear":
            return dict(zip(self.args, self.payload[0], strict=True))
        return {} if self.op in ("constant", "size") else {self: 1}

    @property
    def alignment(self) -> int:
        """The largest number known to divide every value; 0 if the only value is 0."""
        return reduce(common_divisor, self.terms.values(), abs(self.offset))

    def stride(self, along: Index) -> int | None:
        """Return the change per step of one coordinate, or None if that is not constant."""
        terms = self.terms
        step = terms.pop(along, 0)
        return step if all(along.variables.isdisjoint(term.variables) for term in terms) else None

    def within(self, extent: int) -> Expr:
        return TRUE if self.stays_within(extent) else _within(self, extent)

    def stays_within(self, extent: int) -> bool:
        return below(self.high, extent) and below(-1, self.low)

    @overload
    def __add__(self, other: Index | int) -> Index: ...
    @overload
    def __add__(self, other: Term) -> Expr: ...
    def __add__(self, other: Term) -> Expr:
        if isinstance(other, _INTEGERS):
            return _shifted(self, integer(other))
        if isinstance(other, Index):
            return weighted_sum([(self, 1), (other, 1)])
        return super().__add__(other)

    @overload
    def __sub__(self, other: Index | int) -> Index: ...
    @overload
    def __sub__(self, other: Term) -> Expr: ...
    def __sub__(self, other: Term) -> Expr:
        if isinstance(other, Index):
            return weighted_sum([(self, 1), (other, -1)])
        return self + -integer(other) if isinstance(other, _INTEGERS) else super().__sub__(other)

    @overload
    def __mul__(self, other: int) -> Index: ...
    @overload
    def __mul__(self, other: Term) -> Expr: ...
    def __mul__(self, other: Term) -> Expr:
        if isinstance(other, _INTEGERS):
            return weighted_sum([(self, integer(other))])
        return super().__mul__(other)

    def __radd__(self, other: int) -> Index:  # type: ignore[override]
        return self + other

    def __rsub__(self, other: int) -> Index:  # type: ignore[override]
        return -self + other

    def __rmul__(self, other: int) -> Index:  # type: ignore[override]
        return self * other

    def __neg__(self) -> Index:
        return self * -1

    def __floordiv__(self, divisor: int) -> Index:
        return _quotient(self, integer(divisor))

    def __mod__(self, divisor: int) -> Index:
        return _modulo(self, integer(divisor))

    def __lt__(self, other: Term) -> Expr:
        gap = self - other
        return _is_negative(gap) if isinstance(gap, Index) else super().__lt__(other)

    def __le__(self, other: Term) -> Expr:
        gap = self - other
        return _is_negative(gap - 1) if isinstance(gap, Index) else super().__le__(other)

    def __gt__(self, other: Term) -> Expr:
        gap = self - other
        return _is_negative(-gap) if isinstance(gap, Index) else super().__gt__(other)

    def __ge__(self, other: Term) -> Expr:
        gap = self - other
        return _is_negative(-gap - 1) if isinstance(gap, Index) else super().__ge__(other)


class _IsNegative(Expr):
    """`index < 0`. It folds to a constant if a rewrite narrows the index's range enough."""

    __slots__ = ()

    def with_args(self, args: Sequence[Any]) -> Expr:
        return _is_negative(args[0])


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else _constant(integer(value))


@_cached
def _constant(value: int) -> Index:
    return Index.make("size" if type(value) is Size else "constant", (), INT32, value)


@_cached
def coordinate(name: str, extent: int) -> Index:
    if below(extent, 2):
        return as_index(0)
    return Index.make("coordinate", (), INT32, (name, integer(extent)))


@_cached
def coordinates(shape: Shape) -> tuple[Index, ...]:
    """Return the coordinates i0, i1, ... of a kernel of this shape."""
    return tuple([coordinate(f"i{axis}", extent) for axis, extent in enumerate(shape)])


def positioned(at: Sequence[Index]) -> dict[str, Expr]:
    """Return the substitution that replaces a kernel's coordinates with the position `at`."""
    return {f"i{axis}": index for axis, index in enumerate(at)}


def clamped(value: Expr, low: int, high: int) -> Index:
    """Clamp any integer expression into an index, so that an address from data stays in bounds."""
    if isinstance(value, Index) and below(low - 1, value.low) and below(value.high, high + 1):
        return value
    limits = np.iinfo(value.dtype)
    least, most = max(limits.min, -(2**32)), min(limits.max, 2**32)  # sizes compute in 64 bits
    if least < low or most > high:
        value = clamp(value, max(low, least), min(high, most))
    return _bounded(value.cast(INT32), low, high)


def has_free_sizes(roots: Iterable[Expr]) -> bool:
    def is_free(payload: Any) -> bool:
        return any(map(is_free, payload)) if type(payload) is tuple else type(payload) is Size

    return any(is_free(expr.payload) for expr in walk(roots))


def ravel(at: Sequence[Index], shape: Shape) -> Index:
    """Return the row-major offset of a position."""
    return weighted_sum(zip(at, dense_strides(tuple(shape)), strict=True))


def unravel(flat: Index, shape: Shape) -> tuple[Index, ...]:
    """Return the position at a row-major offset."""
    strides = dense_strides(tuple(shape))
    axes = zip(shape, strides, strict=True)
    return tuple([as_index(0) if n == 1 else flat // stride % n for n, stride in axes])


@_cached
def dense_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def weighted_sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """Return offset + sum(index * weight), simplified."""
    parts = tuple(parts)
    for part, _ in parts:
        if part.buffers:
            return _weighted_sum(parts, offset)
    return _cached_weighted_sum(parts, offset)


def _weighted_sum(parts: tuple[tuple[Index, int], ...], offset: int) -> Index:
    terms: Terms = {}
    for part, weight in parts:
        offset += weight * part.offset
        if part.op == "constant":
            continue
        for term, coefficient in part.terms.items():
            terms[term] = terms.get(term, 0) + weight * coefficient
    rejoined = _rejoined(terms, offset)
    return _linear(terms, offset) if rejoined is None else rejoined


_cached_weighted_sum = _cached(_weighted_sum)


@_cached_unless_it_loads
def _shifted(index: Index, amount: int) -> Index:
    return _linear(index.terms, index.offset + amount)


@_cached_unless_it_loads
def _within(index: Index, extent: int) -> Expr:
    return (index >= 0) & (index < extent)


def _linear(terms: Terms, offset: int) -> Index:
    ordered = sorted(
        [item for item in terms.items() if item[1]],
        key=lambda item: (-abs(hint(item[1])), item[0].sort_key),
    )
    if not ordered:
        return as_index(offset)
    args, coefficients = zip(*ordered, strict=True)
    if coefficients == (1,) and equals(offset, 0):
        return ordered[0][0]
    return Index.make("linear", args, INT32, (coefficients, offset))


def _rejoined(terms: Terms, offset: int) -> Index | None:
    """Return the sum with one `d * (x // d) + x % d` replaced by x, or None if it has none."""
    for low_part, weight in terms.items():
        if low_part.op != "modulo" or not weight:
            continue
        whole, divisor = low_part.args[0], low_part.payload
        upper = whole // divisor
        for high_part, high_weight in terms.items():
            if not equals(high_weight, weight * divisor):
                continue
            if high_part is upper:
                joined = whole
            elif high_part.op == "modulo" and high_part.args[0].terms.get(upper) == 1:
                above = high_part.args[0] - upper
                joined = (above * divisor + whole) % (divisor * high_part.payload)
            else:
                continue
            rest = [item for item in terms.items() if item[0] not in (low_part, high_part)]
            return weighted_sum([*rest, (joined, weight)], offset)
    return None


def _range(terms: Terms, offset: int) -> tuple[int, int]:
    low = high = offset
    for term, weight in terms.items():
        low += weight * (term.low if weight > 0 else term.high)
        high += weight * (term.high if weight > 0 else term.low)
    return low, high


def _split(index: Index, divisor: int) -> tuple[Index, Index]:
    """Return (a, b) with index = divisor * a + b, where b >= 0 has as few terms as possible."""
    whole = {term: w // divisor for term, w in index.terms.items() if divides(divisor, w)}
    rest = {term: w for term, w in index.terms.items() if term not in whole}
    carried = _range(rest, index.offset)[0] // divisor
    return _linear(whole, carried), _linear(rest, index.offset - carried * divisor)


def _factored(index: Index, multiple: int) -> tuple[int, Index, Index] | None:
    """Return (g, a, b) with index = g * a + b and 0 <= b < g, for a g > 1 dividing `multiple`."""
    for weight in index.terms.values():
        multiple = common_divisor(multiple, weight)
        if equals(multiple, 1):
            break
        upper, lower = _split(index, multiple)
        if below(lower.high, multiple):
            return multiple, upper, lower
    return None


@_cached_unless_it_loads
def _quotient(index: Index, divisor: int) -> Index:
    if equals(divisor, 1):
        return index
    if index.stays_within(divisor):
        return as_index(0)
    whole, rest = _split(index, divisor)
    if below(rest.high, divisor):
        return whole
    if factored := _factored(rest, divisor):
        return whole + factored[1] // (divisor // factored[0])
    if rest.op == "quotient":
        return whole + _quotient(rest.args[0], rest.payload * divisor)
    if rest.op == "modulo" and divides(divisor, rest.payload):
        return whole + _modulo(_quotient(rest.args[0], divisor), rest.payload // divisor)
    return whole + Index.make("quotient", (rest,), INT32, divisor)


@_cached_unless_it_loads
def _modulo(index: Index, divisor: int) -> Index:
    if index.stays_within(divisor):
        return index
    rest = as_index(0) if below(divisor, 2) else _split(index, divisor)[1]
    if below(rest.high, divisor):
        return rest
    if factored := _factored(rest, divisor):
        factor, upper, lower = factored
        return upper % (divisor // factor) * factor + lower
    if rest.op == "modulo" and divides(divisor, rest.payload):
        return _modulo(rest.args[0], divisor)
    return Index.make("modulo", (rest,), INT32, divisor)


def _bounded(value: Expr, low: int, high: int) -> Index:
    if value.is_constant or equals(low, high):
        return as_index(int(value.payload) if value.is_constant else low)
    return Index.make("bounded", (value,), INT32, (low, high))


def _is_negative(index: Index) -> Expr:
    if below(index.high, 0):
        return TRUE
    if below(-1, index.low):
        return FALSE
    if factored := _factored(index, 0):
        return _is_negative(factored[1])
    return _IsNegative.make("lt", (index, constant(0, INT32)), BOOL)
