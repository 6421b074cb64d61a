"""Plain recurrent layers."""

import operator

from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.fused_activation import activate, fused_activation
from tflrun.ops.primitives import in_primitives
from tflrun.ops.recurrent.sequence import (
    Operands,
    State,
    Weights,
    bidirectional,
    scan,
)


@in_primitives("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", updates=(4,))
def rnn(build: Builder, node: Node, *views: View | None) -> list[View]:
    return _one_way(build, Operands(node, views), first=1, sources={1: 0})


@in_primitives("BIDIRECTIONAL_SEQUENCE_RNN", updates=(4, 8))
def bidirectional_rnn(build: Builder, node: Node, *views: View | None) -> list[View]:
    operands = Operands(node, views)

    def run(sources: dict[int, int], backward: bool) -> list[View]:
        return _one_way(build, operands, 5 if backward else 1, sources, backward)

    return bidirectional(build, operands, run, backward_weights=5, auxiliary=9, gates=1)


def _one_way(
    build: Builder, operands: Operands, first: int, sources: dict[int, int], backward: bool = False
) -> list[View]:
    """Lower one direction. Input weights, recurrent weights, bias and state start at `first`.

    `sources` maps the position of each input weight matrix to the position of its input.
    """
    recurrent = Weights.stacked(build, [operands[first + 1]])
    activation = fused_activation(build.node)
    projected = operands[first + 2].view
    for weights, x in sources.items():
        product = Weights.stacked(build, [operands[weights]]).times(operands[x].view)
        projected = build.apply(operator.add, projected, product)

    def step(projected: View, state: State) -> State:
        return [
            build.apply(
                lambda a, b: activate(activation, a + b), projected, recurrent.times(state[0])
            )
        ]

    return scan(build, step, projected, [operands[first + 3].view], backward)
