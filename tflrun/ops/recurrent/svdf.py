"""SVDF: filters over the features, then filters over a sliding history of their results."""

import operator

from tflrun.errors import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.expr import Expr
from tflrun.ir.graph import Node
from tflrun.ir.types import INT32
from tflrun.ir.view import View
from tflrun.ops.fused_activation import activate, fused_activation
from tflrun.ops.movement.parts import join, part
from tflrun.ops.primitives import in_primitives
from tflrun.ops.quant.fixed_point import rescale, to_output
from tflrun.ops.recurrent.sequence import Operands, Weights
from tflrun.ops.reduce_axes import reduce_axes


@in_primitives("SVDF", updates=(4,))
def svdf(build: Builder, node: Node, *views: View | None) -> list[View]:
    operands, rank = Operands(node, views), node.options["rank"]
    x, features, time, state = (operands[position] for position in (0, 1, 2, 4))
    (batch, _), (filters, memory) = x.view.shape, time.view.shape
    if rank < 1 or filters % rank:
        raise ModelError(f"its rank {rank} does not divide its {filters} filters")
    if state.view.size != batch * filters * memory:
        raise ModelError(f"its state {list(state.view.shape)} is not for a batch of {batch}")
    quantized = x.view.dtype.kind != "f"

    if quantized:
        sums = build.matmul(x.view, features.view, INT32, x.zero_point)
        to_state = float(x.scale * features.scale / state.scale)
        newest = build.apply(lambda t: to_output(rescale(t, to_state), state.tensor), sums)
    else:
        newest = Weights.stacked(build, [features]).times(x.view)
    older = part(build.reshape(state.view, (batch, filters, memory)), 2, 1, memory - 1)
    remembered = join(build, [older, newest.expand(2)], 2)

    def term(value: Expr, weight: Expr) -> Expr:
        if quantized:
            return (value.cast(INT32) - state.zero_point) * weight.cast(INT32)
        return value * weight

    def finish(total: Expr) -> Expr:
        if not quantized:
            return activate(fused_activation(node), total)
        # As in LiteRT, the activation is ignored, and only the output's range clamps.
        multiplier = state.scale * time.scale / node.output.quantized.scale
        return to_output(rescale(total, float(multiplier)), node.output)

    by_unit = (filters // rank, rank * memory)
    weights = build.reshape(time.view if quantized else time.as_float(build), by_unit)
    values = build.reshape(remembered, (batch, *by_unit))
    total = reduce_axes(build, "add", [-1], term, values, weights)
    total = build.reshape(total, (batch, by_unit[0]))
    if bias := operands.get(3):
        total = build.apply(operator.add, total, bias.view)
    return [build.apply(finish, total), build.reshape(remembered, state.view.shape)]
