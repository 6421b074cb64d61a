"""One routine that packs the weights of any ordinary layer, since its sizes are data.

As a map, each layer's packing would be a routine of its own: a third of all that a network has.
Packing transposes blocks of *words*, where a word is the group of weights that one lane of a dot
takes. The kernel's last three axes are a step, a lane and a place in the word:

    for each row, which is a position on the other axes, and has its two addresses in a table:
        for each four steps: load four words for each lane, and store a vector for each step
"""

import functools
import math

import numpy as np

from tflrun.backends.cpu.llvm.access import concatenate
from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.legalize import legal
from tflrun.backends.cpu.llvm.routine import Frame, Routine, element_of
from tflrun.backends.cpu.llvm.writer import Offset, Value
from tflrun.backends.cpu.target import Target
from tflrun.ir.buffer import Buffer
from tflrun.ir.evaluate import evaluate, position_grid
from tflrun.ir.expr import TRUE, Expr, variable, walk
from tflrun.ir.index import Index, coordinates
from tflrun.ir.kernel import Kernel
from tflrun.ir.types import INT16, INT32, INT64, ceil_div
from tflrun.ir.view import View, replace_loads

_STEPS = 4  # in a block
_HEADER_WORDS = 5  # of the table
_SHIFT = variable("shift", INT32)


def is_plain_packing(kernel: Kernel) -> bool:
    """Whether a map only transposes whole words and converts their elements, with no padding."""
    if kernel.core or len(kernel.shape) < 4 or len(kernel.stores) != 1 or len(kernel.loads) != 1:
        return False
    (store,), (load,) = kernel.stores, kernel.loads
    (steps, lanes, group), (step, lane, member) = kernel.shape[-3:], coordinates(kernel.shape)[-3:]
    source, result = load.address, store.address
    conversion = walk([store.value], lambda expr: expr is not load)
    return (
        steps >= _STEPS
        and lanes in (2, 4, 8, 16)
        and group * load.dtype.itemsize in (1, 2, 4, 8)
        and "b" not in (load.dtype.kind, store.buffer.dtype.kind)
        and store.mask is load.mask is TRUE
        and not any(isinstance(expr, Index) or expr.reduces for expr in conversion)
        and (group == 1 or source.stride(member) == result.stride(member) == 1)
        and source.stride(step) == result.stride(lane) == group
        and None not in (source.stride(lane), result.stride(step))
    )


def write_packing(kernel: Kernel, target: Target, label: str) -> Routine:
    """Return the routine for a kernel that `is_plain_packing` accepts."""
    (store,), (load,), (_, lanes, group) = kernel.stores, kernel.loads, kernel.shape[-3:]
    weight = variable("weight", load.dtype)
    (converted,) = replace_loads([store.value], [load.payload], lambda _: weight)
    converted, shift = _without_zero_point(converted)
    body, declarations = _code(weight, converted, lanes, group, target)
    table = _table(kernel, shift).buffer
    pointers = [(buffer, 0) for buffer in (table, load.payload, store.buffer)]
    rows, cycles = math.prod(kernel.shape[:-3]), kernel.size / group / 2
    return Routine(kernel, label, body, declarations, pointers, rows, (), 1, cycles, 0, rows)


def _without_zero_point(converted: Expr) -> tuple[Expr, int]:
    """Replace what a widening to int16 adds with `_SHIFT`, since each layer has its own."""
    if converted.op == "cast" and converted.dtype == INT16 and converted.args[0].op == "add":
        x, shift = converted.args[0].args
        if shift.is_constant and shift.dtype == INT32:
            return (x + _SHIFT).cast(INT16), int(shift.payload)
    return converted, 0


@functools.lru_cache(maxsize=64)
def _code(
    weight: Expr, converted: Expr, lanes: int, group: int, target: Target
) -> tuple[str, list[str]]:
    """Emit the function, whose pointers are the table, the weights and the result."""
    code = Frame(target)
    table, source, result = (
        code.pointer(Buffer(0, dtype), Offset()) for dtype in (INT64, weight.dtype, converted.dtype)
    )
    element, word = element_of(weight.dtype), f"i{8 * group * weight.dtype.itemsize}"
    (converted,) = legal([converted])

    def entry(at: Offset | int) -> Value:
        return code.load(code.advanced(table, "i64", at), "i64")

    blocks, last_step, lane_stride, step_stride, shift = map(entry, range(_HEADER_WORDS))
    known = {_SHIFT: code.convert("trunc", shift, "i32")}
    with code.loop(code.operand(0), code.operand(1)) as row, code.loop(0, blocks) as block:
        at = code.weighted_sum([(row.index, 2)], _HEADER_WORDS)
        source = code.advanced(source, element, Offset(entry(at)))
        result = code.advanced(result, element_of(converted.dtype), Offset(entry(at.plus(1))))
        # The last block steps back, so that it ends where the row does.
        first = code.materialize(code.weighted_sum([(block.index, _STEPS)]))
        step = Offset(code.intrinsic("umin", first, last_step))
        runs = []
        for lane in range(lanes):
            start = code.advanced(source, element, Offset(code.binary("mul", lane_stride, lane)))
            runs.append(code.load(code.advanced(start, word, step), word, _STEPS))
        words = concatenate(code, runs)
        for number in range(_STEPS):
            vector = code.shuffle(words, range(number, words.lanes, _STEPS))
            vector = code.convert("bitcast", vector, element, lanes * group)
            vector = Emitter(code, vector.lanes, {}, known | {weight: vector}).value(converted)
            distance = code.binary("mul", code.materialize(step.plus(number)), step_stride)
            code.store(code.advanced(result, vector.element, Offset(distance)), vector)
    return code.body, list(code.declarations)


def _table(kernel: Kernel, shift: int) -> View:
    """Return the numbers that the routine needs, then each row's source and result addresses."""
    source, result = kernel.loads[0].address, kernel.stores[0].address
    steps, (step, lane, _) = kernel.shape[-3], coordinates(kernel.shape)[-3:]
    rows = (*kernel.shape[:-3], 1, 1, 1)
    starts = np.empty((*rows, 2), np.int64)
    starts[..., :1], starts[..., 1:] = evaluate([source, result], position_grid(rows))
    header = [ceil_div(steps, _STEPS), steps - _STEPS, source.stride(lane), result.stride(step)]
    return View.of(np.concatenate([np.array([*header, shift], np.int64), starts.ravel()]))
