"""Makes a built-in function that runs one program, with no Python on the way to its kernels.

A small model computes in less time than ctypes takes to pass its arguments. bound_call.ll has the
function's code, and each instance reads a table that is written here.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

import numpy as np

from tflrun.backends.binding import Argument, FreeUse, WorkMeter
from tflrun.backends.cpu.executable import WORD
from tflrun.backends.cpu.runtime.pool import load_dispatcher
from tflrun.backends.cpu.runtime.prologue import LOADED_SIZES, Prologue, Term, Word
from tflrun.ir.types import Array, DType

_MOST_GUARDED_VALUES = 256  # each takes two instructions of the prologue
_METH_FASTCALL = 0x80
_NEW_COPY, _EMPTY = 85, 184  # the places of PyArray_NewCopy and PyArray_Empty in NumPy's C API
_new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _Table(np.ndarray[Any, Any]):
    """The function's `self`. It keeps alive the objects whose addresses it has."""

    held: object


def can_guard(argument: Argument) -> bool:
    count = len(argument.values)
    return not count or (count <= _MOST_GUARDED_VALUES and argument.dtype.itemsize in LOADED_SIZES)


class BoundCallBuilder:
    """Describes a call, its arguments first. `cells` is the address of the program's cells."""

    def __init__(self, cells: int) -> None:
        self.prologue = Prologue()
        self._cells = cells
        self._parameters: dict[str, Word] = {}
        self._arguments: list[tuple[int, ...]] = []
        self._results: list[tuple[int, ...]] = []
        self._held: list[object] = []

    def argument(self, cell: int | None, argument: Argument) -> None:
        """Take an array, guard it, and put its address in a cell if kernels read it."""
        prologue, (dtype, shape, values) = self.prologue, argument
        data, extents = prologue.at(self._place(cell)), prologue.at(prologue.record(0))
        self._arguments.append((data.address, self._hold(dtype), len(shape), extents.address))
        for axis, wanted in enumerate(shape):
            self._match(prologue.element(extents, axis), wanted)
        for position, wanted in enumerate(values):
            self._match(prologue.element(data, position, dtype.itemsize), wanted)

    def parameters(self, free: FreeUse) -> list[Any]:
        """Guard the parameters that the arguments give, meter the run, and return them."""
        prologue, meter = self.prologue, ctypes.addressof(free.meter)
        found: list[Any] = []
        for number, (low, high) in enumerate(free.bounds):
            found.append(self._parameters.get(str(number), low))
            prologue.require(found[-1], low, high)
        for excluded in free.excluded:
            differences = [x - n for x, n in zip(found, excluded, strict=True)]
            prologue.require(sum(x * x for x in differences), low=1)
        work, *conditions = free.formulas.compiled()(found)
        allowance = prologue.at(meter + WorkMeter.allowance.offset)
        for condition in conditions:
            prologue.require(condition)
        prologue.require(work, high=allowance)
        prologue.store(meter + WorkMeter.last.offset, work)
        prologue.store(allowance.address, allowance - work)
        self._hold(free.meter)
        return found

    def result(self, cell: int, shape: Sequence[Term], dtype: DType) -> None:
        """Return a new array from each call, which kernels find in a cell."""
        extents = self.prologue.record(*(0 if isinstance(n, Word) else n for n in shape))
        for axis, extent in enumerate(shape):
            if isinstance(extent, Word):
                self.prologue.store(extents + WORD * axis, extent)
        self._results.append((self._place(cell), 0, len(shape), extents, self._hold(dtype)))

    def constant_result(self, array: Array) -> None:
        self._results.append((self._place(None), self._hold(array), 0, 0, 0))

    def finish(
        self,
        checks: Sequence[int],
        flags: int,
        code: tuple[int, int] | Callable[[], object],
        owner: object,
    ) -> Callable[..., list[Array] | None]:
        """Return the function. Every address must be valid for as long as `owner` lives.

        `code` is the first phase and the end, if the calling thread runs them alone and without a
        pause, and otherwise a function that runs them.
        """

        def span(words: Sequence[int]) -> tuple[int, int]:
            start = self.prologue.record(*words)
            return start, start + WORD * len(words)

        words = [
            *(id(np.ndarray), id(None)),
            *(len(self._arguments), span([w for record in self._arguments for w in record])[0]),
            *span(self.prologue.instructions),
            *(len(self._results), *span([w for record in self._results for w in record])),
            *span(checks),
            flags,
            *((id(code), 0, 0, 0) if callable(code) else (0, self._cells, *code)),
            *_numpy_functions(),
        ]
        table = np.array(words, np.int64).view(_Table)
        table.held = (self.prologue.memory, self._held, code, owner)
        function: Callable[..., list[Array] | None] = _new_function(_definition(), table, None)
        return function

    def _match(self, found: Word, wanted: int | str) -> None:
        expected = self._parameters.setdefault(wanted, found) if isinstance(wanted, str) else wanted
        if expected is not found:
            self.prologue.require(found, expected, expected)

    def _place(self, cell: int | None) -> int:
        return self.prologue.record(0) if cell is None else self._cells + WORD * cell

    def _hold(self, python_object: object) -> int:
        self._held.append(python_object)
        return id(python_object)


@functools.cache
def _definition() -> int:
    """Return the address of the PyMethodDef. It is never freed, as functions point to it."""
    definition = _MethodDef(b"bound_call", load_dispatcher().bound_call, _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(py_object(definition))
    return ctypes.addressof(definition)


@functools.cache
def _numpy_functions() -> tuple[int, int]:
    """Find two functions of NumPy's C API, as `import_array` does in an extension."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(c_void_p), py_object, c_char_p)
    api = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return api[_NEW_COPY], api[_EMPTY]
