"""An executable that is ready to run: its code is loaded, and its cells point to memory."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from tflrun.backends import pages
from tflrun.backends.base import Program, Retry, Timing
from tflrun.backends.binding import BoundRun, Use
from tflrun.backends.cpu.executable import (
    ARENA,
    FLAGS,
    FLOAT_MODE,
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
from tflrun.backends.cpu.runtime.bound_call import BoundCallBuilder, can_guard
from tflrun.backends.cpu.runtime.library import Library
from tflrun.backends.cpu.runtime.loops import LoopMonitor
from tflrun.backends.cpu.runtime.pool import FLUSHING, bind_phases, load_dispatcher, run_phases
from tflrun.backends.values import DeviceArray, Value, is_broadcast_zero, on_host
from tflrun.backends.weights import Block
from tflrun.ir.types import Array
from tflrun.model_file import ModelFile

# Up to this size, copying an array costs less than asking NumPy for its address.
_MOST_COPIED_BYTES = 1 << 13
_MOST_RESIDENT_BYTES = 1 << 18  # a program holds two of each, so a larger one is a new array

_DONATED = object()  # the side of an array that belongs to no program

_RunCode = Callable[[int, int, int, int], int | None]  # as `run_phases`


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
        self.cells[FLOAT_MODE] = FLUSHING * binary.flushes_subnormals
        self.cells[binary.first_routine :] = [
            self._library.address(routine_name(number)) for number in range(binary.routines)
        ]
        # The address of each phase in the table, setup first, and of the table's end.
        first, ends = self._table.ctypes.data, (p.end for p in (*binary.setup, *binary.phases))
        self.starts = [first + WORD * word for word in (0, *ends)]

    def has_shared_phase(self, first: int) -> bool:
        """Return whether any phase from `first` on has several tasks, as its first word says."""
        return any(ctypes.c_int64.from_address(at).value > 1 for at in self.starts[first:-1])

    def run_phase(self, number: int) -> None:
        run_phases(self.threads, ctypes.addressof(self.cells), *self.starts[number : number + 2])


class Scratch:
    """The one arena of all a model's programs. They never run at once, and leave nothing in it."""

    def __init__(self) -> None:
        self.arena = pages.allocate(0)
        self.size = ctypes.c_int64()  # of the arena, for native code
        self._users: WeakSet[LoadedBinary] = WeakSet()

    def attach(self, loaded: LoadedBinary, size: int) -> None:
        self._users.add(loaded)
        if size > self.arena.size:
            self.arena, self.size.value = pages.allocate(size), size
        address = self.arena.ctypes.data
        for user in self._users if self.arena.size == size else [loaded]:
            user.cells[ARENA] = address


