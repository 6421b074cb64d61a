"""How deep each kernel lies in the graph of dependencies. Kernels on one level are independent."""

from collections import defaultdict
from collections.abc import Sequence

from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Kernel


def levels(kernels: Sequence[Kernel]) -> dict[Kernel, int]:
    """Return the earliest level on which all that each kernel reads is ready."""
    ready: dict[Buffer, int] = defaultdict(int)
    found = {}
    for kernel in kernels:
        level = found[kernel] = max((ready[buffer] for buffer in kernel.reads), default=0)
        for buffer in kernel.writes:
            ready[buffer] = max(ready[buffer], level + 1)
    return found
