"""Chooses each routine's *width*: how many threads share it.

Sharing costs more than a barrier. A tensor stays in the caches of the cores that wrote it, and
moving it to others can take longer than a small layer does. So it pays to keep one width from layer
to layer, even through a layer that is too small to share by itself, or else not to share at all.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tflrun.backends.cpu.llvm.routine import Routine
from tflrun.backends.cpu.schedule import MEMORY_BYTES_PER_CYCLE, divides_weights, miss_rate
from tflrun.backends.cpu.transforms.rewriter import Context
from tflrun.ir.buffer import Buffer
from tflrun.ir.sizes import hint


class _Distance(NamedTuple):
    """How long cores take to reach each other."""

    barrier_cycles: int
    bytes_per_cycle: float  # that one core fetches from the others
    # A smaller estimated gain is not worth waking other cores, and on a mesh it is seldom real.
    least_gain: float


_NEAR = _Distance(1500, 8, 1.15)  # a few cores around one cache, as measured on Zen 5
_FAR = _Distance(3000, 1.5, 1.3)  # a server's mesh, as measured on Emerald Rapids
_MOST_NEAR_CORES = 8
_BARRIER_CYCLES_PER_THREAD = 150
_HALO = 0.02  # the part of its input that a thread fetches from others that had the same width


def choose_widths(routines: Sequence[Routine], context: Context) -> dict[Routine, int]:
    """Search along the routines for the widths with the least estimated time.

    For each width of the latest routine, only the best choice for those before it is kept.
    """
    serial, target, threads = dict.fromkeys(routines, 1), context.target, context.threads
    if threads == 1:
        return serial
    widths = [*(1 << n for n in range((threads - 1).bit_length())), threads]
    distance = _FAR if target.has_mesh or threads > _MOST_NEAR_CORES else _NEAR
    # The sum counts weights again for each step of an unrolled recurrent layer.
    is_cached = context.fits_cache or sum(r.weight_bytes for r in routines) <= target.cache_bytes
    results: dict[Buffer, tuple[int, float]] = {}  # its writer's position, and cycles to move it
    # Each choice is its cycles, and the place of each routine's width among `widths`.
    choices, unshared = [(0.0, b"")], 0.0
    for position, routine in enumerate(routines):
        kernel, parts = routine.kernel, routine.rows * routine.columns
        cycles = routine.cycles + (not is_cached) * routine.weight_bytes / MEMORY_BYTES_PER_CYCLE
        repeated = cycles / 2 if kernel.is_one_row else 0  # each thread makes the reductions
        reads_whole = kernel.is_one_row or divides_weights(routine)
        inputs = [results[buffer] for buffer in kernel.reads if buffer in results]
        before, choices, unshared = choices, [], unshared + cycles
        for place, width in enumerate(width for width in widths if width < 2 * parts):
            options = []
            for total, path in before:
                for writer, moving in inputs:
                    total += moving * _moved(widths[path[writer]], width, reads_whole)
                options.append((total, path))
            total, path = min(options)
            total += repeated + (cycles - repeated) / min(width, parts)
            total += (width > 1) * (distance.barrier_cycles + _BARRIER_CYCLES_PER_THREAD * width)
            choices.append((total, path + bytes([place])))
        for buffer in kernel.writes:
            stored = min(hint(buffer.size), hint(kernel.size) * len(kernel.stores))
            size = stored * buffer.dtype.itemsize
            cached = size * (1 - miss_rate(size, target))  # the rest is far away for any width
            results[buffer] = position, cached / distance.bytes_per_cycle
    least, path = min(choices)
    if least * distance.least_gain > unshared:
        return serial
    return {routine: widths[place] for routine, place in zip(routines, path, strict=True)}


def _moved(before: int, width: int, reads_whole: bool) -> float:
    """Return the part of a routine's input that the busiest core fetches, or must take back."""
    if before == width == 1:
        return 0
    if reads_whole:
        return 1
    return _HALO if before == width else 1 / min(before, width)
