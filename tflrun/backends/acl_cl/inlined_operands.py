"""Moves a cheap map into the pointwise convolutions that read it, which compute it as they load.

That saves a phase for the gate of a squeeze-and-excite block, or for an activation before a layer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tflrun.backends.acl_cl.prologues import Prefaced
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, walk
from tflrun.ir.index import coordinates, ravel
from tflrun.ir.kernel import Contract, Kernel, Segment
from tflrun.ir.view import Load

_CHEAP = frozenset(["add", "sub", "mul", "min", "max", "cast"])
_MOST_STEPS = 8  # loads and operations
_MOST_COLUMNS = 320  # each tile of them computes the map again


def with_inlined_operands(
    block: Segment, kernels: Sequence[Kernel], takes: Callable[[Kernel], bool]
) -> list[Kernel]:
    """`takes` says whether a contraction's template can compute its x."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[Kernel]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            writers[buffer].append(position)
        for buffer in kernel.reads:
            readers[buffer].append(kernel)
    kept = {*block.inputs, *(view.buffer for view in block.outputs)}
    sources: dict[Kernel, Kernel] = {}
    for position, kernel in enumerate(kernels):
        if kernel.kind != "map" or len(kernel.stores) > 1:
            continue
        (buffer,) = kernel.writes
        # An update in place may overwrite what the map reads before the convolution runs.
        is_stable = all(at < position for read in kernel.reads for at in writers[read])
        is_private = len(writers[buffer]) == 1 and buffer not in kept
        suits = all(_reads_pointwise(each, buffer) and takes(each) for each in readers[buffer])
        if is_stable and is_private and suits and _is_cheap(kernel):
            sources |= dict.fromkeys(readers[buffer], kernel)

    def inlining(kernel: Kernel) -> Kernel:
        source = sources.get(kernel)
        return Prefaced.of(kernel, [source], source.writes, inlined=True) if source else kernel

    moved = set(sources.values())
    return [inlining(kernel) for kernel in kernels if kernel not in moved]


def _is_cheap(kernel: Kernel) -> bool:
    (store,) = kernel.stores
    in_order = store.address is ravel(coordinates(kernel.shape), kernel.shape)
    if not in_order or store.mask is not TRUE or store.buffer.dtype.kind != "f":
        return False
    steps = [x for x in walk([store.value], lambda x: not isinstance(x, Load)) if x.args]
    direct = [load for load in kernel.loads if load.mask is TRUE and not load.address.buffers]
    return len(steps) <= _MOST_STEPS and all(x.op in _CHEAP or x in direct for x in steps)


def _reads_pointwise(kernel: Kernel, buffer: Buffer) -> bool:
    """Return whether a kernel reads a buffer only as the x of a pointwise convolution."""
    core = kernel.core
    if isinstance(kernel, Prefaced) or not isinstance(core, Contract):
        return False
    elsewhere = core.w.buffer is buffer or any(load.payload is buffer for load in kernel.loads)
    return not elsewhere and core.sliding.taps == 1 and kernel.shape[-1] <= _MOST_COLUMNS
