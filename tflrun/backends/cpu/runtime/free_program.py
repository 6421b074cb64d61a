"""A program with free sizes. Each run lays out its own buffers and results."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from tflrun.backends.cpu.executable import ARENA, SIZES, WORD, Executable, Port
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
        self._words = [(ctypes.c_int64.from_address(table + WORD * w), at) for w, at in free.words]
        self._parameters = (ctypes.c_int64 * len(free.formulas.atoms))()
        self._cells[SIZES] = ctypes.addressof(self._parameters)
        self._ports = self._fresh

    def run(self, inputs: Sequence[Any], run_code: Any = None) -> list[Value]:
        *inputs, parameters = inputs
        self._parameters[: len(parameters)] = parameters
        sizes = self._evaluate(parameters)
        end, offsets = self._fixed_bytes, []
        for _, candidates in self._slots:
            offsets.append(end)
            end += -(-max([sizes[at] for at in candidates]) // ALIGNMENT) * ALIGNMENT + ALIGNMENT
        if end > self.arena_bytes:
            self.arena_bytes = end + end // 2  # so that growing lengths seldom allocate
            self._scratch.attach(self._loaded, self.arena_bytes)
        arena = self._cells[ARENA] or 0
        for (cell, _), offset in zip(self._slots, offsets, strict=True):
            self._cells[cell] = arena + offset
        for word, at in self._words:
            word.value = sizes[at]
        self._fresh = [
            (number, Port(port.cell, tuple([sizes[at] for at in self._shapes[number]]), port.dtype))
            for number, port in self._ports
        ]
        return super().run(inputs, run_code)
