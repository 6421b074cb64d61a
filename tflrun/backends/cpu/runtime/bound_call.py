"""Makes a built-in function that runs one program, with no Python on the way to its kernels.

A small model computes in less time than ctypes takes to pass its arguments. bound_call.ll has the
function's code, and each instance reads a table that is written here.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_void_p, py_object
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from tflrun.backends.cpu.executable import WORD
from tflrun.backends.cpu.runtime.pool import load_dispatcher
from tflrun.ir.types import Array, DType, Shape

_METH_FASTCALL = 0x80
_HEAD_WORDS = 16  # those of %Table, and then a cell for the arrays that no kernel touches
_new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Argument(NamedTuple):
    cell: int | None
    shape: Shape
    dtype: DType


class Result(NamedTuple):
    cell: int | None
    allocate: Callable[[], Array]


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _Table(np.ndarray[Any, Any]):
    """The function's `self`. It keeps alive the objects whose addresses it has."""

    held: object


def bound_call(
    cells: int,
    arguments: Sequence[Argument],
    words: Sequence[tuple[int, int]],
    results: Sequence[Result],
    checks: Sequence[int],
    flags: int,
    code: tuple[int, int] | Callable[[], object],
    owner: object,
) -> Callable[..., list[Array] | None]:
    """Return a function that fills a program's cells, runs its code and returns the results.

    `words` pairs other addresses with what to write there. Like `cells`, `checks` and `flags`, they
    must be valid for as long as `owner` lives. `code` is the first phase and the end, if the
    calling thread runs them alone and without a pause, and otherwise a function that runs them.
    """
    counts = [4 * len(arguments), 2 * len(words), 2 * len(results), len(checks)]
    counts += [len(argument.shape) for argument in arguments]
    table = np.empty(_HEAD_WORDS + 1 + sum(counts), np.int64).view(_Table)
    table.held = (arguments, results, code, owner)
    spare = table.ctypes.data + WORD * _HEAD_WORDS
    starts = list(accumulate((WORD * count for count in counts), initial=spare + WORD))

    def place(cell: int | None) -> int:
        return spare if cell is None else cells + WORD * cell

    records = [
        (id(np.ndarray), id(None), len(arguments), starts[0], *starts[1:3]),
        (len(results), *starts[2:4], *starts[3:5], flags),
        (id(code), 0, 0, 0) if callable(code) else (0, cells, *code),
        (0,),
        *(
            (place(cell), id(dtype), len(shape), extents)
            for (cell, shape, dtype), extents in zip(arguments, starts[4:], strict=False)
        ),
        *words,
        *((place(cell), id(allocate)) for cell, allocate in results),
        checks,
        *(argument.shape for argument in arguments),
    ]
    table[:] = list(chain.from_iterable(records))
    function: Callable[..., list[Array] | None] = _new_function(_definition(), table, None)
    return function


@functools.cache
def _definition() -> int:
    """Return the address of the PyMethodDef. It is never freed, as functions point to it."""
    definition = _MethodDef(b"bound_call", load_dispatcher().bound_call, _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(py_object(definition))
    return ctypes.addressof(definition)
