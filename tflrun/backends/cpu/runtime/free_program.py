"""A program with free sizes. Each run lays out its own buffers and results."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from tflrun.backends.base import BoundRun
from tflrun.backends.cpu.executable import ARENA, SIZES, WORD, Executable, Port
from tflrun.backends.cpu.runtime.program import CpuProgram, RunLayout, Scratch
from tflrun.backends.pages import ALIGNMENT
from tflrun.backends.values import Value
from tflrun.backends.weights import Block
from tflrun.ir.types import Array, DType, Shape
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
        layout = self._layout(parameters)
        for address, value in layout.words:
            ctypes.c_int64.from_address(address).value = value
        self._fresh = [(number, layout.outputs[number]) for number, _ in self._fresh]
        return super().run(inputs, run_code)

    def bind(
        self,
        arguments: Sequence[tuple[Shape, DType]],
        inputs: Sequence[Any],
        outputs: Sequence[int | Array],
        first_check: int,
    ) -> BoundRun | None:
        return self._bind(arguments, inputs[:-1], outputs, first_check, self._layout(inputs[-1]))

    def _layout(self, parameters: Sequence[int]) -> RunLayout:
        sizes, end, offsets = self._evaluate(parameters), self._fixed_bytes, []
        for cell, candidates in self._slots:
            offsets.append((cell, end))
            end += -(-max([sizes[at] for at in candidates]) // ALIGNMENT) * ALIGNMENT + ALIGNMENT
        if end > self.arena_bytes:
            self.arena_bytes = end + end // 2  # so that growing lengths seldom allocate
            self._scratch.attach(self._loaded, self.arena_bytes)
        arena, given = self._cells[ARENA] or 0, ctypes.addressof(self._parameters)
        words = [(self._whole_run[1] + WORD * cell, arena + offset) for cell, offset in offsets]
        words += [(given + WORD * number, value) for number, value in enumerate(parameters)]
        words += [(address, sizes[at]) for address, at in self._words]
        outputs = [
            Port(port.cell, tuple([sizes[at] for at in shape]), port.dtype) if port.free else port
            for port, shape in zip(self._outputs, self._shapes, strict=True)
        ]
        return RunLayout(words, outputs, self._scratch.arena)
