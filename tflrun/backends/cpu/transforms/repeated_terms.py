"""Stores a costly term that a reduce would compute in each pass over a row, such as softmax's exp.

Fusion repeats such terms to save a GPU a launch. On the CPU another kernel costs little, and its
result stays in the cache.
"""

import math
from collections import Counter

from tflrun.backends.cpu.llvm.emitter import work
from tflrun.backends.cpu.llvm.legalize import legal
from tflrun.backends.cpu.transforms.rewriter import Rewriter, kernel_pass
from tflrun.ir.expr import Expr, rewrite, substitute, walk
from tflrun.ir.index import Index, coordinate, coordinates
from tflrun.ir.kernel import Kernel
from tflrun.ir.reduction import STEP, reductions
from tflrun.ir.sizes import equals, hint

_LEAST_WORK = 12  # instructions, for a term to be worth a store and a load
_LEAST_TERMS = 4096  # for the terms to be worth a kernel


@kernel_pass
def cache_repeated_terms(kernel: Kernel, out: Rewriter) -> Kernel:
    if kernel.kind != "reduce":
        return kernel
    at, rank = coordinates(kernel.shape), kernel.row_rank
    parts = reductions(kernel.expressions)
    extent = max((part.extent for part in parts), key=hint)
    shape = (*kernel.shape[:rank], extent)
    if hint(math.prod(shape)) < _LEAST_TERMS:
        return kernel
    passes = Counter(t for part in parts if equals(part.extent, extent) for t in _terms(part.body))
    as_stored: dict[Expr, Expr] = {}  # storing a whole row is one more pass over it
    if kernel.shape == shape:
        as_stored = dict(zip(passes, substitute(list(passes), {STEP: at[-1]}), strict=True))
    everything = set(walk(kernel.expressions))
    repeated = [t for t, count in passes.items() if count > 1 or as_stored.get(t) in everything]
    term = max(repeated, key=lambda each: each.depth, default=None)
    if term is None or work(legal([term]), frozenset([STEP])) < _LEAST_WORK:
        return kernel

    kept = out.map("keep", shape, lambda position: substitute([term], {STEP: position[-1]})[0])
    instead = {term: kept[(*at[:rank], coordinate(STEP, extent))]}
    if as_stored:
        instead[as_stored[term]] = kept[at]
    return kernel.with_expressions(
        lambda roots: rewrite(roots, lambda e: instead.get(e, e), lambda e: bool(e.buffers))
    )


def _terms(body: Expr) -> list[Expr]:
    """Return the subexpressions that depend on the reduction's step."""
    return list(walk([body], lambda e: STEP in e.variables and not isinstance(e, Index)))
