"""A compiled segment, free of addresses and weights: what the compiler makes and the cache keeps.

Native code finds everything through *cells*, a program's table of addresses:

    ARENA | PACKED | LITERALS | FLAGS | each buffer that `fingerprint` numbered | each routine

`table` holds the steps one after another, in 64-bit words:

    step: task count, the word at which each task starts and the last one ends, the tasks
    task: calls, to be made in order by one thread
    call: word count, routine's cell, first row, end row, first column, end column,
          and then the routine's pointers
    pointer: cell, byte offset, further offset for each seat before that of the calling thread
"""

from __future__ import annotations

import json
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import NamedTuple

ARENA, PACKED, LITERALS, FLAGS, FIRST_BUFFER = range(5)
WORD = 8

# The int32 words at FLAGS, which a run sets to have itself repeated by another variant.
NEEDS_DIRECT, NEEDS_CHECKS = range(2)


class Variant(Enum):
    """How a segment's convolutions are compiled."""

    FAST = auto()  # Winograd where it gains; it only notes that an input is large
    CHECKED = auto()  # the same results, but it compares large inputs with their neighbours
    NO_WINOGRAD = auto()
    DIRECT = auto()  # every result depends on its own window alone, so no flag is ever set


class Step(NamedTuple):
    label: str
    end: int  # the word of the table at which the next one starts
    kernels: list[int]  # the segment's kernels whose work it does
    constants: list[int]  # the numbers of the constant buffers that it reads


class Blueprint(NamedTuple):
    routines: int  # how many `code` has, named by `routine_name`
    arena_bytes: int  # for the values between steps
    packed_bytes: int  # for what the setup steps make of the constants
    setup: list[Step]  # run once
    steps: list[Step]
    table: bytes
    literals: bytes  # constants of the compiler's own
    code: bytes

    def to_bytes(self) -> bytes:
        sections = [self.table, self.literals, self.code]
        header = json.dumps([*self[: -len(sections)], [len(section) for section in sections]])
        return b"".join([header.encode(), b"\n", *sections])

    @staticmethod
    def from_bytes(stored: bytes) -> Blueprint:
        header, _, body = stored.partition(b"\n")
        routines, arena_bytes, packed_bytes, *lists, sizes = json.loads(header)
        setup, steps = ([Step(*step) for step in listed] for listed in lists)
        table, literals, code = (body[a:b] for a, b in pairwise(accumulate(sizes, initial=0)))
        return Blueprint(routines, arena_bytes, packed_bytes, setup, steps, table, literals, code)


def routine_name(number: int) -> str:
    return f"routine{number}"
