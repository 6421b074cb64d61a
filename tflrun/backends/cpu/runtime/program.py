"""An executable that is ready to run: its code is loaded, and its cells point to memory."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from tflrun.backends import pages
from tflrun.backends.base import Program, Retry, Timing
from tflrun.backends.cpu.executable import (
    ARENA,
    FLAGS,
    IN_FILE,
    LITERALS,
    NEEDS_DIRECT,
    WORD,
    Binary,
    Executable,
    Port,
    Variant,
    routine_name,
)
from tflrun.backends.cpu.runtime.library import Library
from tflrun.backends.cpu.runtime.pool import run_phases
from tflrun.backends.values import DeviceArray, Value
from tflrun.backends.weights import Block
from tflrun.ir.types import Array
from tflrun.model_file import ModelFile

# Up to this size, copying an array costs less than asking NumPy for its address.
_MOST_COPIED_BYTES = 1 << 13


class LoadedBinary:
    """Code and its table of calls. Its user fills in the cells of the arena and the buffers."""

    def __init__(self, binary: Binary, threads: int) -> None:
        self.threads, self._library = threads, Library(binary.code)
        self._literals = pages.aligned_copy(np.frombuffer(binary.literals, np.uint8))
        self._table = pages.aligned_copy(np.frombuffer(binary.table, np.int64))
        self.flags = ctypes.c_int64()  # both int32 words
        self.cells = (ctypes.c_void_p * (binary.first_routine + binary.routines))()
        self.cells[LITERALS] = self._literals.ctypes.data
        self.cells[FLAGS] = ctypes.addressof(self.flags)
        self.cells[binary.first_routine :] = [
            self._library.address(routine_name(number)) for number in range(binary.routines)
        ]
        # The address of each phase in the table, setup first, and of the table's end.
        first, ends = self._table.ctypes.data, (p.end for p in (*binary.setup, *binary.phases))
        self.starts = [first + WORD * word for word in (0, *ends)]

    def run_phase(self, number: int) -> None:
        run_phases(self.threads, ctypes.addressof(self.cells), *self.starts[number : number + 2])


class Scratch:
    """The one arena of all a model's programs. They never run at once, and leave nothing in it."""

    def __init__(self) -> None:
        self._arena = pages.allocate(0)
        self._users: WeakSet[LoadedBinary] = WeakSet()

    def attach(self, loaded: LoadedBinary, size: int) -> None:
        self._users.add(loaded)
        if size > self._arena.size:
            self._arena = pages.allocate(size)
        address = self._arena.ctypes.data
        for user in self._users if self._arena.size == size else [loaded]:
            user.cells[ARENA] = address


class InPlaceArray(DeviceArray):
    """A buffer that its program updates in place."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def download(self) -> Array:
        return self.array.copy()


class CpuProgram(Program):
    def __init__(
        self,
        executable: Executable,
        blocks: Sequence[Block],
        file: ModelFile,
        threads: int,
        scratch: Scratch,
    ) -> None:
        binary = executable.binary
        self._loaded = loaded = LoadedBinary(binary, threads)
        self.phases, self._first_phase = binary.phases, len(binary.setup)
        self._cells, self._flags = loaded.cells, loaded.flags
        first, end = loaded.starts[self._first_phase], loaded.starts[-1]
        self._whole_run = (threads, ctypes.addressof(loaded.cells), first, end)

        self._held = (blocks, file, scratch)  # native code has their addresses
        scratch.attach(loaded, binary.arena_bytes)
        bases = {number: block.storage.ctypes.data for number, block in enumerate(blocks)}
        bases[IN_FILE] = file.bytes.ctypes.data
        for cell, block, offset in executable.weights:
            self._cells[cell] = bases[block] + offset
        self.arena_bytes, self.weights = binary.arena_bytes, blocks

        # A port with an array of its own is copied; any other is passed by its address.
        read = {port.cell for port in executable.inputs}
        updated = [port for port in executable.outputs if port.cell in read]
        self._in_place = {port.cell: InPlaceArray(self._array_for(port)) for port in updated}
        self._inputs = [(port.cell, self._storage(port)) for port in executable.inputs]
        self._outputs = [(port, self._storage(port)) for port in executable.outputs]

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        results, _held = self._bind(inputs)
        run_phases(*self._whole_run)
        return self._collect(results)

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        began, timings = time.perf_counter(), []
        results, _held = self._bind(inputs)
        for number, phase in enumerate(self.phases, self._first_phase):
            start = time.perf_counter()
            self._loaded.run_phase(number)
            seconds = time.perf_counter() - start
            timings.append(Timing(phase.label, start - began, seconds, phase.kernels))
        return self._collect(results), timings

    def _bind(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Array]]:
        """Point the cells at a run's arrays. Return its outputs, and the inputs to keep alive."""
        if self._in_place:
            inputs = self._without_aliases(inputs)
        held = []
        for (cell, storage), x in zip(self._inputs, inputs):  # noqa: B905
            if isinstance(x, DeviceArray):
                if x is storage:
                    continue
                x = x.array if type(x) is InPlaceArray else x.download()
            if storage is None:
                held.append(x := np.ascontiguousarray(x))
                self._cells[cell] = x.ctypes.data
            elif type(storage) is InPlaceArray:
                storage.array.reshape(-1)[:] = x.ravel()
            else:
                storage[:] = x.ravel()
        results = []
        for port, result in self._outputs:
            if result is None:
                result = np.empty(port.shape, port.dtype)
                self._cells[port.cell] = result.ctypes.data
            results.append(result)
        return results, held

    def _collect(self, results: list[Any]) -> list[Value]:
        if flags := self._flags.value:
            self._flags.value = 0
            if flags.to_bytes(8, "little")[4 * NEEDS_DIRECT]:
                raise Retry(Variant.DIRECT.value, lasting=False)
            # A model that has met large values will meet more, and should not run twice each time.
            raise Retry(Variant.CHECKED.value, lasting=True)
        return [x if type(x) is InPlaceArray or x.base is None else x.copy() for x in results]

    def _without_aliases(self, inputs: Sequence[Any]) -> list[Any]:
        """Copy a buffer that this run updates, wherever it is also given as another input."""
        own = self._in_place.values()
        return [
            x.download() if x is not storage and any(x is buffer for buffer in own) else x
            for (_, storage), x in zip(self._inputs, inputs, strict=True)
        ]

    def _storage(self, port: Port) -> Any:
        if port.cell in self._in_place:
            return self._in_place[port.cell]
        small = math.prod(port.shape) * port.dtype.itemsize <= _MOST_COPIED_BYTES
        return self._array_for(port) if small else None

    def _array_for(self, port: Port) -> Array:
        size = math.prod(port.shape) * port.dtype.itemsize
        array = pages.allocate(size).view(port.dtype).reshape(port.shape)
        self._cells[port.cell] = array.ctypes.data
        return array
