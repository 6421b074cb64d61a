"""Puts stages together as a blueprint: one module of code, places in memory, and the call table."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from tflrun.backends.cpu.executable import (
    ARENA,
    FIRST_BUFFER,
    FLAGS,
    LITERALS,
    PACKED,
    Blueprint,
    Step,
)
from tflrun.backends.cpu.llvm.module import ModuleBuilder
from tflrun.backends.cpu.llvm.routine import Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, literal
from tflrun.backends.cpu.runtime.pages import ALIGNMENT
from tflrun.backends.cpu.schedule import Call, Slide, Stage
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms.drafts import FLAG_WORDS
from tflrun.backends.memory import assign_offsets, lifetimes
from tflrun.ir.buffer import Buffer
from tflrun.ir.types import UINT8, round_up

_Place = tuple[int, int, int]  # a pointer, as the table has it


class Linker:
    """`buffers` are the segment's, by their cells. The first `ports` are the caller's."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        ports: int,
        target: Target,
        threads: int,
        module: ModuleBuilder,
    ) -> None:
        self._target, self._threads, self._module = target, threads, module
        self._first_routine = FIRST_BUFFER + len(buffers)
        self._constants = {b: number for number, b in enumerate(buffers) if b.data is not None}
        self._places: dict[Buffer, _Place] = {
            buffer: (FIRST_BUFFER + number, 0, 0)
            for number, buffer in enumerate(buffers)
            if number < ports or buffer.data is not None
        }
        self._places[FLAG_WORDS] = (FLAGS, 0, 0)
        self._literals: dict[bytes, int] = {}
        self._table: list[int] = []

    def link(
        self, setup: Sequence[Stage], stages: Sequence[Stage], origins: Mapping[Routine, int]
    ) -> Blueprint:
        read_later = {buffer for stage in stages for buffer in _touched(stage)}
        packed_bytes = 0
        for buffer in (buffer for stage in setup for buffer in _touched(stage)):
            if buffer in read_later and buffer.data is None and buffer not in self._places:
                self._places[buffer] = (PACKED, packed_bytes, 0)
                packed_bytes += round_up(buffer.nbytes, ALIGNMENT)
        arena_bytes = self._place_in_arena([*setup, *stages])
        steps = [self._step(stage, origins) for stage in (*setup, *stages)]
        return Blueprint(
            len(self._module),
            arena_bytes,
            packed_bytes,
            steps[: len(setup)],
            steps[len(setup) :],
            np.array(self._table, np.int64).tobytes(),
            b"".join(self._literals),
            self._module.finish(),
        )

    def _place_in_arena(self, stages: Sequence[Stage]) -> int:
        touched = [
            [b for b in _touched(stage) if b.data is None and b not in self._places]
            for stage in stages
        ]
        each = {
            buffer: round_up(count * buffer.dtype.itemsize + ALIGNMENT, ALIGNMENT)
            for stage in stages
            for buffer, count in stage.held.items()
        }
        spans = lifetimes(touched)
        sizes = {b: each[b] * self._threads if b in each else b.nbytes for b in spans}
        offsets, size = assign_offsets(sizes, spans, ALIGNMENT)
        self._places |= {b: (ARENA, offset, each.get(b, 0)) for b, offset in offsets.items()}
        return size

    def _step(self, stage: Stage, origins: Mapping[Routine, int]) -> Step:
        tasks = [[word for call in task for word in self._call(call)] for task in stage.tasks]
        self._table += [len(tasks), *accumulate(map(len, tasks), initial=len(tasks) + 2)]
        for task in tasks:
            self._table += task
        return Step(
            " + ".join(routine.label for routine in stage.routines),
            len(self._table),
            sorted({origins[routine] for routine in stage.routines}),
            sorted({self._constants[b] for b in _touched(stage) if b in self._constants}),
        )

    def _call(self, call: Call | Slide) -> list[int]:
        if isinstance(call, Slide):
            size = call.buffer.dtype.itemsize
            cell = self._cell(*_sliding_code(self._target))
            ranges = [call.source * size, call.length * size, 0, 0]
            pointers = [(call.buffer, 0)]
        else:
            routine = call.routine
            cell = self._cell(routine.body, routine.declarations)
            ranges = [*call.rows, *call.columns]
            pointers = [
                (buffer, offset - call.origins.get(buffer, 0) * buffer.dtype.itemsize)
                for buffer, offset in routine.pointers
            ]
        words = [cell, *ranges]
        for buffer, offset in pointers:
            cell, start, stride = self._places.get(buffer) or self._place_literal(buffer)
            words += [cell, start + offset, stride]
        return [len(words) + 1, *words]

    def _cell(self, body: str, declarations: Iterable[str]) -> int:
        return self._first_routine + self._module.add(body, declarations)

    def _place_literal(self, buffer: Buffer) -> _Place:
        assert buffer.data is not None
        content = buffer.data.tobytes().ljust(round_up(buffer.nbytes, ALIGNMENT), b"\0")
        last, last_start = next(reversed(self._literals.items()), (b"", 0))
        start = self._literals.setdefault(content, last_start + len(last))
        return self._places.setdefault(buffer, (LITERALS, start, 0))


def _touched(stage: Stage) -> list[Buffer]:
    return [buffer for routine in stage.routines for buffer, _ in routine.pointers]


@functools.cache
def _sliding_code(target: Target) -> tuple[str, list[str]]:
    """Its call has the distance and the count, in bytes, where a routine's has rows."""
    code = Frame(target)
    start = code.pointer(Buffer(0, UINT8), Offset())
    source = code.advanced(start, "i8", Offset(code.operand(0)))
    args = (start, source, code.operand(1), literal(0, "i1"))
    code.effect(code.invocation("llvm.memmove.p0.p0.i64", "void", *args))
    return code.body, list(code.declarations)
