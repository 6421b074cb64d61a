"""Chooses between the GPU and the CPU when the user does not."""

import math
from collections.abc import Sequence

from tflrun.backends.base import Backend
from tflrun.backends.table import BackendTable
from tflrun.errors import BackendError
from tflrun.ir.graph import Module, Node
from tflrun.ir.kernel import Kernel

# Below this many multiply-adds, one CPU core finishes before a GPU has been reached.
_GPU_WORTH = 30_000_000
# A part of a model needs less to be worth it, since the device is open already.
_ISLAND_FLOPS = 2_000_000


def choose_start(table: BackendTable, module: Module) -> None:
    """To leave a GPU that is there, or may be, because of its driver is a fallback."""
    table.start = "cpu"
    if sum(_work(node) for graph in module.graphs for node in graph.nodes) < _GPU_WORTH:
        return
    from tflrun.backends.acl_cl import has_gpu

    try:
        if has_gpu():
            table.start = "acl_cl"
    except BackendError as fault:
        if "acl_cl" not in table.overrides.values():  # which any device would satisfy
            table.start = "acl_cl"
            table.close("acl_cl", str(fault))


def is_island(table: BackendTable, backend: Backend | None, kernels: Sequence[Kernel]) -> bool:
    """Whether a part of a model is too small to repay its transfers, and the CPU can have it."""
    if not table.automatic or backend is None or backend.shares_host_memory:
        return False
    small = sum(kernel.flops for kernel in kernels) < _ISLAND_FLOPS
    return small and not isinstance(table.open("cpu"), str)


def _work(node: Node) -> int:
    """Each output element, times the weights that go into it."""
    if not node.outputs or not node.output.shape:
        return 1
    weights = [t.data.size for t in node.inputs if t and t.data is not None and t.data.ndim > 1]
    depth = max(weights, default=0) // max(node.output.shape[-1], 1)
    return math.prod(node.output.shape) * max(depth, 1)
