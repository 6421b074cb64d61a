"""Long short-term memory: one step, a sequence, or a sequence in both directions."""

from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.primitives import in_primitives
from tflrun.ops.recurrent import basic_lstm
from tflrun.ops.recurrent.cell import Positions
from tflrun.ops.recurrent.float_cell import FloatCell
from tflrun.ops.recurrent.integer_cell import IntegerCell
from tflrun.ops.recurrent.sequence import Operands, bidirectional

_ONE_WAY = Positions(sources={1: 0}, recurrent=5, state=18, norms=20)


def _is_basic(node: Node) -> bool:
    return bool(node.options.get("kernel_type"))


def _state(node: Node) -> tuple[int, ...]:
    return basic_lstm.STATE if _is_basic(node) else (_ONE_WAY.state, _ONE_WAY.state + 1)


@in_primitives("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", updates=_state)
def lstm(build: Builder, node: Node, *views: View | None) -> list[View]:
    operands = Operands(node, views)
    if _is_basic(node):
        return basic_lstm.lower(build, operands)
    cell = FloatCell if operands[0].view.dtype.kind == "f" else IntegerCell
    return cell(build, operands, _ONE_WAY).run()


@in_primitives("BIDIRECTIONAL_SEQUENCE_LSTM", updates=(35, 36, 37, 38))
def bidirectional_lstm(build: Builder, node: Node, *views: View | None) -> list[View]:
    operands = Operands(node, views)

    def run(sources: dict[int, int], backward: bool) -> list[View]:
        recurrent, state = (22, 37) if backward else (5, 35)
        return FloatCell(build, operands, Positions(sources, recurrent, state)).run(backward)

    return bidirectional(build, operands, run, backward_weights=18, auxiliary=39, gates=4)