class ResidentArray(DeviceArray):
    """A result in its program's own memory. Another CPU program reads it where it lies."""

    def __init__(self, port: Port, side: object = None) -> None:
        self.side = side  # identifies the set of outputs that it belongs to
        self.shape, self.dtype = port.shape, port.dtype
        # A cache has many arrays and fills slowly, so huge pages would waste memory.
        self.array = _array_for(port, huge_pages=side is not _DONATED)
        self.address = self.array.ctypes.data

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
        threads = threads if loaded.has_shared_phase(self._first_phase) else 1
        self._whole_run = (threads, ctypes.addressof(loaded.cells), first, end)
        self._run_all = bind_phases(*self._whole_run)
        self._monitor = (
            LoopMonitor(binary.loops, loaded.starts[0], loaded.cells) if binary.loops else None
        )

        self._held = (blocks, file, scratch)  # native code has their addresses
        scratch.attach(loaded, binary.arena_bytes)
        bases = {number: block.storage.ctypes.data for number, block in enumerate(blocks)}
        bases[IN_FILE] = file.bytes.ctypes.data
        for cell, block, offset in executable.weights:
            self._cells[cell] = bases[block] + offset
            if block == IN_FILE and cell in binary.streamed:
                pages.collapse(file.bytes[offset : offset + binary.streamed[cell]])
        self.arena_bytes, self.weights = binary.arena_bytes, blocks

        self._donated = executable.outputs[: executable.donated]
        executable = executable._replace(
            inputs=executable.inputs[executable.donated :],
            outputs=executable.outputs[executable.donated :],
        )
        self._outputs = executable.outputs
        read = {port.cell for port in executable.inputs}
        self._in_place = {p.cell: ResidentArray(p) for p in executable.outputs if p.cell in read}
        self._inputs = [self._input(port) for port in executable.inputs]
        self._fresh: list[tuple[int, Port]] = []  # the outputs that are written to new arrays
        self._copied: list[tuple[int, Array]] = []  # those that are copied out of fixed ones
        # There are two sets of resident outputs, so that a run can read one and write the other.
        self._sides = tuple(
            [_Side(object(), [None] * len(executable.outputs), []) for _ in range(2)]
        )
        for position, port in enumerate(executable.outputs):
            self._add_output(position, port)

    def run(self, inputs: Sequence[Any], run_code: _RunCode | None = None) -> list[Value]:
        cells, held, (first, second) = self._cells, [], self._sides
        side, donated = first, None
        if self._donated:
            donated = list(map(self._bind_donated, self._donated, inputs))
            inputs = inputs[len(donated) :]
        if self._in_place:
            inputs = self._with_updated_buffers_loaded(inputs)
        for (cell, fixed, address), x in zip(self._inputs, inputs):  # noqa: B905
            if type(x) is ResidentArray:
                cells[cell] = x.address
                if x.side is first.token:
                    side = second
            elif fixed is None:
                held.append(x := np.ascontiguousarray(on_host(x)))
                cells[cell] = x.ctypes.data
            else:
                fixed[...] = x.ravel() if type(x) is np.ndarray else on_host(x).ravel()
                cells[cell] = address
        results = side.results.copy()
        for cell, address in side.addresses:
            cells[cell] = address
        for position, port in self._fresh:
            results[position] = array = np.empty(port.shape, port.dtype)
            cells[port.cell] = array.ctypes.data
        if self._monitor:
            self._run_with_pauses(self._monitor, run_code or run_phases)
        elif run_code:
            run_code(*self._whole_run)
        else:
            self._run_all()
        if self._flags.value:
            raise self._retry()
        for position, array in self._copied:
            results[position] = array.copy()
        return [*donated, *results] if donated else results

    def bind(self, use: Use) -> BoundRun | None:
        arguments, inputs, outputs, first_check, _ = use
        cells = [*(port.cell for port in self._donated), *(cell for cell, _, _ in self._inputs)]
        cell_of = {x: cell for x, cell in zip(inputs, cells, strict=True) if isinstance(x, int)}
        kept = {cell: x for x, cell in zip(inputs, cells, strict=True) if not isinstance(x, int)}
        if len(cell_of) + len(kept) < len(inputs) or not self._takes_as_they_are(kept):
            return None
        if not all(map(can_guard, arguments)):
            return None
        side = self._sides[any(x.side is self._sides[0].token for x in kept.values())]
        resident = [*inputs[: len(self._donated)], *side.results]
        fresh = {at for at in range(first_check) if resident[at] is None}
        if not fresh.issubset(at for at in outputs if isinstance(at, int)):
            return None

        call = BoundCallBuilder(first_cell := ctypes.addressof(self._cells))
        for position, argument in enumerate(arguments):
            call.argument(cell_of.get(position), argument)
        ports = [*self._donated, *self._bind_layout(call, use)]
        addresses = dict(side.addresses) | {cell: x.address for cell, x in kept.items()}
        for cell, address in addresses.items():
            call.prologue.store(first_cell + WORD * cell, address)
        for output in outputs:
            if isinstance(output, int):
                call.result(*ports[output][:3])
            else:
                call.constant_result(output)
        code: Any = self._whole_run[2:] if self._whole_run[0] == 1 else self._run_all
        if self._monitor:
            code = partial(self._run_with_pauses, self._monitor, run_phases)
        checks = [addresses[port.cell] for port in ports[first_check:]]
        run = call.finish(checks, ctypes.addressof(self._flags), code, owner=(self, inputs))
        return BoundRun(run, resident)

    def _bind_layout(self, call: BoundCallBuilder, use: Use) -> Sequence[Port]:
        """Add what depends on free sizes to the call's prologue, and return the outputs."""
        return self._outputs

    def profile(self, inputs: Sequence[Value]) -> tuple[list[Value], list[Timing]]:
        """A phase that a loop repeats has one timing, and so have the parts of a split kernel."""
        began, timings = time.perf_counter(), dict[Hashable, Timing]()
        numbers = {start: number for number, start in enumerate(self._loaded.starts)}

        def run_each_phase(threads: int, cells: int, at: int, end: int) -> int | None:
            while at != end:
                phase = self.phases[(number := numbers[at]) - self._first_phase]
                if not phase.kernels:  # a jump
                    if (following := load_dispatcher().follow(cells, at)) is None:
                        return at
                    at = following
                    continue
                start = time.perf_counter()
                self._loaded.run_phase(number)
                seconds, key = time.perf_counter() - start, (phase.label, phase.kernels)
                so_far = timings.get(key) or Timing(phase.label, start - began, 0, phase.kernels)
                timings[key] = so_far._replace(seconds=so_far.seconds + seconds)
                at = self._loaded.starts[number + 1]
            return None

        return self.run(inputs, run_each_phase), list(timings.values())

    def _run_with_pauses(self, monitor: LoopMonitor, run_code: _RunCode) -> None:
        threads, cells, first, end = self._whole_run
        monitor.start()
        # After a failed speculation, the values that a loop depends on may be wrong.
        while (jump := run_code(threads, cells, first, end)) and not self._flags.value:
            first = monitor.resume(jump)
        if not self._flags.value:
            monitor.finish()

    def _takes_as_they_are(self, values: dict[int, Any]) -> bool:
        """Return whether `run` would copy none of these resident inputs, which are by cell."""
        if any(type(x) is not ResidentArray for x in values.values()):
            return False
        # A binding would keep a large cache alive after a reset, and would gain it nothing.
        if sum(map(_bytes, self._donated)) > _MOST_RESIDENT_BYTES:
            return False
        donated = [values.get(port.cell) for port in self._donated]
        updated = {cell: x for cell, x in values.items() if x in self._in_place.values()}
        return updated == self._in_place and all(x and x.side is _DONATED for x in donated)

    def _retry(self) -> Retry:
        words, self._flags.value = bytes(self._flags), 0
        if words[4 * NEEDS_DIRECT]:
            return Retry(Variant.DIRECT.value, lasting=False)
        # A model that has met large values will meet more, and should not run twice each time.
        return Retry(Variant.CHECKED.value, lasting=True)

    def _bind_donated(self, port: Port, value: Value) -> ResidentArray:
        """Return the array to update: the value itself if a program has made it, or else a copy."""
        if type(value) is not ResidentArray or value.side is not _DONATED:
            content, value = on_host(value), ResidentArray(port, _DONATED)
            if not is_broadcast_zero(content):
                value.array.reshape(content.shape)[...] = content
        self._cells[port.cell] = value.address
        return value

    def _with_updated_buffers_loaded(self, inputs: Sequence[Value]) -> list[Value]:
        """Put each input that is updated in place into its buffer, unless it is there already."""
        own = [self._in_place.get(cell) for cell, _, _ in self._inputs]
        # A buffer that is also given as another input must be read before it changes.
        inputs = [
            on_host(x) if x is not buffer and any(x is each for each in own) else x
            for x, buffer in zip(inputs, own, strict=True)
        ]
        for x, buffer in zip(inputs, own, strict=True):
            if buffer and x is not buffer:
                source = x.array if type(x) is ResidentArray else on_host(x)
                buffer.array.reshape(-1)[:] = source.ravel()
        return [buffer or x for x, buffer in zip(inputs, own, strict=True)]

    def _input(self, port: Port) -> tuple[int, Array | None, int]:
        """Return its cell and, if it is small, the array that it is copied to and its address."""
        if port.free or _bytes(port) > _MOST_COPIED_BYTES:
            return port.cell, None, 0
        fixed = _array_for(port)
        return port.cell, fixed, fixed.ctypes.data

    def _add_output(self, position: int, port: Port) -> None:
        if port.cell in self._in_place:
            for side in self._sides:
                side.results[position] = self._in_place[port.cell]
        elif port.resident and _bytes(port) <= _MOST_RESIDENT_BYTES:
            for side in self._sides:
                side.results[position] = array = ResidentArray(port, side.token)
                side.addresses.append((port.cell, array.address))
        elif not port.free and _bytes(port) <= _MOST_COPIED_BYTES:
            self._copied.append((position, fixed := _array_for(port)))
            for side in self._sides:
                side.addresses.append((port.cell, fixed.ctypes.data))
        else:
            self._fresh.append((position, port))


class _Side(NamedTuple):
    token: object
    results: list[Any]  # each resident output at its position, and None for the others
    addresses: list[tuple[int, int]]  # the cell and address of each that is not a new array


def _bytes(port: Port) -> int:
    return math.prod(port.shape) * port.dtype.itemsize


def _array_for(port: Port, huge_pages: bool = True) -> Array:
    return pages.allocate(_bytes(port), huge_pages).view(port.dtype).reshape(port.shape)
