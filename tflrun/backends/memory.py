"""Packs buffers into one arena, reusing the space of those that are no longer needed."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from tflrun.ir.types import round_up

K = TypeVar("K", bound=Hashable)
Lifetime = tuple[int, int]  # the first step and the last, inclusive


def lifetimes(steps: Sequence[Iterable[K]]) -> dict[K, Lifetime]:
    """Return each key's lifetime, given the keys that each step touches."""
    spans: dict[K, Lifetime] = {}
    for step, touched in enumerate(steps):
        for key in touched:
            spans[key] = (spans.get(key, (step, step))[0], step)
    return spans


def assign_offsets(
    sizes: Mapping[K, int], spans: Mapping[K, Lifetime], alignment: int
) -> tuple[dict[K, int], int]:
    """Return offsets at which no two live keys overlap, and the arena's size."""
    born: dict[int, list[K]] = defaultdict(list)
    dying: dict[int, list[K]] = defaultdict(list)
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        born[spans[key][0]].append(key)
        dying[spans[key][1]].append(key)
    arena = _Arena()
    offsets: dict[K, int] = {}
    for step in sorted({*born, *dying}):
        for key in born[step]:
            offsets[key] = arena.take(round_up(sizes[key], alignment))
        for key in dying[step]:
            arena.release(offsets[key], offsets[key] + round_up(sizes[key], alignment))
    return offsets, arena.size


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        # Three indexes of the free gaps. No two gaps are adjacent.
        self._ends: dict[int, int] = {}  # by their starts
        self._starts: dict[int, int] = {}  # by their ends
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted

    def take(self, size: int) -> int:
        """Allocate from the smallest gap that fits, or else from the end."""
        at = bisect.bisect_left(self._by_size, (size, 0))
        start = self._by_size[at][1] if at < len(self._by_size) else self._starts.get(self.size)
        if start is None:
            start = self.size
        else:
            self.release(start + size, self._close(start))
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        if start >= end:
            return
        if end in self._ends:
            end = self._close(end)
        if start in self._starts:
            start = self._starts[start]
            self._close(start)
        self._ends[start], self._starts[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _close(self, start: int) -> int:
        """Remove the gap that starts here, and return its end."""
        end = self._ends.pop(start)
        del self._starts[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end
