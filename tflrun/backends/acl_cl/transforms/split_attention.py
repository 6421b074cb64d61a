"""Shares the keys of attention with few rows among work-groups, as a decoder's token needs.

Each work-group gives the sums of its own keys, and a map then merges them.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import numpy as np

from tflrun.backends.acl_cl.prologues import FEW_ROWS
from tflrun.classes import dataclass
from tflrun.ir.attention import Attention
from tflrun.ir.expr import substitute
from tflrun.ir.functions import exp, maximum
from tflrun.ir.index import coordinates, ravel
from tflrun.ir.kernel import ACCUMULATOR, Kernel, Segment, Store, accumulator
from tflrun.ir.types import FLOAT32, Array, Shape
from tflrun.ir.view import View

_SUMMARY = 4  # columns, so that each part starts a vector
_MOST_PARTS = 8
_LEAST_KEYS = 64  # in a part


@dataclass(frozen=True, slots=True)
class PartialAttention(Attention):
    """Attention over each of `parts` disjoint sets of the keys, which may be chosen in any way.

    The kernel's shape is [*groups, rows, parts, width + 4]. A part has the sums of v, weighted by
    exp(score - top), and then `top`, the total of those weights, and two zeros.
    """

    parts: int = 1

    def fits(self, shape: Shape) -> bool:
        whole = (*shape[:-2], shape[-1] - _SUMMARY)
        return shape[-2] == self.parts and Attention.fits(self, whole)

    def evaluate(self, read: Callable[[View], Array]) -> Array:
        """Put every key in the first part, with the `top` that makes its total 1."""
        whole = Attention.evaluate(self, read)
        parts = np.zeros((*whole.shape[:-1], self.parts, whole.shape[-1] + _SUMMARY), FLOAT32)
        parts[..., 0, :-_SUMMARY], parts[..., 0, 1 - _SUMMARY] = whole, 1
        parts[..., 1:, -_SUMMARY] = -np.inf
        return parts


def split_attention(segment: Segment, units: int) -> Segment:
    return replace(segment, kernels=[part for k in segment.kernels for part in _split(k, units)])


def _split(kernel: Kernel, units: int) -> Iterator[Kernel]:
    core, (*outer, width) = kernel.core, kernel.shape or (1,)
    parts = 1
    if isinstance(core, Attention) and outer[-1] <= FEW_ROWS:
        parts = min(units // math.prod(outer), core.k.shape[-2] // _LEAST_KEYS, _MOST_PARTS)
    if parts < 2 or not isinstance(core, Attention):
        yield kernel
        return
    partials = View.new((*outer, parts, width + _SUMMARY), FLOAT32)
    in_order = ravel(coordinates(partials.shape), partials.shape)
    yield replace(
        kernel,
        shape=partials.shape,
        stores=(Store(partials.buffer, in_order, accumulator(FLOAT32)),),
        core=PartialAttention(**{f.name: getattr(core, f.name) for f in fields(core)}, parts=parts),
    )
    *row, column = coordinates(kernel.shape)
    tops = [partials[(*row, part, width)] for part in range(parts)]
    top = functools.reduce(maximum, tops)
    sums, total = (
        functools.reduce(
            operator.add, (exp(tops[n] - top) * partials[(*row, n, at)] for n in range(parts))
        )
        for at in (column, width + 1)
    )
    merged = {ACCUMULATOR: sums * (1 / total)}
    yield replace(kernel.with_expressions(lambda each: substitute(each, merged)), core=None)
