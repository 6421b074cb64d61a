"""Has a persistent launch copy a run's inputs or results, which saves a launch of `transfer.cl`."""

import struct

import pyopencl as cl

from tflrun.backends.acl_cl.executable import OFFSET_UNIT, LaunchEntry
from tflrun.ir.types import ceil_div

_COPY = struct.Struct("QII")  # `Copy` in persistent.cl
NO_COPY = bytes(_COPY.size)
_MOST_ROUNDS = 4  # each waits for the bus


class LaunchCopy:
    """The argument that gives a launch a range to copy. A launch of one phase has none."""

    def __init__(self, launch: LaunchEntry, kernel: cl.Kernel, position: int) -> None:
        self._kernel, self._position = kernel, position
        self._most_bytes = launch.groups * launch.threads * OFFSET_UNIT * _MOST_ROUNDS
        self._most_bytes *= launch.is_persistent
        self._asked, self._accepted = (0, 0, 0), False

    def accepts(self, host: int, start: int, end: int) -> bool:
        """Offer a range of the mirror at the address `host`, and return whether it is taken.

        The answer holds for every launch that is queued until the next call.
        """
        if self._most_bytes and (host, start, end) != self._asked:
            self._accepted = bool(host) and 0 < end - start <= self._most_bytes
            copy = _COPY.pack(host, start // OFFSET_UNIT, ceil_div(end, OFFSET_UNIT))
            self._kernel.set_arg(self._position, copy if self._accepted else NO_COPY)
            self._asked = host, start, end
        return self._accepted

    def cancel(self) -> None:
        self.accepts(0, 0, 0)
