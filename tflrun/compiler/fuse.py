"""Fuses kernels, so that intermediate values stay in registers and launches are few.

Fusion only moves expressions. Every rounding stays, so results do not change. It has three kinds:

- Epilogue fusion: a map that reads each element of its producer's result once joins the producer.
- Inlining: a map or a reduce with a single reader is computed there. A norm becomes one kernel.
- Row fusion: a kernel that visits the rows of a reduce computes it too, and stores it for others.

A sequential kernel has no `stores`, and is never fused.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, substitute
from tflrun.ir.functions import where
from tflrun.ir.graph import Node
from tflrun.ir.index import coordinates, positioned, ravel, unravel
from tflrun.ir.kernel import Kernel, Segment, without_dead_stores
from tflrun.ir.layout import Layout
from tflrun.ir.reduction import STEP, reductions
from tflrun.ir.sizes import equals, hint
from tflrun.ir.view import Load, masked, replace_loads

# These keep a fused kernel within every device's argument list, and compile times linear.
_MAX_BUFFERS = 24
_MAX_NODES = 32
_MAX_DEPTH = 400
# Each reshape that does not cancel nests an address in more divisions, and multiplies its terms.
_MAX_NESTED_DIVISIONS = 6
_MAX_FUSED_ROW = 1 << 14  # one thread or one work-group computes a whole row

Join = Callable[[Kernel, Kernel], Kernel | None]  # merges a producer and its consumer, if it can


def fuse(segment: Segment) -> Segment:
    """Return the segment with its kernels fused, and without duplicate or dead stores."""
    outputs = {view.buffer for view in segment.outputs}
    kernels = without_dead_stores(_without_duplicates(segment.kernels, outputs), outputs)
    # Epilogues of cores come first: a map that is inlined into its reader can no longer become one.
    donated = set(segment.donated)
    kernels = without_dead_stores(_join_producers(kernels, _fuse_core_epilogue, donated), outputs)
    kernels = inline_into_readers(kernels, outputs)
    for join in (_fuse_epilogue, _fuse_rows):
        kernels = without_dead_stores(_join_producers(kernels, join, donated), outputs)
    return replace(segment, kernels=kernels)


def _count_writers(kernels: Sequence[Kernel]) -> Counter[Buffer]:
    """Count the stores to each buffer.

    A buffer with several, such as a concatenation's, has no single expression for its values.
    """
    return Counter([store.buffer for kernel in kernels for store in kernel.stores])


def _without_duplicates(kernels: Sequence[Kernel], outputs: set[Buffer]) -> list[Kernel]:
    """Redirect the readers of a kernel that repeats an earlier one, which leaves it dead.

    Layers that share an input, such as attention's projections, often quantize it the same way.
    """
    writers = _count_writers(kernels)
    first: dict[Hashable, Buffer] = {}
    same: dict[Buffer, Buffer] = {}
    parts: dict[Buffer, tuple[Hashable, ...]] = {}  # a concatenation has several
    kept = []
    for kernel in kernels:
        if same and not same.keys().isdisjoint(kernel.reads):
            kernel = kernel.with_buffers(same)
        store = kernel.stores[0] if len(kernel.stores) == 1 and not kernel.core else None
        if store and store.buffer not in outputs:
            part = (kernel.shape, store.buffer.size, store.address, store.value, store.mask)
            work = parts[store.buffer] = (*parts.get(store.buffer, ()), part)
            complete = len(work) == writers[store.buffer]
            if complete and first.setdefault(work, store.buffer) is not store.buffer:
                same[store.buffer] = first[work]
        kept.append(kernel)
    return kept


def _join_producers(kernels: Sequence[Kernel], join: Join, donated: set[Buffer]) -> list[Kernel]:
    """Try to merge each kernel that has no core into the last of its producers.

    A kernel that writes a window of a donated buffer merges with neither producer nor consumer.
    """
    writers = _count_writers(kernels)
    fused: list[Kernel] = []
    finished_by: dict[Buffer, int] = {}
    for kernel in kernels:
        # At any earlier producer, some of the kernel's operands would not be ready.
        place = max([finished_by.get(buffer, -1) for buffer in kernel.reads], default=-1)
        joined = None
        if place >= 0 and kernel.core is None and kernel.stores:
            producer = fused[place]
            shared = set(producer.writes).intersection(kernel.reads)
            is_window = not donated.isdisjoint((*producer.writes, *kernel.writes))
            if not is_window and all(writers[buffer] == 1 for buffer in shared):
                joined = join(producer, kernel)
        if joined is None:
            place = len(fused)
            fused.append(kernel)
        else:
            fused[place] = joined
        for buffer in kernel.writes:
            finished_by[buffer] = max(place, finished_by.get(buffer, -1))
    return fused


def _fuse_core_epilogue(producer: Kernel, consumer: Kernel) -> Kernel | None:
    return _fuse_epilogue(producer, consumer) if producer.core else None


def _fuse_epilogue(producer: Kernel, consumer: Kernel) -> Kernel | None:
    """Append the consumer's stores to the producer, if both visit the same elements."""
    if consumer.kind == "reduce":
        return None
    stores = {store.buffer: store for store in producer.stores}
    forwarded = [read for read in consumer.loads if read.payload in stores]
    first, source = forwarded[0], stores[forwarded[0].payload]
    layout = Layout.of(first.address, consumer.shape)
    if layout is None or not layout.is_permutation or not equals(layout.size, source.buffer.size):
        return None
    for read in forwarded:
        store = stores[read.payload]
        same_place = store.address is source.address and store.mask is source.mask
        if not same_place or read.address is not first.address or read.mask is not TRUE:
            return None
    aligned = consumer.shape == producer.shape and first.address is source.address
    at = {} if aligned else positioned(layout.position(source.address))

    def moved(parts: Sequence[Expr]) -> list[Expr]:
        parts = masked(substitute(parts, at) if at else parts, source.mask)
        return replace_loads(parts, stores, lambda read: stores[read.payload].value)

    added = consumer.with_expressions(moved).stores
    if source.mask is not TRUE:
        added = tuple(replace(store, mask=store.mask & source.mask) for store in added)
    nodes = _merged_nodes(producer, consumer)
    return _if_within_limits(replace(producer, stores=producer.stores + added, nodes=nodes))


