"""Moves a kernel into those that read its result as their x, which compute it and do not load it.

Either kind saves a phase, and the result never reaches global memory:

- A pointwise convolution computes a cheap map, such as the gate of a squeeze-and-excite block.
- A depthwise convolution or a pooling computes a shallow convolution, as a cascade.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tflrun.backends.acl_cl.prologues import Prefaced
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, walk
from tflrun.ir.kernel import Contract, Kernel, Segment, Store, Window
from tflrun.ir.view import Load

_CHEAP = frozenset(["add", "sub", "mul", "min", "max", "cast"])
_MOST_STEPS = 8  # loads and operations
_MOST_COLUMNS = 320  # each tile of them computes the map again


def with_inlined_operands(
    block: Segment, kernels: Sequence[Kernel], takes: Callable[[Prefaced], bool]
) -> list[Kernel]:
    """`takes` says whether a kernel's template can compute its inlined producer."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[Kernel]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            writers[buffer].append(position)
        for buffer in kernel.reads:
            readers[buffer].append(kernel)
    kept = {*block.inputs, *(view.buffer for view in block.outputs)}
    instead: dict[Kernel, Kernel | None] = {}
    for position, kernel in enumerate(kernels):
        if isinstance(kernel, Prefaced) or kernel in instead or not (store := kernel.dense_store):
            continue
        # An update in place may overwrite what the producer reads before its readers run.
        is_stable = all(at < position for read in kernel.reads for at in writers[read])
        is_private = len(writers[store.buffer]) == 1 and store.buffer not in kept
        hosts = readers[store.buffer]
        if is_stable and is_private and hosts and _is_worthwhile(kernel, store, hosts):
            fused = {host: Prefaced.of(host, [kernel], [store.buffer], True) for host in hosts}
            if all(map(takes, fused.values())):
                instead |= {kernel: None, **fused}
    return list(filter(None, (instead.get(kernel, kernel) for kernel in kernels)))


def _is_worthwhile(producer: Kernel, store: Store, hosts: Sequence[Kernel]) -> bool:
    if not all(_reads_only_as_x(host, store.buffer) for host in hosts):
        return False
    if producer.kind == "contract":
        return [host.kind for host in hosts] == ["window"]
    return producer.kind == "map" and all(map(_is_pointwise, hosts)) and _is_cheap(producer, store)


def _reads_only_as_x(kernel: Kernel, buffer: Buffer) -> bool:
    core = kernel.core
    if isinstance(kernel, Prefaced) or not isinstance(core, Contract | Window):
        return False
    in_epilogue = any(buffer in expr.buffers for expr in kernel.expressions)
    return not in_epilogue and not (core.w and core.w.buffer is buffer)


def _is_pointwise(kernel: Kernel) -> bool:
    core = kernel.core
    return (
        isinstance(core, Contract) and core.sliding.taps == 1 and kernel.shape[-1] <= _MOST_COLUMNS
    )


def _is_cheap(kernel: Kernel, store: Store) -> bool:
    steps = [x for x in walk([store.value], lambda x: not isinstance(x, Load)) if x.args]
    direct = [load for load in kernel.loads if load.mask is TRUE and not load.address.buffers]
    is_short = store.buffer.dtype.kind == "f" and len(steps) <= _MOST_STEPS
    return is_short and all(x.op in _CHEAP or x in direct for x in steps)
