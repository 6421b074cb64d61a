"""A full LSTM with float state, and float or hybrid weights."""

import operator
from functools import partial

from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.functions import clamp, sigmoid, sqrt
from tflrun.ir.view import View
from tflrun.ops.fused_activation import activate, fused_activation
from tflrun.ops.movement.parts import join
from tflrun.ops.recurrent.cell import Cell, Gate, Positions
from tflrun.ops.recurrent.sequence import Operands, Weights, stack
from tflrun.ops.reduce_axes import reduce_axes

_MIN_VARIANCE = 1e-8


class FloatCell(Cell):
    def __init__(self, build: Builder, operands: Operands, at: Positions) -> None:
        super().__init__(build, operands, at)
        self._activate = partial(activate, fused_activation(build.node))
        self._peepholes = {
            gate: weights.as_float(build) for gate, weights in self.peepholes.items()
        }
        self._projection = self.projection and Weights.stacked(build, [self.projection])
        # A vector of recurrent weights is the diagonal of a matrix.
        recurrent = [*self.recurrent.values()]
        diagonal = any(weights.view.ndim == 1 for weights in recurrent)
        groups = [[weights] for weights in recurrent] if diagonal else [recurrent]
        self._recurrent = [
            group[0].as_float(build) if group[0].view.ndim == 1 else Weights.stacked(build, group)
            for group in groups
        ]

    def project_inputs(self) -> View:
        terms = [] if self.norms else [stack(self.build, [*self.biases.values()])]
        for x, weights in self.sources:
            terms.append(Weights.stacked(self.build, [*weights.values()]).times(x.view))
        return self.build.apply(lambda first, *rest: sum(rest, first), *terms)

    def add_recurrent(self, projected: View, output: View) -> View:
        products = [
            w.times(output) if isinstance(w, Weights) else self.build.apply(operator.mul, w, output)
            for w in self._recurrent
        ]
        return self.build.apply(operator.add, projected, join(self.build, products, 1))

    def gate(self, gate: Gate, total: View, cell: View) -> View:
        if peephole := self._peepholes.get(gate):
            total = self.build.apply(lambda t, w, c: t + w * c, total, peephole, cell)
        if self.norms:
            total = self._normalized(total, self.norms[gate].view, self.biases[gate].view)
        return self.build.apply(self._activate if gate == Gate.CELL else sigmoid, total)

    def update(self, cell: View, forget: View, candidate: View, input_gate: View | None) -> View:
        def mixed(cell: Expr, forget: Expr, candidate: Expr, input_gate: Expr) -> Expr:
            return _clipped(forget * cell + candidate * input_gate, self.options["cell_clip"])

        input_gate = input_gate or self.build.apply(lambda forget: 1 - forget, forget)
        return self.build.apply(mixed, cell, forget, candidate, input_gate)

    def output(self, gate: View, cell: View) -> View:
        output = self.build.apply(lambda gate, cell: gate * self._activate(cell), gate, cell)
        if self._projection is None:
            return output
        output = self._projection.times(output)
        if self.projection_bias:
            output = self.build.apply(operator.add, output, self.projection_bias.view)
        return self.build.apply(lambda x: _clipped(x, self.options["proj_clip"]), output)

    def _normalized(self, x: View, weights: View, bias: View) -> View:
        build, count = self.build, x.shape[1]
        total = reduce_axes(build, "add", [-1], lambda x: x, x)
        centred = build.apply(lambda x, total: x - total / count, x, total)
        squares = reduce_axes(build, "add", [-1], lambda x: x * x, centred)

        def scaled(x: Expr, squares: Expr, weight: Expr, bias: Expr) -> Expr:
            return x * (1 / sqrt(squares / count + _MIN_VARIANCE)) * weight + bias

        return build.apply(scaled, centred, squares, weights, bias)


def _clipped(x: Expr, limit: float) -> Expr:
    return clamp(x, -limit, limit) if limit > 0 else x
