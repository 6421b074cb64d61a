"""A full LSTM with int8 inputs, weights and outputs, and int16 gates and cell state."""

import math
import operator
from collections.abc import Mapping

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, where
from tflrun.ir.types import INT8, INT16, INT32, INT64, Array
from tflrun.ir.view import View
from tflrun.ops.quant.fixed_point import (
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    rescale,
    rounding_shift_right,
    to_output,
)
from tflrun.ops.quant.fixed_point_math import inverse_sqrt
from tflrun.ops.quant.requantize import scale_in_fixed_point
from tflrun.ops.recurrent.cell import Cell, Gate, Positions
from tflrun.ops.recurrent.int16 import GATE_INTEGER_BITS, logistic, saturated, tanh
from tflrun.ops.recurrent.sequence import Operand, Operands, rowwise, stack
from tflrun.ops.reduce_axes import reduce_axes

_NORM_BITS = 10  # fraction bits of the layer norm's mean


class IntegerCell(Cell):
    """The node's intermediates give each gate's scale before its norm, then the hidden value's."""

    def __init__(self, build: Builder, operands: Operands, at: Positions) -> None:
        super().__init__(build, operands, at)
        intermediates = build.node.intermediates
        if len(intermediates) != len(Gate) + 1:
            raise ModelError(f"it needs 5 intermediate tensors, and has {len(intermediates)}")
        self._hidden = intermediates[-1].quantized
        self._gate_scales = {
            gate: intermediates[gate].quantized.scale
            if self.norms
            else 2.0 ** (GATE_INTEGER_BITS - 15)
            for gate in self.gates
        }
        exponent = math.log2(self.cell_state.scale)
        self._cell_bits = 15 + round(exponent)
        if abs(exponent - round(exponent)) > 1e-3 or not 0 <= self._cell_bits <= 6:
            raise ModelError("its cell state's scale must be a power of two from 2**-15 to 2**-9")
        self._recurrent = self._stacked(self.output_state, self.recurrent)

    def project_inputs(self) -> View:
        build, ((x, weights),) = self.build, self.sources
        matrix, multipliers = self._stacked(x, weights)
        total = rowwise(build, lambda rows: build.matmul(rows, matrix, INT32, x.zero_point), x.view)
        if not self.norms:
            total = build.apply(operator.add, total, stack(build, [*self.biases.values()]))
        return build.apply(saturated, scale_in_fixed_point(build, total, multipliers))

    def add_recurrent(self, projected: View, output: View) -> View:
        build, (matrix, multipliers) = self.build, self._recurrent
        total = build.matmul(output, matrix, INT32, self.output_state.zero_point)
        steps = scale_in_fixed_point(build, total, multipliers)
        return build.apply(
            lambda projected, steps: saturated(projected.cast(INT32) + steps), projected, steps
        )

    def gate(self, gate: Gate, total: View, cell: View) -> View:
        if peephole := self.peepholes.get(gate):
            real = peephole.scale * 2.0 ** (self._cell_bits - 15) / self._gate_scales[gate]
            total = self.build.apply(
                lambda t, w, c: saturated(t.cast(INT32) + rescale(_product(w, c), float(real))),
                *(total, peephole.view, cell),
            )
        if self.norms:
            total = self._normalized(total, self.norms[gate], self.biases[gate].view)
        return self.build.apply(tanh if gate == Gate.CELL else logistic, total)

    def update(self, cell: View, forget: View, candidate: View, input_gate: View | None) -> View:
        limit = _quantized_clip(self.options["cell_clip"], self.cell_state.scale, 2**15 - 1)

        def mixed(cell: Expr, forget: Expr, candidate: Expr, input_gate: Expr) -> Expr:
            kept = rounding_shift_right(_product(forget, cell), 15)
            added = rounding_shift_right(_product(input_gate, candidate), 15 + self._cell_bits)
            return (
                clamp(kept + added, -limit, limit).cast(INT16) if limit else saturated(kept + added)
            )

        input_gate = input_gate or self.build.apply(lambda forget: 2**15 - 1 - forget, forget)
        return self.build.apply(mixed, cell, forget, candidate, input_gate)

    def output(self, gate: View, cell: View) -> View:
        build, state = self.build, self.output_state
        # LiteRT negates the hidden zero point before a projection. That changes what is clamped.
        zero_point = -self._hidden.zero_point if self.projection else self._hidden.zero_point
        to_hidden = float(np.float32(2.0**-30 / self._hidden.scale))

        def hidden_value(gate: Expr, cell: Expr) -> Expr:
            steps = rescale(_product(gate, tanh(cell, self._cell_bits)), to_hidden)
            return clamp(steps + zero_point, -128, 127).cast(INT8)

        hidden = build.apply(hidden_value, gate, cell)
        if self.projection is None:
            return hidden
        total = build.matmul(hidden, self.projection.view, INT32, zero_point)
        if self.projection_bias:
            total = build.apply(operator.add, total, self.projection_bias.view)
        real = float(self.projection.scale * self._hidden.scale / state.scale)
        output = build.apply(lambda total: to_output(rescale(total, real), state.tensor), total)
        limit = _quantized_clip(self.options["proj_clip"], build.node.output.quantized.scale, 127)
        return build.apply(lambda x: clamp(x, -limit, limit), output) if limit else output

    def _stacked(self, x: Operand, weights: Mapping[Gate, Operand]) -> tuple[View, Array]:
        """Return one matrix for all gates, and the multiplier of each of its rows."""
        matrix = stack(self.build, [*weights.values()])
        if (x.view.dtype, matrix.dtype) != (INT8, INT8):
            raise ModelError(f"it cannot multiply {x.view.dtype} by {matrix.dtype} weights")
        reals = [w.scale * x.scale / self._gate_scales[gate] for gate, w in weights.items()]
        return matrix, np.repeat(reals, matrix.shape[0] // len(reals))

    def _normalized(self, x: View, weights: Operand, bias: View) -> View:
        build, count, one = self.build, x.shape[1], 1 << _NORM_BITS
        total = reduce_axes(build, "add", [-1], lambda x: x.cast(INT64), x)
        squares = reduce_axes(build, "add", [-1], lambda x: _product(x, x).cast(INT64), x)
        significand, shift = quantize_multiplier(weights.scale)
        fallback_variance = max(1, int(10000 * weights.scale))

        def scaled(x: Expr, total: Expr, squares: Expr, weight: Expr, bias: Expr) -> Expr:
            mean = total * one / count
            variance = ((squares * (one * one // count) - mean * mean) / (one * one)).cast(INT32)
            deviations = multiply_by_quantized_multiplier(
                x.cast(INT32) * one - mean.cast(INT32),
                *inverse_sqrt(where(variance < 1, fallback_variance, variance)),
            )
            weighted = rounding_shift_right(deviations * weight.cast(INT32) + bias, _NORM_BITS)
            fraction_bits = 15 - GATE_INTEGER_BITS
            return saturated(
                multiply_by_quantized_multiplier(weighted, significand, shift + fraction_bits)
            )

        return build.apply(scaled, x, total, squares, weights.view, bias)


def _product(a: Expr, b: Expr) -> Expr:
    return a.cast(INT32) * b.cast(INT32)


def _quantized_clip(limit: float, scale: float | np.float32, most: int) -> int:
    """Quantize a clip limit. 0 means no clipping."""
    return int(min(float(np.float32(max(limit, 0)) / np.float32(scale)), most))
