"""Runs a segment's first kernels on one part of a batch at a time, while the next is uploaded.

Only enough kernels to cover the upload are split, since the later ones need the whole batch to
fill the device. What passes between the split ones shrinks to one part, and so stays in the cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tflrun.backends.acl_cl.executable import OFFSET_UNIT
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, substitute
from tflrun.ir.index import coordinate, coordinates
from tflrun.ir.kernel import Contract, Kernel, Segment, Window
from tflrun.ir.layout import Layout
from tflrun.ir.view import Load, View, load, replace_loads

LEAST_PART_BYTES = 8 << 20  # the kernels of a smaller part lose more than its early start gains
_PARTS = (8, 4, 2)
# In the time that a byte is uploaded, kernels move about this many, or do 64 times as many flops.
_BYTES_PER_UPLOADED_BYTE = 64


class Split(NamedTuple):
    """Each of `parts` reads that part of the input, and `rest` follows them."""

    input: int  # its position among the segment's inputs
    parts: Sequence[Segment]
    rest: Segment


def split_batch(segment: Segment) -> Split | None:
    if segment.jumps or segment.donated or not segment.inputs:
        return None
    source = max(segment.inputs, key=lambda buffer: buffer.nbytes)
    for count in _PARTS:
        if source.nbytes < count * LEAST_PART_BYTES or source.nbytes % (count * OFFSET_UNIT):
            continue
        if first := list(_first_kernels(segment, source, count)):
            rest = replace(segment, kernels=segment.kernels[len(first) :])
            return Split(segment.inputs.index(source), _parts(first, rest, source, count), rest)
    return None


def _first_kernels(segment: Segment, source: Buffer, count: int) -> Iterator[Kernel]:
    ready, time = {source}, 0
    for kernel in segment.kernels:
        varying = {buffer for buffer in kernel.reads if buffer.data is None}
        covered = time > _BYTES_PER_UPLOADED_BYTE * source.nbytes
        if covered or not (varying <= ready and _is_separable(kernel, count)):
            return
        yield kernel
        ready.update(kernel.writes)
        time += kernel.traffic + kernel.flops // 64


def _is_separable(kernel: Kernel, count: int) -> bool:
    """Return whether each sample, along a kernel's first axis, touches only its share of a buffer.

    Its addresses then step by that share. They are in bounds for the first sample and the last,
    so they stay within it.
    """
    if not kernel.shape or kernel.shape[0] % count:
        return False
    if core := kernel.core:
        is_batch = isinstance(core, Contract | Window) and len(kernel.shape) == 4
        if not is_batch or any(w.buffer.data is None for w in kernel.operands[1:]):
            return False
    samples = kernel.shape[0]
    accesses = [(x.buffer, x.layout.address(coordinates(x.shape)), TRUE) for x in kernel.operands]
    accesses += [(each.payload, each.address, each.mask) for each in kernel.loads]
    accesses += [(store.buffer, store.address, store.mask) for store in kernel.stores]
    return all(
        address.stride(coordinate("i0", samples)) == buffer.size / samples
        and "i0" not in mask.variables
        for buffer, address, mask in accesses
        if buffer.data is None
    )


def _part_of(kernel: Kernel, part: int, count: int) -> Kernel:
    length = kernel.shape[0] // count
    moved = {"i0": coordinate("i0", length) + part * length}
    kernel = kernel.with_expressions(lambda parts: substitute(parts, moved))
    if isinstance(core := kernel.core, Contract | Window):
        core = replace(core, x=core.x.slice(slice(part * length, (part + 1) * length)))
    return replace(kernel, shape=(length, *kernel.shape[1:]), core=core)


def _parts(first: Sequence[Kernel], rest: Segment, source: Buffer, count: int) -> list[Segment]:
    written = dict.fromkeys(buffer for kernel in first for buffer in kernel.writes)
    later = {buffer for kernel in rest.kernels for buffer in (*kernel.reads, *kernel.writes)}
    later.update(view.buffer for view in rest.outputs)
    outputs = [View(buffer, Layout.dense((buffer.size,))) for buffer in written if buffer in later]
    parts = []
    for part in range(count):
        shrunk = {b: Buffer(b.size // count, b.dtype) for b in written if b not in later}
        kernels = [_moved(_part_of(kernel, part, count), shrunk, part) for kernel in first]
        parts.append(Segment([source], outputs, kernels))
    return parts


def _moved(kernel: Kernel, shrunk: dict[Buffer, Buffer], part: int) -> Kernel:
    """Return the kernel with each key of `shrunk` replaced by its value, which holds this part."""

    def loaded(old: Load) -> Expr:
        new = shrunk[old.payload]
        return load(new, old.address - part * new.size, old.mask)

    def operand(old: View) -> View:
        if (new := shrunk.get(old.buffer)) is None:
            return old
        return View(new, replace(old.layout, offset=old.layout.offset - part * new.size))

    kernel = kernel.with_expressions(lambda parts: replace_loads(parts, shrunk, loaded))
    stores = (
        replace(store, buffer=new, address=store.address - part * new.size)
        if (new := shrunk.get(store.buffer))
        else store
        for store in kernel.stores
    )
    return replace(kernel.with_operands(operand), stores=tuple(stores))
