"""A blueprint made ready to run: its code loaded, its memory allocated and its weights packed."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tflrun.backends.base import Program, Timing, Value, on_host
from tflrun.backends.cpu.executable import (
    ARENA,
    FIRST_BUFFER,
    FLAGS,
    LITERALS,
    NEEDS_CHECKS,
    NEEDS_DIRECT,
    PACKED,
    WORD,
    Blueprint,
    Step,
    Variant,
    routine_name,
)
from tflrun.backends.cpu.runtime import pages
from tflrun.backends.cpu.runtime.library import Library
from tflrun.backends.cpu.runtime.pool import run_steps
from tflrun.ir.buffer import Buffer
from tflrun.ir.kernel import Segment
from tflrun.ir.types import Array, DType, Shape

# Up to this size, copying an array costs less than asking NumPy for its address.
_MOST_COPIED_BYTES = 1 << 13
_MOST_REALIGNED_BYTES = 1 << 17


class _Port(NamedTuple):
    """An input or an output. A small one has a fixed place, to be copied to or from."""

    cell: int
    fixed: Array | None
    shape: Shape
    dtype: DType


class CpuProgram(Program):
    """`buffers` are the segment's, as `fingerprint` orders them.

    `compiled_as` gives another variant of the segment, to repeat a run that has set a flag.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        segment: Segment,
        buffers: Sequence[Buffer],
        threads: int,
        compiled_as: Callable[[Variant], Program],
    ) -> None:
        self._kernels, self._steps = segment.kernels, blueprint.steps
        self._threads, self._compiled_as = threads, compiled_as
        self._successor: Program | None = None
        self.memory_bytes = blueprint.arena_bytes + blueprint.packed_bytes

        self._library = Library(blueprint.code)
        self._held: list[Array] = []  # what native code has the addresses of
        self._flags = (ctypes.c_int32 * 2)()
        self._cells = (ctypes.c_void_p * (FIRST_BUFFER + len(buffers) + blueprint.routines))()
        self._cells[ARENA] = self._hold(pages.allocate(blueprint.arena_bytes))
        self._cells[PACKED] = self._hold(pages.allocate(blueprint.packed_bytes))
        self._cells[LITERALS] = self._hold(
            pages.aligned_copy(np.frombuffer(blueprint.literals, np.uint8))
        )
        self._cells[FLAGS] = ctypes.addressof(self._flags)
        self._cells[FIRST_BUFFER + len(buffers) :] = [
            self._library.address(routine_name(number)) for number in range(blueprint.routines)
        ]
        self._cells_address = ctypes.addressof(self._cells)

        cell_of = {buffer: FIRST_BUFFER + number for number, buffer in enumerate(buffers)}
        self._inputs = [self._port(cell_of[b], (b.size,), b.dtype) for b in segment.inputs]
        self._outputs = [self._port(cell_of[v.buffer], v.shape, v.dtype) for v in segment.outputs]
        self._table = self._hold(pages.aligned_copy(np.frombuffer(blueprint.table, np.int64)))
        self._start = self._set_up(blueprint.setup, buffers)
        self._end = self._table + len(blueprint.table)
        for number in {number for step in blueprint.steps for number in step.constants}:
            self._bind_constant(number, buffers[number], _MOST_REALIGNED_BYTES)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        if self._successor:
            return self._successor.run(inputs)
        arrays = [on_host(value) for value in inputs]
        results = self._bind(arrays)
        run_steps(self._threads, self._cells_address, self._start, self._end)
        return self._collect(arrays, results)

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        if self._successor:
            return self._successor.profile(inputs)
        began = time.perf_counter()
        arrays = [on_host(value) for value in inputs]
        results, first, timings = self._bind(arrays), self._start, []
        for step in self._steps:
            start = time.perf_counter()
            first = self._run_step(first, step)
            seconds = time.perf_counter() - start
            kernels = tuple(self._kernels[number] for number in step.kernels)
            timings.append(Timing(step.label, start - began, seconds, kernels))
        return self._collect(arrays, results), timings

    def _bind(self, inputs: Sequence[Array]) -> list[Array]:
        """Points the cells at a run's arrays, and returns those that it will write."""
        for (cell, fixed, _, _), array in zip(self._inputs, inputs, strict=True):
            if fixed is None:
                self._cells[cell] = array.ctypes.data
            else:
                fixed[:] = array.ravel()
        results = []
        for cell, result, shape, dtype in self._outputs:
            if result is None:
                result = np.empty(shape, dtype)
                self._cells[cell] = result.ctypes.data
            results.append(result)
        return results

    def _collect(self, inputs: Sequence[Array], results: Sequence[Array]) -> list[Value]:
        if self._flags[NEEDS_DIRECT] or self._flags[NEEDS_CHECKS]:
            return self._retry(inputs)
        return [array if array.base is None else array.copy() for array in results]

    def _retry(self, inputs: Sequence[Array]) -> list[Value]:
        needs_direct = self._flags[NEEDS_DIRECT]
        self._flags[:] = [0, 0]
        if needs_direct:
            return self._compiled_as(Variant.DIRECT).run(inputs)
        # A model that has met large values will meet more, and should not run twice each time.
        self._successor = self._compiled_as(Variant.CHECKED)
        self._held.clear()
        return self._successor.run(inputs)

    def _port(self, cell: int, shape: Shape, dtype: DType) -> _Port:
        size = math.prod(shape) * dtype.itemsize
        if size > _MOST_COPIED_BYTES:
            return _Port(cell, None, shape, dtype)
        fixed = pages.allocate(size).view(dtype).reshape(shape)
        self._cells[cell] = fixed.ctypes.data
        return _Port(cell, fixed, shape, dtype)

    def _set_up(self, setup: Sequence[Step], buffers: Sequence[Buffer]) -> int:
        """Pack the weights, dropping each original as soon as it has served."""
        first = self._table
        for step in setup:
            originals = [self._bind_constant(n, buffers[n], 0) for n in step.constants]
            first = self._run_step(first, step)
            for original in originals:
                pages.release(original)
        return first

    def _run_step(self, first: int, step: Step) -> int:
        end = self._table + WORD * step.end
        run_steps(self._threads, self._cells_address, first, end)
        return end

    def _bind_constant(self, number: int, buffer: Buffer, most_realigned_bytes: int) -> Array:
        data = buffer.data
        assert data is not None
        if data.nbytes <= most_realigned_bytes or not data.flags.c_contiguous:
            data = pages.aligned_copy(data)
        self._cells[FIRST_BUFFER + number] = self._hold(data)
        return data

    def _hold(self, array: Array) -> int:
        self._held.append(array)
        return array.ctypes.data
