"""A compiled segment as data: its code, the table of calls that drives it, and its weights.

Native code finds everything through *cells*, a program's table of addresses:

    ARENA | LITERALS | FLAGS | SIZES | FLOAT_MODE | each buffer of the segment
    | each packed weight | each slot | each routine

FLOAT_MODE is no address, but the bits of MXCSR that flush subnormal floats, or else 0.

`table` holds the phases one after another, in 64-bit words:

    phase: task count, the word at which each task starts and the last one ends, the tasks
    task: a prelude if it needs one, and then calls, to be made in order by one thread
    prelude: minus its word count, and calls that a thread skips if it has just run the task before
    call: word count, routine's cell, first row, end row, first column, end column,
          and then the routine's pointers, after those of its streams if it takes any
    pointer: cell, byte offset, and the stride between the threads' private copies

A jump takes the place of a phase, and has no tasks:

    jump: 0, word count, distance to its target in words, its condition's cell and offset,
          how often it has been reached, how often it was not taken, the count at which it pauses,
          and then its moves
    move: the target's cell and offset, the source's cell and offset, byte count
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from tflrun.backends.weights import BlockLayout
from tflrun.ir.size_formulas import SizeFormulas
from tflrun.ir.types import DType, Shape

ARENA, LITERALS, FLAGS, SIZES, FLOAT_MODE, FIRST_BUFFER = range(6)
WORD = 8

# The int32 words at FLAGS. A run sets one to have itself repeated by another variant.
NEEDS_DIRECT, NEEDS_CHECKS = range(2)


# Words of a jump. Native code updates the counts in the program's own copy of the table.
DISTANCE, REACHED, NOT_TAKEN, PAUSE_AT = 2, 5, 6, 7


class Variant(Enum):
    """How a segment's convolutions are compiled."""

    FAST = "fast"  # Winograd where it gains; it only notes that an input is large
    CHECKED = "checked"  # the same results, but it compares large inputs with their neighbours
    NO_WINOGRAD = "no winograd"
    DIRECT = "direct"  # every result depends on its own window alone, so no flag is ever set

    @property
    def allows_winograd(self) -> bool:
        return self in (Variant.FAST, Variant.CHECKED)


class Packing(NamedTuple):
    """The choices that fix the layout of a contraction's packed weights."""

    dtype: DType
    vectors: int  # to a panel
    steps: int  # dots to a run, with any padding


class PhaseEntry(NamedTuple):
    label: str
    end: int  # the word of the table at which the next phase starts
    kernels: tuple[int, ...]  # the positions of the segment's kernels whose work it does
    constants: tuple[int, ...]  # the cells of the constants that it reads


class OpenLoop(NamedTuple):
    """A loop that may never end."""

    operator: str  # for messages
    jump: int  # the word of the table at which its backward jump starts
    work: int  # of one iteration, as `limits` counts it
    deciding: tuple[tuple[int, int, int], ...] | None  # each variable's cell, offset and bytes


class PackedWeight(NamedTuple):
    """A buffer that the setup phases compute from constants, and that runs only read."""

    cell: int
    size: int  # bytes
    recipe: str  # a digest of the kernels that compute it
    constants: tuple[int, ...]  # the cells of the constants that they read
    phases: tuple[int, ...]  # the setup phases that compute it


class FreeLayout(NamedTuple):
    """What each run must compute if sizes are free. Sizes are given as positions in `formulas`.

    Buffers of free sizes share *slots*, which a run lays out after the rest of the arena.
    """

    formulas: SizeFormulas
    words: tuple[tuple[int, int], ...]  # each word of the table that holds a size, and that size
    slots: tuple[tuple[int, tuple[int, ...]], ...]  # each one's cell, and its buffers' bytes
    shapes: tuple[tuple[int, ...], ...]  # of each output


class Binary(NamedTuple):
    """What the code generator makes. It names no file, so models of one architecture share it."""

    code: bytes
    first_routine: int  # a cell; `routine_name` numbers the routines from it
    routines: int
    table: bytes
    literals: bytes  # constants of the code generator's own
    arena_bytes: int  # for the values between phases
    phases: tuple[PhaseEntry, ...]
    setup_arena_bytes: int
    setup: tuple[PhaseEntry, ...]  # first in the table; they run once, to pack weights
    packed: tuple[PackedWeight, ...]
    packings: dict[int, dict[str, Packing]]  # by a constant's cell, and then by its use
    streamed: dict[int, int]  # by cell, the bytes of each constant that products read in place
    loops: tuple[OpenLoop, ...] = ()
    free: FreeLayout | None = None
    flushes_subnormals: bool = False


class Port(NamedTuple):
    cell: int
    shape: Shape
    dtype: DType
    resident: bool = False
    free: bool = False  # if so, `shape` is only the hint


class WeightGroup(NamedTuple):
    """Weights that are looked up together. Those that no program has yet make up one new block."""

    keys: dict[int, str]  # by cell
    sizes: dict[str, int]  # by key, in bytes
    packings: dict[str, dict[str, Packing]]  # as a `BlockLayout` has them


class Executable(NamedTuple):
    """A binary, bound to the weights of one file."""

    binary: Binary
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # one that shares an input's cell is updated in place
    blocks: tuple[BlockLayout, ...]  # those that loading must find in the cache
    weights: tuple[tuple[int, int, int], ...]  # a cell, a block's number or IN_FILE, an offset
    deferred: WeightGroup  # the other weights; loading packs them, unless the cache has them
    sources: tuple[tuple[int, int, int], ...]  # their constants: a cell, an offset and a size
    donated: int = 0  # how many of the first inputs and outputs are
    is_provisional: bool = False  # whether it has compact code, which serves only single runs


IN_FILE = -1
RECORD_TYPES = (
    FreeLayout,
    SizeFormulas,
    Packing,
    PhaseEntry,
    OpenLoop,
    PackedWeight,
    Binary,
    Port,
    WeightGroup,
    Executable,
    BlockLayout,
)


def routine_name(number: int) -> str:
    return f"routine{number}"
