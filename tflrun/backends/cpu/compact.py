"""Decides whether a segment gets *compact* code, which compiles sooner and runs more slowly.

Compiling a layer takes milliseconds, and running it often takes less. So a process that runs a
model once ends sooner with small register tiles, loops in place of unrolling, and no prefetches or
cascades. Every sum keeps its terms and their order, so the results are the same.
"""

from tflrun.backends.cpu.target import Target
from tflrun.ir.blocks import loops
from tflrun.ir.kernel import Segment

# For each distinct layer and each thread. Compact code saves a few milliseconds of compiling for
# each layer, once, and every later start should lose much less than that.
_MOST_CYCLES = 8_000_000
_BYTES_PER_CYCLE = 4  # without cascades, every tensor goes through memory


def suits_compact_code(segment: Segment, target: Target, threads: int) -> bool:
    """Return whether one run of the segment takes little time beside compiling it."""
    if segment.sizes or any(loops(segment)):
        return False
    layers = {k.structure.text for k in segment.kernels if k.kind in ("contract", "window")}
    flops = sum(kernel.flops for kernel in segment.kernels)
    written = sum(buffer.nbytes for kernel in segment.kernels for buffer in kernel.writes)
    cycles = flops / (target.vector_bytes // 2) + written / _BYTES_PER_CYCLE
    return cycles < _MOST_CYCLES * threads * len(layers)
