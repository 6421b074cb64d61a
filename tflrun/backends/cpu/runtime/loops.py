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
        self._is_reset = self._has_paused = False

    def start(self) -> None:
        if not self._is_reset:  # the last run has paused or failed
            for loop in self._loops.values():
                loop.reset()
        self._is_reset = self._has_paused = False

    def resume(self, jump: int) -> int:
        """Check the loop whose jump has paused, and return the address at which the run goes on."""
        loop, self._has_paused = self._loops[jump], True
        loop.charge()
        loop.look_for_cycle(self._cells)
        left = limit("loop_turns") - budget_in_force().iterations
        loop.words[PAUSE_AT] = min(loop.interval, left + 1)
        return jump + WORD * int(loop.words[DISTANCE])

    def finish(self) -> None:
        for loop in self._loops.values():
            if loop.words[REACHED]:
                loop.charge()
        self._is_reset = not self._has_paused


class _Loop:
    def __init__(self, loop: OpenLoop, address: int) -> None:
        self.words = (ctypes.c_int64 * (PAUSE_AT + 1)).from_address(address)
        self.interval = min(max(_WORK_BETWEEN_PAUSES // (loop.work + 1), 1), CYCLE_CHECK_INTERVAL)
        self._loop, self._cycles = loop, CycleDetector()

    def reset(self) -> None:
        self.words[REACHED], self.words[PAUSE_AT] = 0, self.interval
        self._cycles = CycleDetector()

    def charge(self) -> None:
        """Charge the budget for the iterations since the last call."""
        try:
            budget_in_force().iterate(self.words[REACHED], PROGRAM_START + self._loop.work)
        except ModelError as error:
            raise ModelError(f"{self._loop.operator}: {error}") from error
        self.words[REACHED] = 0

    def look_for_cycle(self, cells: ctypes.Array[ctypes.c_void_p]) -> None:
        if self._loop.deciding is None:
            return
        if self.words[NOT_TAKEN]:  # an inner loop may meet the same values each time that it starts
            self._cycles, self.words[NOT_TAKEN] = CycleDetector(), 0
        places = (((cells[cell] or 0) + at, size) for cell, at, size in self._loop.deciding)
        try:
            self._cycles.check(ctypes.string_at(*place) for place in places)
        except ModelError as error:
            raise ModelError(f"{self._loop.operator}: {error}") from error
