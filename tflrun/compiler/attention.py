"""Recognizes attention among lowered kernels, and makes it one kernel with an `Attention` core.

Composites, the custom operator and plain operators all lower to the same chain: a product, maps
that scale and mask it, the three kernels of a softmax, and a second product. Reshapes and
transposes between them leave no kernels. The pass walks that chain backwards. Fusion later drops
what nothing reads, and merges the equal kernels with which each layer prepares the same mask.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import numpy as np

from tflrun.ir.attention import LEAST_EXTENT, Attention
from tflrun.ir.buffer import Buffer
from tflrun.ir.builder import Builder, Position
from tflrun.ir.expr import TRUE, Expr, constant, substitute
from tflrun.ir.functions import exp, not_equal, where
from tflrun.ir.index import Index, coordinates, positioned, ravel, unravel
from tflrun.ir.kernel import ACCUMULATOR, Contract, Kernel, Segment, Store, accumulator
from tflrun.ir.layout import Layout
from tflrun.ir.reduction import Combine, reduce
from tflrun.ir.sizes import equals, hint
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT32, Shape
from tflrun.ir.view import Load, View, replace_loads

_WIDEST_HEAD = 1024  # attention across channels has wider ones, and few scores to save
_LONGEST_CHAIN = 8  # maps between the first product and the softmax
# A key is masked if its bias lies this far below the largest of its row. Its share is then exactly
# 0, unless scores differ by as much. A row whose keys all have one huge bias stays an average.
_MASKING_GAP = 1e8
_MASKING_FILL = -1e4  # a score that is replaced by this or less is masked
_MASKED = -1e38
_LARGEST = float(np.finfo(FLOAT32).max)
T = TypeVar("T")


class _Score(NamedTuple):
    """A score as a function of the first product. The fields are those of `Attention`."""

    scale: float = 1
    cap: float = 0
    bias: Expr | None = None


def fuse_attention(segment: Segment) -> Segment:
    if not any(kernel.kind == "reduce" for kernel in segment.kernels):
        return segment
    matcher = _Matcher(segment)
    kernels = [new for old in segment.kernels for new in matcher.fused(old) or [old]]
    return replace(segment, kernels=kernels)


class _Matcher:
    def __init__(self, segment: Segment) -> None:
        self._readers = Counter(buffer for kernel in segment.kernels for buffer in kernel.reads)
        self._readers.update(view.buffer for view in segment.outputs)
        self._writers: dict[Buffer, list[Kernel]] = defaultdict(list)
        for kernel in segment.kernels:
            for buffer in kernel.writes:
                self._writers[buffer].append(kernel)

    def fused(self, second: Kernel) -> list[Kernel] | None:
        """Return the kernels that replace this one, if it is attention's second product."""
        if not (mixing := _matrices(second)):
            return None
        shares, v = self._before_copy(mixing[0]), _transposed(mixing[1])
        whole = shares.layout.is_dense and shares.size == shares.buffer.size
        softmax = self._writer(shares.buffer) if whole else None
        scores = softmax and self._softmax_input(softmax, shares.shape[-1])
        chain = scores and self._chain(scores.buffer, readers=3)
        if not softmax or not scores or not chain or not (scoring := _matrices(chain[0])):
            return None
        # Where a mask is applied, batch and heads are apart, so it can be shared between heads.
        maps = (step.shape for step in reversed(chain) if not step.core)
        shape = next((each for each in maps if each[-2:] == shares.shape[-2:]), shares.shape)
        at = coordinates(shape)
        value, address = _composed(
            chain, scores.layout.address(unravel(ravel(at, shape), scores.shape))
        )
        if address is ravel(at, shape):
            q, k = scoring
        elif address is ravel(_swapped(at), _swapped(shape)):  # an einsum may put the keys first
            k, q = scoring
        else:
            return None
        if (*q.shape[:-1], k.shape[-2]) != shares.shape or (score := _parsed(value)) is None:
            return None
        if any(extent < LEAST_EXTENT for extent in (*k.shape[-2:], v.shape[-1])):
            return None
        if max(hint(k.shape[-1]), hint(v.shape[-1])) > _WIDEST_HEAD:
            return None
        layouts = [x.layout.reshaped((*shape[:-2], *x.shape[-2:])) for x in (q, k, v)]
        if None in layouts:
            return None
        q, k, v = (View(x.buffer, new) for x, new in zip((q, k, v), layouts, strict=True) if new)
        nodes = tuple(dict.fromkeys(n for step in (*chain, softmax, second) for n in step.nodes))
        build = Builder(softmax.nodes[0], lambda view: np.asarray(view.data))
        core = Attention(q, k, v, score.scale, score.cap)
        if score.bias is not None:
            core = _with_mask(build, core, score.bias, shape)
        shape = (*shape[:-1], v.shape[-1])
        store = Store(second.writes[0], ravel(coordinates(shape), shape), accumulator(FLOAT32))
        return [*build.kernels, Kernel(shape, (store,), core, nodes)]

    def _writer(self, buffer: Buffer, readers: int = 1) -> Kernel | None:
        """Return the one kernel that fills a buffer, in order, if it has this many readers."""
        writers = self._writers[buffer]
        if len(writers) != 1 or self._readers[buffer] != readers:
            return None
        (kernel,) = writers
        fills = kernel.dense_store and kernel.size == buffer.size
        return kernel if fills and buffer.dtype == FLOAT32 else None

    def _before_copy(self, view: View) -> View:
        """Return the same elements where they came from, if a kernel has only copied them."""
        copy = self._writer(view.buffer)
        if copy is None or copy.kind != "permute":
            return view
        value, _ = _composed([copy], view.layout.address(coordinates(view.shape)))
        if not isinstance(value, Load) or value.mask is not TRUE:
            return view
        layout = Layout.of(value.address, view.shape)
        return View(value.payload, layout) if layout else view

    def _softmax_input(self, kernel: Kernel, keys: int) -> View | None:
        """Return the scores, if a kernel is the last of a softmax over rows of `keys` of them."""
        if kernel.core or len(kernel.reads) != 3 or kernel.shape[-1:] != (keys,):
            return None
        rows, (*row, key) = kernel.shape[:-1], coordinates(kernel.shape)
        first = next(load for load in kernel.loads if load.payload is kernel.reads[0])
        if not (layout := Layout.of(first.address, kernel.shape)):
            return None
        views = [View(kernel.reads[0], layout)]
        views += [View(buffer, Layout.dense(rows)) for buffer in kernel.reads[1:]]
        if any(view.dtype != FLOAT32 or view.size != view.buffer.size for view in views):
            return None
        scores, tops, totals = views

        def power(at: Index) -> Expr:
            return exp(scores[(*row, at)] - tops[row])

        formulas = [
            (kernel, power(key) * (1 / totals[row])),
            (self._writer(tops.buffer, 2), reduce("max", keys, lambda at: scores[(*row, at)])),
            (self._writer(totals.buffer), reduce("add", keys, power)),
        ]
        matches = all(writer and writer.stores[0].value is value for writer, value in formulas)
        return scores if matches else None

    def _chain(self, buffer: Buffer, readers: int = 1, maps: int = 0) -> list[Kernel] | None:
        """Return a kernel with a core, and the elementwise maps that lead from it to a buffer."""
        kernel = self._writer(buffer, readers)
        if kernel is None or kernel.core:
            return [kernel] if kernel else None
        if kernel.kind != "reduce" and maps < _LONGEST_CHAIN:
            for source in kernel.reads:
                loads = [load for load in kernel.loads if load.payload is source]
                once = len(loads) == 1 and loads[0].mask is TRUE
                same = once and equals(source.size, buffer.size)
                if same and (earlier := self._chain(source, maps=maps + 1)):
                    return [*earlier, kernel]
        return None


