"""Shortens chains of dependent kernels, for a GPU, where each link costs a barrier or a launch.

It runs after `fuse`, and like that it only moves expressions:

- Two products whose results meet, as in a gated MLP, no longer wait for each other. What combines
  them moves from the second one's epilogue to its reader.
- A concatenation with one reader is computed there, as the halves of a rotary embedding are.
- What fusion has left with one reader is inlined, such as a norm before a quantization.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from tflrun.compiler.fuse import inline, inline_into_readers
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, rewrite, substitute, walk
from tflrun.ir.functions import where
from tflrun.ir.index import coordinates
from tflrun.ir.kernel import ACCUMULATOR, Kernel, Segment, Store
from tflrun.ir.layout import Layout
from tflrun.ir.levels import levels
from tflrun.ir.view import load, masked

_MOST_PARTS = 4  # of a concatenation, since its reader evaluates all of them for each element


def shorten_chains(segment: Segment) -> Segment:
    kept = {view.buffer for view in segment.outputs}
    kernels = list(_separate_siblings(segment.kernels, kept))
    kernels = _inline_concatenations(kernels, kept)
    return replace(segment, kernels=inline_into_readers(kernels, kept))


def _users(kernels: Sequence[Kernel], role: str) -> Mapping[Buffer, list[Kernel]]:
    """Return the kernels that have each buffer among their `reads`, or their `writes`."""
    users = defaultdict(list)
    for kernel in kernels:
        for buffer in getattr(kernel, role):
            users[buffer].append(kernel)
    return users


def _separate_siblings(kernels: Sequence[Kernel], kept: set[Buffer]) -> Iterator[Kernel]:
    level, readers, writers = levels(kernels), _users(kernels, "reads"), _users(kernels, "writes")
    for kernel in kernels:
        result = kernel.writes[0]
        onward = [reader.kind for reader in readers[result]]
        if not kernel.core or len(kernel.stores) > 1 or result in kept or onward != ["reduce"]:
            yield kernel
            continue
        start = max((level[k] + 1 for x in kernel.operands for k in writers[x.buffer]), default=0)
        late = {b for b in kernel.reads if any(level[k] >= start for k in writers[b])}
        yield from _with_epilogue_cut(kernel, late) if late else [kernel]


def _with_epilogue_cut(kernel: Kernel, late: set[Buffer]) -> list[Kernel]:
    """Return the core with the part of its epilogue that reads nothing late, and then the rest."""
    if not (store := kernel.dense_store):
        return [kernel]

    def waits(expr: Expr) -> bool:
        return not late.isdisjoint(expr.buffers)

    operands = {arg for expr in walk([store.value], waits) for arg in expr.args}
    cuts = [arg for arg in operands if ACCUMULATOR in arg.variables and not waits(arg)]
    if len(cuts) != 1:
        return [kernel]
    early = Buffer(kernel.size, cuts[0].dtype)
    (rest,) = rewrite(
        [store.value],
        lambda expr: load(early, store.address) if expr is cuts[0] else expr,
        lambda expr: expr is cuts[0] or waits(expr),
    )
    return [
        replace(kernel, stores=(Store(early, store.address, cuts[0]),)),
        replace(kernel, stores=(replace(store, value=rest),), core=None),
    ]


def _inline_concatenations(kernels: Sequence[Kernel], kept: set[Buffer]) -> list[Kernel]:
    readers = _users(kernels, "reads")
    instead: dict[Kernel, Kernel | None] = {}
    for buffer, parts in _users(kernels, "writes").items():
        if not 1 < len(parts) <= _MOST_PARTS or buffer in kept or len(readers[buffer]) != 1:
            continue
        (reader,) = readers[buffer]
        untouched = instead.keys().isdisjoint([reader, *parts])
        whole = _as_one_map(parts) if untouched and not reader.core else None
        if whole and (inlined := inline(whole, reader)):
            instead |= {reader: inlined, **dict.fromkeys(parts)}
    return list(filter(None, (instead.get(kernel, kernel) for kernel in kernels)))


def _as_one_map(parts: Sequence[Kernel]) -> Kernel | None:
    """Return one map that fills a buffer, if these maps fill consecutive slices along one axis."""
    if any(k.kind not in ("map", "permute") or len(k.stores) > 1 for k in parts):
        return None
    first, buffer = parts[0], parts[0].writes[0]
    if any(len(k.shape) != len(first.shape) or k.stores[0].mask is not TRUE for k in parts):
        return None
    for axis in range(len(first.shape)):
        *starts, extent = accumulate((k.shape[axis] for k in parts), initial=0)
        whole = Layout.dense((*first.shape[:axis], extent, *first.shape[axis + 1 :]))
        cuts = [slice(start, start + k.shape[axis]) for start, k in zip(starts, parts, strict=True)]
        slices = [whole.sliced([*[slice(None)] * axis, cut]) for cut in cuts]
        if whole.size == buffer.size and all(
            k.shape == s.shape and k.stores[0].address is s.address(coordinates(s.shape))
            for k, s in zip(parts, slices, strict=True)
        ):
            break
    else:
        return None
    along, value = coordinates(whole.shape)[axis], None
    for start, part in zip(starts, parts, strict=True):
        inside = (along - start).within(part.shape[axis])
        moved = masked(substitute([part.stores[0].value], {f"i{axis}": along - start}), inside)[0]
        value = moved if value is None else where(along < start, value, moved)
    assert value is not None
    store = Store(buffer, whole.address(coordinates(whole.shape)), value)
    return Kernel(whole.shape, (store,), nodes=tuple(n for part in parts for n in part.nodes))
