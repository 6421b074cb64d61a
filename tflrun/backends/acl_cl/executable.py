"""A compiled segment as data: its launches, and where everything lies on the device."""

from __future__ import annotations

from typing import NamedTuple

from tflrun.backends.weights import BlockLayout
from tflrun.ir.types import DType, Shape

# The variant without persistent launches, for a device on which their barriers stall.
SEPARATE_LAUNCHES = "separate launches"
OFFSET_UNIT = 16  # bytes in an offset that a kernel is given, so that 32 bits reach 64 GB


class Port(NamedTuple):
    offset: int  # in the arena
    shape: Shape
    dtype: DType
    resident: bool = False


class Arena(NamedTuple):
    """The read-write memory of a program. It holds, in this order:

    - the barrier's counter, the time of each phase, and the tables of persistent launches;
    - the inputs, side by side so that one transfer brings them all;
    - the stall flag and the outputs that the host reads, likewise;
    - the other outputs, and then temporaries, which share space by their lifetimes.

    An output that is updated in place lies among the inputs. It is one allocation, unless the
    device allows none so large. Donated buffers lie outside it.
    """

    size: int
    allocations: tuple[int, ...]  # the offset at which each starts
    tables_start: int
    inputs_start: int
    stall_flag: int
    fetched_end: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class Loop(NamedTuple):
    length: int  # in phases, or in launches
    repeats: int


class LaunchEntry(NamedTuple):
    program: int
    name: str
    groups: int
    threads: int
    offsets: tuple[int, ...]  # its arguments, after the arena and the blocks of weights
    times: int  # where a persistent launch adds up the cycles of each phase
    phases: tuple[tuple[str, tuple[int, ...]], ...]  # a label, and the positions of its kernels
    donated: tuple[int, ...]  # the numbers of the donated buffers that are its last arguments
    loop: Loop | None  # of launches, which ends with this one

    @property
    def is_persistent(self) -> bool:
        return len(self.phases) > 1


class Executable(NamedTuple):
    programs: tuple[str, ...]  # their keys in the cache of binaries. The last may have transfer.cl
    launches: tuple[LaunchEntry, ...]
    arena: Arena
    blocks: tuple[BlockLayout, ...]
    donated: tuple[tuple[Shape, DType], ...]
    tables: tuple[int, ...]  # the words that persistent launches interpret
    is_provisional: bool  # whether it was made for a single run, to compile sooner and run slower


RECORD_TYPES = (Port, Arena, Loop, LaunchEntry, Executable, BlockLayout)
