"""The basic LSTM: one matrix for input and output together, and no options."""

import math
import operator

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import minimum, sigmoid, tanh
from tflrun.ir.types import FLOAT32, INT32, UINT8
from tflrun.ir.view import View
from tflrun.ops.movement.parts import join, split
from tflrun.ops.quant.fixed_point import (
    quantize_multiplier,
    rounding_doubling_high_mul,
    rounding_shift_right,
)
from tflrun.ops.recurrent import int16
from tflrun.ops.recurrent.sequence import Operands

STATE = (1, 4)  # the previous output and cell state, which it overwrites
_CELL_INTEGER_BITS = 4
_UINT8_ZERO = 128


def lower(build: Builder, operands: Operands) -> list[View]:
    """The output, the cell state, LiteRT's two workspaces, and the new values of `STATE`."""
    x, previous, weights, bias, cell = (operands[position] for position in range(5))
    joined = join(build, [x.view, previous.view], 1)
    if joined.dtype == FLOAT32:
        sums = build.apply(operator.add, build.matmul(joined, weights.view), bias.view)
        update, emit = _update, _emit
    elif joined.dtype == UINT8 and round(math.log2(cell.scale)) == _CELL_INTEGER_BITS - 15:
        total = build.matmul(joined, weights.view, INT32, _UINT8_ZERO, weights.zero_point)
        sums = build.apply(lambda t, b: _to_gate(t + b, float(bias.scale)), total, bias.view)
        update, emit = _update_int16, _emit_uint8
    else:
        raise ModelError("it takes float32, or uint8 with a cell state of scale 2**-11")
    *gates, output_gate = split(sums, 1, 4)
    state = build.apply(update, cell.view, *gates)
    output = build.apply(emit, output_gate, state)
    return [output, state, joined, sums, output, state]


def _update(cell: Expr, admit: Expr, candidate: Expr, forget: Expr) -> Expr:
    return sigmoid(admit) * tanh(candidate) + sigmoid(forget) * cell


def _emit(gate: Expr, cell: Expr) -> Expr:
    return sigmoid(gate) * tanh(cell)


def _to_gate(total: Expr, scale: float) -> Expr:
    """LiteRT has only an optimized kernel for this, which rounds ties upwards both times."""
    significand, shift = quantize_multiplier(scale * 2 ** (15 - int16.GATE_INTEGER_BITS))
    high = rounding_doubling_high_mul(total << max(shift, 0), significand)
    return int16.saturated(high if shift >= 0 else ((high >> -shift - 1) + 1) >> 1)


def _update_int16(cell: Expr, admit: Expr, candidate: Expr, forget: Expr) -> Expr:
    added = rounding_doubling_high_mul(int16.logistic(admit), int16.tanh(candidate))
    kept = rounding_doubling_high_mul(int16.logistic(forget), cell)
    return int16.saturated(
        rounding_shift_right(added.cast(INT32), _CELL_INTEGER_BITS) + kept.cast(INT32)
    )


def _emit_uint8(gate: Expr, cell: Expr) -> Expr:
    squashed = int16.tanh(
        int16.saturated(cell.cast(INT32) << _CELL_INTEGER_BITS - int16.GATE_INTEGER_BITS)
    )
    output = rounding_doubling_high_mul(int16.logistic(gate), squashed).cast(INT32)
    return (minimum(rounding_shift_right(output, 8), 127) + _UINT8_ZERO).cast(UINT8)