def _swapped(axes: tuple[T, ...]) -> tuple[T, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def _transposed(matrices: View) -> View:
    return matrices.transpose((*range(matrices.ndim - 2), -1, -2))


def _matrices(kernel: Kernel) -> tuple[View, View] | None:
    """Return [*groups, rows, depth] and [*groups, outputs, depth], for a float32 matrix product."""
    core = kernel.core
    if not isinstance(core, Contract) or not core.x.dtype == core.w.dtype == core.dtype == FLOAT32:
        return None
    *groups, batch, height, rows, depth = core.x.shape
    if (batch, height) != (1, 1) or core.sliding != Sliding((1, rows)):
        return None
    x = core.x.layout.reshaped((*groups, rows, depth))
    w = core.w.layout.reshaped((*groups, kernel.shape[-1], depth))
    return (View(core.x.buffer, x), View(core.w.buffer, w)) if x and w else None


def _composed(chain: Sequence[Kernel], address: Index) -> tuple[Expr, Index]:
    """Return an element of a chain's result in terms of an accumulator, and its address."""
    *earlier, last = chain
    position = positioned(unravel(address, last.shape))
    (value,) = substitute([last.stores[0].value], position)
    if not earlier:
        return value, address
    (read,) = (load for load in last.loads if load.payload in earlier[-1].writes)
    inner, address = _composed(earlier, cast(Index, substitute([read.address], position)[0]))
    return replace_loads([value], earlier[-1].writes, lambda _: inner)[0], address


def _parsed(expr: Expr) -> _Score | None:
    """Match scaling, capping and adding a bias, in that order, and then selecting by a mask."""
    if expr.op != "where":
        return _biased(expr)
    condition, kept, fill = expr.args
    if kept.is_constant:
        condition, kept, fill = ~condition, fill, kept
    masks = fill.is_constant and fill.payload <= _MASKING_FILL
    if not masks or ACCUMULATOR in condition.variables or not (score := _biased(kept)):
        return None
    bias = constant(0, FLOAT32) if score.bias is None else score.bias
    return score._replace(bias=where(condition, bias, min(float(fill.payload), _MASKED)))


def _biased(expr: Expr) -> _Score | None:
    if expr.op != "add":
        return _scaled(expr)
    term, rest = sorted(expr.args, key=lambda arg: ACCUMULATOR in arg.variables)
    if ACCUMULATOR in term.variables or not (score := _biased(rest)):
        return None
    return score._replace(bias=term if score.bias is None else score.bias + term)


def _scaled(expr: Expr) -> _Score | None:
    if expr is accumulator(FLOAT32):
        return _Score()
    if expr.op == "tanh":
        score = _scaled(expr.args[0])
        return score._replace(cap=1) if score and not score.cap else None
    if expr.op not in ("mul", "div", "min", "max"):
        return None
    rest, other = expr.args[::-1] if expr.op == "mul" and expr.args[0].is_constant else expr.args
    if not other.is_constant or not (score := _scaled(rest)):
        return None
    number = float(other.payload)
    if expr.op in ("min", "max"):  # DIV keeps its quotient finite
        return score if number == (_LARGEST if expr.op == "min" else -_LARGEST) else None
    if not 1e-6 < abs(number) < 1e6:  # applying it to q instead must not overflow
        return None
    factor = number if expr.op == "mul" else 1 / number
    return _Score(score.scale, score.cap * factor) if score.cap else _Score(score.scale * factor)


def _with_mask(build: Builder, core: Attention, bias: Expr, shape: Shape) -> Attention:
    """Emit the bias, with -inf for the keys that it masks, and the bounds of each row's others."""
    keys = shape[-1]
    rows = tuple(n if f"i{axis}" in bias.variables else 1 for axis, n in enumerate(shape[:-1]))
    given = build.map((*rows, keys), FLOAT32, lambda _: bias)
    tops = build.map(rows, FLOAT32, lambda row: reduce("max", keys, lambda at: given[(*row, at)]))

    def marked(at: Position) -> Expr:
        return where(given[at] - tops[at[:-1]] < -_MASKING_GAP, -np.inf, given[at])

    def bound(combine: Combine, otherwise: int) -> View:
        def of_row(row: Position) -> Expr:
            def position(key: Index) -> Expr:
                return where(not_equal(marks[(*row, key)], -np.inf), key, otherwise)

            return reduce(combine, keys, position)

        return build.map(rows, INT32, of_row).broadcast(shape[:-1])

    marks = build.map(given.shape, FLOAT32, marked)
    first, last = bound("min", keys - 1), bound("max", 0)
    return replace(core, bias=marks.broadcast(shape), first=first, last=last)
