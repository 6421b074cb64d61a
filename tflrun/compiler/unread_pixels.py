"""Computes only the pixels of a feature map that are read.

A pointwise layer with a stride of 2 reads a quarter of its input, as between the stages of a
ResNet. If no other kernel reads the rest, the stride moves to the layer that makes that input, and
from there further back, until it meets a filter of several taps.
"""

from collections import defaultdict
from dataclasses import replace

from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import substitute
from tflrun.ir.index import coordinates, positioned, ravel
from tflrun.ir.kernel import Contract, Kernel, Segment, Store, Window
from tflrun.ir.layout import Layout
from tflrun.ir.sliding import Sliding
from tflrun.ir.view import View


def drop_unread_pixels(segment: Segment) -> Segment:
    kernels, outputs = list(segment.kernels), {view.buffer for view in segment.outputs}
    users: dict[Buffer, list[int]] = defaultdict(list)
    for place, kernel in enumerate(kernels):
        for buffer in (*kernel.reads, *kernel.writes):
            users[buffer].append(place)
    for place in reversed(range(len(kernels))):
        producer = kernels[place]
        if not _makes_feature_map(producer) or (buffer := producer.writes[0]) in outputs:
            continue
        readers = [user for user in users[buffer] if user != place]
        whole = View(buffer, Layout.dense(producer.shape))
        samplings = {_sampling(kernels[reader], whole) for reader in readers}
        if len(samplings) == 1 and (sampling := samplings.pop()):
            kernels[place], sampled = _sampled(producer, sampling)
            for reader in readers:
                kernels[reader] = _reading_all(kernels[reader], sampled)
    return replace(segment, kernels=kernels)


def _makes_feature_map(kernel: Kernel) -> bool:
    """Whether it is a sliding layer with a single, dense result."""
    slides = isinstance(kernel.core, Contract | Window) and len(kernel.shape) == 4
    return slides and kernel.dense_store is not None


def _sampling(reader: Kernel, x: View) -> Sliding | None:
    """Return the geometry of a strided pointwise layer that reads `x` only through its core."""
    core = reader.core
    if not isinstance(core, Contract | Window) or core.sliding.stride == (1, 1):
        return None
    sampling = Sliding(core.sliding.output, stride=core.sliding.stride)
    if reader.has_free_sizes or core.sliding != sampling or core.x != x:
        return None
    others = [*(view.buffer for view in reader.operands[1:]), *(at.payload for at in reader.loads)]
    return None if x.buffer in others or sampling.may_overhang(x.shape[1:3]) else sampling


def _sampled(kernel: Kernel, sampling: Sliding) -> tuple[Kernel, View]:
    """Return the layer that computes only the sampled pixels, and its result."""
    core, (down, across) = kernel.core, sampling.stride
    assert isinstance(core, Contract | Window)
    shape = (kernel.shape[0], *sampling.output, kernel.shape[3])
    batch, y, x, channel = at = coordinates(shape)
    moved = positioned((batch, y * down, x * across, channel))
    (value,) = substitute([kernel.stores[0].value], moved)
    stride = (core.sliding.stride[0] * down, core.sliding.stride[1] * across)
    core = replace(core, sliding=replace(core.sliding, output=sampling.output, stride=stride))
    result = View.new(shape, value.dtype)
    store = Store(result.buffer, ravel(at, shape), value)
    return replace(kernel, shape=shape, stores=(store,), core=core), result


def _reading_all(reader: Kernel, x: View) -> Kernel:
    core = reader.core
    assert isinstance(core, Contract | Window)
    return replace(reader, core=replace(core, x=x, sliding=Sliding(core.sliding.output)))
