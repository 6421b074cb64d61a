"""LiteRT's basic LSTM kernel: one matrix for the input and the previous output, and no options."""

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
    """Return the output, the cell state, LiteRT's two workspaces, and the new values of `STATE`."""
    x, previous, weights, bias, cell = (operands[position] for position in range(5))
    joined = join(build, [x.view, previous.view], 1)
    if joined.dtype == FLOAT32:
        sums = build.apply(operator.add, build.matmul(joined, weights.view), bias.view)
        update, output_of = _update, _output
    elif joined.dtype == UINT8 and round(math.log2(cell.scale)) == _CELL_INTEGER_BITS - 15:
        total = build.matmul(joined, weights.view, INT32, _UINT8_ZERO, weights.zero_point)
        sums = build.apply(lambda t, b: _to_gate(t + b, float(bias.scale)), total, bias.view)
        update, output_of = _update_int16, _output_uint8
    else:
        raise ModelError("it takes float32, or uint8 with a cell state of scale 2**-11")
    *gates, output_gate = split(sums, 1, 4)
    state = build.apply(update, cell.view, *gates)
    output = build.apply(output_of, output_gate, state)
    return [output, state, joined, sums, output, state]


def _update(cell: Expr, input_gate: Expr, candidate: Expr, forget: Expr) -> Expr:
    return sigmoid(input_gate) * tanh(candidate) + sigmoid(forget) * cell


def _output(gate: Expr, cell: Expr) -> Expr:
    return sigmoid(gate) * tanh(cell)


def _to_gate(total: Expr, scale: float) -> Expr:
    """Requantize a gate's sum as LiteRT's optimized kernel does, rounding ties upwards twice.

    LiteRT has no reference kernel for this.
    """
    significand, shift = quantize_multiplier(scale * 2 ** (15 - int16.GATE_INTEGER_BITS))
    high = rounding_doubling_high_mul(total << max(shift, 0), significand)
    return int16.saturated(high if shift >= 0 else ((high >> -shift - 1) + 1) >> 1)


def _update_int16(cell: Expr, input_gate: Expr, candidate: Expr, forget: Expr) -> Expr:
    added = rounding_doubling_high_mul(int16.logistic(input_gate), int16.tanh(candidate))
    kept = rounding_doubling_high_mul(int16.logistic(forget), cell)
    return int16.saturated(
        rounding_shift_right(added.cast(INT32), _CELL_INTEGER_BITS) + kept.cast(INT32)
    )


def _output_uint8(gate: Expr, cell: Expr) -> Expr:
    squashed = int16.tanh(
        int16.saturated(cell.cast(INT32) << _CELL_INTEGER_BITS - int16.GATE_INTEGER_BITS)
    )
    output = rounding_doubling_high_mul(int16.logistic(gate), squashed).cast(INT32)
    return (minimum(rounding_shift_right(output, 8), 127) + _UINT8_ZERO).cast(UINT8)
