"""The algebra of Winograd's convolution along one axis.

`outputs` results of a filter with `taps` take only `outputs + taps - 1` products. Both operands are
read as polynomials and evaluated at that many points, and the products of those values give the
results back. The points are 0, pairs of opposites, which share half of their sums, and infinity.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tflrun.backends.cpu.llvm.native import fma
from tflrun.ir.expr import Expr

# By the number of points. Those near 1 lose the fewest digits; with four, integers stay integers.
_PAIRS: dict[int, tuple[float, ...]] = {4: (1,), 6: (0.625, 1.5), 8: (0.5, 1, 2)}


class Scheme(NamedTuple):
    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def evaluate_input(self, x: Sequence[Expr]) -> list[Expr]:
        """Return, for each point, the inputs times the polynomial that is 0 at all the others."""

        def vanishing(terms: Sequence[Expr], roots: Sequence[float]) -> Sequence[Expr]:
            for root in roots:
                terms = [_plus(b, -root * root, a) for a, b in zip(terms, terms[2:], strict=False)]
            return terms

        pairs = _PAIRS[self.points]
        values = [*vanishing(x[:-1], pairs)]
        for point in pairs:
            odd, even = vanishing(x[1:-1], [other for other in pairs if other != point])
            values += [_plus(even, point, odd), _plus(even, -point, odd)]
        return [*values, *vanishing(x[1:], pairs)]

    def filter_matrix(self, scale: int) -> list[list[float]]:
        """Return, for each point, the factor of each tap in the filter's value there."""
        if self.taps == 1:
            return [[1]]
        pairs, zeros = _PAIRS[self.points], [0.0] * (self.taps - 1)
        rows = [[scale / math.prod(-point * point for point in pairs), *zeros]]
        for point in pairs:
            weight = 2 * point**2 * math.prod(point**2 - p**2 for p in pairs if p != point)
            for signed in (point, -point):
                rows.append([signed**tap * scale / weight for tap in range(self.taps)])
        return [*rows, [*zeros, scale]]

    def combine(self, products: Sequence[Expr]) -> list[Expr]:
        """Return the results: result n sums each product times its point to the power of n."""
        pairs = list(zip(_PAIRS[self.points], products[1::2], products[2::2], strict=False))
        ends = {0: products[0], self.outputs - 1: products[-1]}  # where 0 and infinity count
        results = []
        for power in range(self.outputs):
            terms = [(a - b if power % 2 else a + b, point**power) for point, a, b in pairs]
            total = ends[power] if power in ends else _times(*terms.pop(0))
            for term, factor in terms:
                total = _plus(total, factor, term)
            results.append(total)
        return results


def _plus(total: Expr, factor: float, term: Expr) -> Expr:
    if abs(factor) == 1:
        return total + term if factor > 0 else total - term
    return fma(term, factor, total)


def _times(term: Expr, factor: float) -> Expr:
    return term * (factor if term.dtype.kind == "f" else int(factor))
