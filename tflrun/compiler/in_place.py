"""Makes an output alias an input, where a kernel copies that input and overwrites a window of it.

A decoder's cache or a loop's tensor list changes one row at a time. Done in place, that costs the
row instead of the whole tensor. The buffer is then both an input and an output of the segment.

The input's old content is destroyed, so three things must hold:

- The output is resident. A resident result is valid only until its program runs again, so the
  partitioner has already shown that nothing needs the old value after the next run, not even the
  rollback of a failed one. A program copies in any input that is not its own last result.
- No other kernel reads the old content.
- The segment is never repeated, so a backend compiles it without speculation.

A carried tensor is *donated* instead: its buffer belongs to the run, so that every signature's
program writes the same one. It is updated in place even where a run may fail or be repeated. No
kernel reads the old content, so a repetition writes the same window again.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tflrun.ir.blocks import loops
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, substitute
from tflrun.ir.index import Index, as_index, coordinates, positioned
from tflrun.ir.kernel import Kernel, Segment, Store
from tflrun.ir.view import Load, load

_LEAST_BYTES = 1 << 14  # a smaller copy costs less than giving up speculation may
_MOST_AWAITED_CHECKS = 4  # each is one more argument of every kernel that writes a window


def donate(segment: Segment, carried: Mapping[Buffer, Buffer], checks: Sequence[Buffer]) -> Segment:
    """Update in place each carried output that is its input with a window overwritten.

    `carried` maps an output to an input that nothing needs after this segment. `checks` hold the
    run's checks. If one of the first has failed, such as a token's, no window is written.
    """
    readers = Counter(buffer for kernel in segment.kernels for buffer in kernel.reads)
    readers.update(buffer for jump in segment.jumps for buffer in jump.buffers)
    writers = Counter(buffer for kernel in segment.kernels for buffer in kernel.writes)
    kernels, donated = list(segment.kernels), dict[Buffer, Buffer]()
    last_block = segment.jumps[-1].position if segment.jumps else 0  # it runs exactly once
    awaited, passed = set(checks[:_MOST_AWAITED_CHECKS]), TRUE
    for position, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            if buffer in awaited and writers[buffer] == 1:
                passed &= load(buffer, as_index(0))
        old = carried.get(new := kernel.writes[0]) if position >= last_block else None
        if old and readers[old] == writers[new] == 1 and _copied_buffer(kernel) is old:
            kernels[position], donated[new] = _overwritten_window(kernel, passed), old
    return replace(
        segment,
        inputs=[*donated, *(b for b in segment.inputs if b not in donated.values())],
        outputs=[
            *(view for new in donated for view in segment.outputs if view.buffer is new),
            *(view for view in segment.outputs if view.buffer not in donated),
        ],
        kernels=kernels,
        resident=segment.resident.difference(donated),
        donated=tuple(donated),
    )


def update_in_place(segment: Segment) -> Segment:
    if not any(buffer.nbytes >= _LEAST_BYTES for buffer in segment.resident):
        return segment
    readers = Counter(buffer for kernel in segment.kernels for buffer in kernel.reads)
    writers = Counter(buffer for kernel in segment.kernels for buffer in kernel.writes)
    inputs, kernels = list(segment.inputs), list(segment.kernels)
    last_block = segment.jumps[-1].position if segment.jumps else 0  # it runs exactly once
    for position, kernel in enumerate(kernels[last_block:], last_block):
        if not kernel.stores:  # a sequential kernel
            continue
        store = kernel.stores[0]
        suits = store.buffer in segment.resident and store.buffer.nbytes >= _LEAST_BYTES
        source = _copied_buffer(kernel) if suits and writers[store.buffer] == 1 else None
        if source in inputs and readers[source] == 1:
            inputs[inputs.index(source)] = store.buffer
            kernels[position] = _overwritten_window(kernel)
    return replace(segment, inputs=inputs, kernels=kernels)


def carry_in_place(segment: Segment) -> Segment:
    """Update a loop's variable in place, where an iteration overwrites only a window of it.

    The kernel then writes the variable itself, and the jump no longer has to move it.
    """
    if not segment.jumps:
        return segment
    kernels, shortened = list(segment.kernels), {}
    in_jumps = Counter(buffer for jump in segment.jumps for buffer in jump.buffers)
    for jump, body in loops(segment):
        moves = list(jump.moves)
        for old, new in jump.moves:
            users = [at for at in body if old in kernels[at].reads or new in kernels[at].writes]
            if len(users) == 1 and in_jumps[new] == 1 and _copied_buffer(kernels[users[0]]) is old:
                kernels[users[0]] = _overwritten_window(kernels[users[0]])
                for at in body:
                    if new in (*kernels[at].reads, *kernels[at].writes):
                        kernels[at] = kernels[at].with_buffers({new: old})
                moves.remove((old, new))
        shortened[jump] = replace(jump, moves=tuple(moves))
    return replace(segment, kernels=kernels, jumps=[shortened.get(j, j) for j in segment.jumps])


def _copied_buffer(kernel: Kernel) -> Buffer | None:
    """Return `old` if the kernel is `new[i] = where(c, v, old[i])`, and reads no more of `old`."""
    if kernel.kind != "map":
        return None
    store, *others = kernel.stores
    if others or store.mask is not TRUE or store.value.op != "where":
        return None
    condition, update, kept = store.value.args
    if not (isinstance(kept, Load) and kept.address is store.address and kept.mask is TRUE):
        return None
    old: Buffer = kept.payload
    alone = old not in condition.buffers + update.buffers
    return old if alone and old.size == store.buffer.size else None


def _overwritten_window(kernel: Kernel, allowed: Expr = TRUE) -> Kernel:
    """Return a kernel that stores only where the condition holds, and visits only its window."""
    (store,) = kernel.stores
    condition, update, _ = store.value.args
    axes = zip(coordinates(kernel.shape), kernel.shape, strict=True)
    windows = [_window(condition, *axis) for axis in axes]
    starts, shape = [start for start, _ in windows], tuple(length for _, length in windows)
    moved = positioned([start + at for start, at in zip(starts, coordinates(shape), strict=True)])
    window = Store(store.buffer, store.address, update, condition & allowed)
    masked = replace(kernel, stores=(window,))
    return replace(masked.with_expressions(lambda parts: substitute(parts, moved)), shape=shape)


def _window(condition: Expr, along: Index, extent: int) -> tuple[Index, int]:
    """Return the start and the length of the part of an axis in which the condition can hold."""
    start, end = as_index(0), as_index(extent)
    for index in _negative_indices(condition):
        if index.variables == along.variables and index.stride(along) == 1:
            end = along - index  # along - end < 0
        elif index.variables == along.variables and index.stride(along) == -1:
            start = index + along + 1  # start - 1 - along < 0
    length = end - start
    if length.is_constant and length.offset > 0 and start.low >= 0 and end.high <= extent:
        return start, length.offset
    return as_index(0), extent


def _negative_indices(condition: Expr) -> Iterator[Index]:
    """Yield each `index` of a condition that is `index < 0 and ...`."""
    if condition.op == "and":
        for part in condition.args:
            yield from _negative_indices(part)
    elif condition.op == "lt":
        index, bound = condition.args
        if isinstance(index, Index) and bound.is_constant and bound.payload == 0:
            yield index