def _fuse_rows(producer: Kernel, consumer: Kernel) -> Kernel | None:
    """Move a reduce into its consumer, which stores each result at the start of its row."""
    rows, shape = producer.size, consumer.shape
    one_per_row = equals(rows, math.prod(producer.shape[: producer.row_rank]))
    if producer.kind != "reduce" or not one_per_row:
        return None
    possible = range(consumer.row_rank, len(shape) + 1)
    ranks = [rank for rank in possible if equals(math.prod(shape[:rank]), rows)]
    if not ranks or hint(consumer.size) > hint(rows) * _MAX_FUSED_ROW:
        return None
    at, first_in_row = coordinates(shape), TRUE
    for index in at[ranks[0] :]:
        first_in_row &= index < 1
    moved = positioned(unravel(ravel(at[: ranks[0]], shape[: ranks[0]]), producer.shape))
    kept = producer.with_expressions(lambda parts: substitute(parts, moved)).stores
    stores = {store.buffer: store for store in kept}
    for read in consumer.loads:
        store = stores.get(read.payload)
        if store and not (read.address is store.address and read.mask is store.mask is TRUE):
            return None
    joined = consumer.with_expressions(
        lambda parts: replace_loads(parts, stores, lambda read: stores[read.payload].value)
    )
    kept = tuple(replace(store, mask=store.mask & first_in_row) for store in kept)
    joined = replace(joined, stores=joined.stores + kept, nodes=_merged_nodes(producer, consumer))
    worthwhile = joined.kind == "reduce" and _reduces_each_row_once(joined, producer)
    return _if_within_limits(joined) if worthwhile else None


