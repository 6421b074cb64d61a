"""A program with free sizes. Each run lays out its own buffers and results."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from tflrun.backends.binding import Use
from tflrun.backends.cpu.executable import ARENA, SIZES, WORD, Executable, Port
from tflrun.backends.cpu.runtime.bound_call import BoundCallBuilder
from tflrun.backends.cpu.runtime.program import CpuProgram, Scratch
from tflrun.backends.pages import ALIGNMENT
from tflrun.backends.values import Value
from tflrun.backends.weights import Block
from tflrun.model_file import ModelFile


class FreeProgram(CpuProgram):
    """Its last input is the tuple of parameters."""

    def __init__(
        self,
        executable: Executable,
        blocks: Sequence[Block],
        file: ModelFile,
        threads: int,
        scratch: Scratch,
    ) -> None:
        super().__init__(executable, blocks, file, threads, scratch)
        free = executable.binary.free
        assert free is not None
        self._scratch, self._fixed_bytes = scratch, self.arena_bytes
        self._slots, self._shapes = free.slots, free.shapes
        self._evaluate, table = free.formulas.compiled(), self._loaded.starts[0]
        self._words = [(table + WORD * word, at) for word, at in free.words]
        self._parameters = (ctypes.c_int64 * len(free.formulas.atoms))()
        self._cells[SIZES] = ctypes.addressof(self._parameters)

    def run(self, inputs: Sequence[Any], run_code: Any = None) -> list[Value]:
        *inputs, parameters = inputs
        sizes = self._evaluate(parameters)
        *offsets, end = self._slot_offsets(sizes, max)
        if end > self.arena_bytes:
            self.arena_bytes = end + end // 2  # so that growing lengths seldom allocate
            self._scratch.attach(self._loaded, self.arena_bytes)
        arena = self._cells[ARENA] or 0
        for address, value in self._sized_words(parameters, sizes, arena, offsets):
            ctypes.c_int64.from_address(address).value = value
        outputs = self._sized_outputs(sizes)
        self._fresh = [(number, outputs[number]) for number, _ in self._fresh]
        return super().run(inputs, run_code)

    def _bind_layout(self, call: BoundCallBuilder, use: Use) -> Sequence[Port]:
        """Record the arithmetic of `run`. A call that needs a larger arena is left to that."""
        assert use.free
        prologue, parameters = call.prologue, call.parameters(use.free)
        sizes = self._evaluate(parameters)
        *offsets, end = self._slot_offsets(sizes, prologue.maximum)
        prologue.require(end, 0, prologue.at(ctypes.addressof(self._scratch.size)))
        arena = prologue.at(ctypes.addressof(self._cells) + WORD * ARENA)
        for address, value in self._sized_words(parameters, sizes, arena, offsets):
            prologue.store(address, value)
        return self._sized_outputs(sizes)

    # `run` gives the methods below ints, and `_bind_layout` gives them a prologue's words.

    def _slot_offsets(self, sizes: Sequence[Any], maximum: Callable[[Any, Any], Any]) -> list[Any]:
        """Return where each slot starts in the arena, and then where the last one ends."""
        offsets = [self._fixed_bytes]
        for _, candidates in self._slots:
            size = reduce(maximum, [sizes[at] for at in candidates])
            offsets.append(offsets[-1] + (size + (2 * ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT)
        return offsets

    def _sized_words(
        self, parameters: Sequence[Any], sizes: Sequence[Any], arena: Any, offsets: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each address to write before a run, and its value."""
        cells, given = ctypes.addressof(self._cells), ctypes.addressof(self._parameters)
        for (cell, _), offset in zip(self._slots, offsets, strict=True):
            yield cells + WORD * cell, arena + offset
        for number, value in enumerate(parameters):
            yield given + WORD * number, value
        for address, at in self._words:
            yield address, sizes[at]

    def _sized_outputs(self, sizes: Sequence[Any]) -> list[Port]:
        return [
            Port(port.cell, tuple([sizes[at] for at in shape]), port.dtype) if port.free else port
            for port, shape in zip(self._outputs, self._shapes, strict=True)
        ]
