"""Applies the limits to loops that run as native code.

The backward jump of a loop that may never end returns to Python every so many iterations. Ctrl-C
gets through then, the budget is charged, and the loop's variables are checked for a cycle.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from tflrun.backends.cpu.executable import DISTANCE, NOT_TAKEN, PAUSE_AT, REACHED, WORD, OpenLoop
from tflrun.errors import ModelError
from tflrun.limits import (
    CYCLE_CHECK_INTERVAL,
    PROGRAM_START,
    Budget,
    CycleDetector,
    budget_in_force,
    limit,
)

_WORK_BETWEEN_PAUSES = 300_000_000  # some milliseconds


class LoopMonitor:
    """Watches one program's loops. `table` is the address of its table of calls."""

    def __init__(
        self, loops: Sequence[OpenLoop], table: int, cells: ctypes.Array[ctypes.c_void_p]
    ) -> None:
        addresses = [table + WORD * loop.jump for loop in loops]
        self._loops = {at: _Loop(loop, at) for at, loop in zip(addresses, loops, strict=True)}
        self._cells = cells

    def start(self) -> None:
        self._budget = budget_in_force()
        for loop in self._loops.values():
            loop.restart(self._budget)

    def resume(self, jump: int) -> int:
        """Check the loop whose jump has paused, and return the address at which the run goes on."""
        loop = self._loops[jump]
        loop.check(self._budget, self._cells)
        return jump + WORD * int(loop.words[DISTANCE])

    def finish(self) -> None:
        for loop in self._loops.values():
            loop.check(self._budget)


class _Loop:
    def __init__(self, loop: OpenLoop, address: int) -> None:
        self.words = (ctypes.c_int64 * (PAUSE_AT + 1)).from_address(address)
        self._loop = loop
        self._interval = min(max(_WORK_BETWEEN_PAUSES // (loop.work + 1), 1), CYCLE_CHECK_INTERVAL)
        self._cycles: CycleDetector | None = None

    def restart(self, budget: Budget) -> None:
        self._cycles = None
        self.words[REACHED] = 0
        self.words[PAUSE_AT] = min(self._interval, limit("loop_turns") - budget.iterations + 1)

    def check(self, budget: Budget, cells: ctypes.Array[ctypes.c_void_p] | None = None) -> None:
        """Charge the iterations since the last check. Given the cells, also look for a cycle."""
        loop, words = self._loop, self.words
        try:
            budget.iterate(words[REACHED], PROGRAM_START + loop.work)
            if cells is None:
                return
            # An inner loop may rightly meet the same values each time that it starts.
            cycles = CycleDetector() if words[NOT_TAKEN] or not self._cycles else self._cycles
            if loop.deciding is not None:
                places = (((cells[cell] or 0) + at, size) for cell, at, size in loop.deciding)
                cycles.check(ctypes.string_at(*place) for place in places)
        except ModelError as error:
            raise ModelError(f"{loop.operator}: {error}") from error
        self.restart(budget)
        self._cycles, words[NOT_TAKEN] = cycles, 0