def inline_into_readers(kernels: Sequence[Kernel], outputs: set[Buffer]) -> list[Kernel]:
    """Inline each kernel whose result has a single reader.

    Going backwards lets a result with several readers be inlined once those have been merged.
    """
    writers = _count_writers(kernels)
    readers: dict[Buffer, set[int]] = defaultdict(set)
    fused: list[Kernel] = []
    for kernel in reversed(kernels):
        buffer = kernel.writes[0]
        inlined = None
        if len(readers[buffer]) == 1 and writers[buffer] == 1 and buffer not in outputs:
            (place,) = readers[buffer]
            inlined = inline(kernel, fused[place])
        if inlined is None:
            place = len(fused)
            fused.append(kernel)
        else:
            fused[place] = inlined
        for source in kernel.reads:
            readers[source].add(place)
    return fused[::-1]


def inline(producer: Kernel, reader: Kernel) -> Kernel | None:
    """Replace the reader's loads with the producer's expression, unless that repeats much work."""
    if producer.core or not (store := producer.dense_store):
        return None
    if not reader.stores or any(view.buffer is store.buffer for view in reader.operands):
        return None
    loads = [read for read in reader.loads if read.payload is store.buffer]
    if store.value.reduces and (reader.core or not all(_same_rows(producer, x) for x in loads)):
        return None

    def computed(read: Load) -> Expr:
        (value,) = substitute([store.value], positioned(unravel(read.address, producer.shape)))
        if read.mask is TRUE:
            return value
        return where(read.mask, masked([value], read.mask)[0], 0)

    fused = reader.with_expressions(lambda parts: replace_loads(parts, [store.buffer], computed))
    affordable = 2 * hint(producer.size)
    if store.value.reduces:
        if not _reduces_each_row_once(fused, producer):
            return None
    elif not isinstance(store.value, Load) and _evaluations(loads, reader) > affordable:
        return None
    return _if_within_limits(replace(fused, nodes=_merged_nodes(producer, reader)))


def _same_rows(producer: Kernel, read: Load) -> bool:
    """Return whether a load stays in one row of the producer throughout the reader's reduction."""
    row = unravel(read.address, producer.shape)[: producer.row_rank]
    return read.mask is TRUE and not any(STEP in index.variables for index in row)


def _reduces_each_row_once(fused: Kernel, producer: Kernel) -> bool:
    """Return whether the fused kernel evaluates each row's reductions only once."""
    rows = math.prod(fused.shape[: fused.row_rank])
    longest = max(hint(part.extent) for part in reductions(fused.expressions))
    # One work-group computes a row, so the row must not store much more than it reduces.
    balanced = hint(fused.size) // hint(rows) <= max(4 * longest, hint(producer.size) // hint(rows))
    if fused.is_one_row and hint(fused.size) > _MAX_FUSED_ROW:
        return False
    return balanced and equals(rows, math.prod(producer.shape[: producer.row_rank]))


def _evaluations(loads: Iterable[Load], reader: Kernel) -> int:
    """Return how often the reader evaluates its most frequent load, after hoisting invariants."""
    if reader.core:
        return hint(reader.size)  # its tiles are too small for hoisting to save much
    total = 0
    for read in loads:
        used = [axis + 1 for axis in range(len(reader.shape)) if f"i{axis}" in read.variables]
        count = hint(math.prod(reader.shape[: max(used, default=0)]))
        if STEP in read.variables:
            count *= max(hint(part.extent) for part in reductions(reader.expressions))
        total = max(total, count)
    return total


def _merged_nodes(first: Kernel, second: Kernel) -> tuple[Node, ...]:
    return tuple(sorted({*first.nodes, *second.nodes}, key=lambda node: node.index))


def _if_within_limits(kernel: Kernel) -> Kernel | None:
    """Return the kernel if it is within the limits on fusion, else None."""
    buffers = set(kernel.writes).union(*[expr.buffers for expr in kernel.expressions])
    fits = len(buffers) <= _MAX_BUFFERS and len(kernel.nodes) <= _MAX_NODES
    for expr in kernel.expressions:
        fits &= expr.depth <= _MAX_DEPTH and expr.divisions <= _MAX_NESTED_DIVISIONS
    return kernel if fits else None
