"""The structure of a full LSTM cell, which the float and the integer arithmetic share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum

from tflrun.classes import dataclass
from tflrun.ir.builder import Builder
from tflrun.ir.view import View
from tflrun.ops.movement.parts import split
from tflrun.ops.recurrent.sequence import Operand, Operands, State, scan


class Gate(IntEnum):
    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


_WITH_PEEPHOLES = (Gate.INPUT, Gate.FORGET, Gate.OUTPUT)


@dataclass(frozen=True)
class Positions:
    """The positions of one direction's operands. Those of the four gates are consecutive."""

    sources: Mapping[int, int]  # from the position of input weights to that of their input
    recurrent: int  # followed by three peepholes, the biases, and the projection with its bias
    state: int  # the output state; the cell state follows
    norms: int | None = None


class Cell(ABC):
    """One direction of an LSTM. If it has no input gate (CIFG), that is 1 - the forget gate."""

    def __init__(self, build: Builder, operands: Operands, at: Positions) -> None:
        self.build, self.options = build, build.node.options
        self.gates = list(Gate)[0 if operands.get(at.recurrent) else 1 :]

        def by_gate(first: int) -> dict[Gate, Operand]:
            return {gate: operands[first + gate] for gate in self.gates}

        self.sources = [(operands[x], by_gate(weights)) for weights, x in at.sources.items()]
        self.recurrent = by_gate(at.recurrent)
        self.peepholes = {
            gate: peephole
            for offset, gate in enumerate(_WITH_PEEPHOLES)
            if (peephole := operands.get(at.recurrent + 4 + offset))
        }
        self.biases = by_gate(at.recurrent + 7)
        self.projection = operands.get(at.recurrent + 11)
        self.projection_bias = operands.get(at.recurrent + 12)
        self.output_state, self.cell_state = operands[at.state], operands[at.state + 1]
        self.norms = by_gate(at.norms) if at.norms and operands.get(at.norms + Gate.FORGET) else {}

    def run(self, backward: bool = False) -> list[View]:
        state = [self.output_state.view, self.cell_state.view]
        return scan(self.build, self._step, self.project_inputs(), state, backward)

    def _step(self, projected: View, state: State) -> State:
        output, cell = state
        sums = dict(
            zip(
                self.gates,
                split(self.add_recurrent(projected, output), 1, len(self.gates)),
                strict=True,
            )
        )
        input_gate = self.gate(Gate.INPUT, sums[Gate.INPUT], cell) if Gate.INPUT in sums else None
        forget, candidate = (self.gate(g, sums[g], cell) for g in (Gate.FORGET, Gate.CELL))
        cell = self.update(cell, forget, candidate, input_gate)
        return [self.output(self.gate(Gate.OUTPUT, sums[Gate.OUTPUT], cell), cell), cell]

    @abstractmethod
    def project_inputs(self) -> View:
        """Return the inputs' contribution to every gate, side by side, for all steps."""

    @abstractmethod
    def add_recurrent(self, projected: View, output: View) -> View:
        """Add the previous output's contribution to one step of `project_inputs`."""

    @abstractmethod
    def gate(self, gate: Gate, total: View, cell: View) -> View:
        """Return a gate's value: its sum after the peephole, the layer norm and the activation."""

    @abstractmethod
    def update(self, cell: View, forget: View, candidate: View, input_gate: View | None) -> View:
        """Return the next cell state."""

    @abstractmethod
    def output(self, gate: View, cell: View) -> View:
        """Return the next output, given the output gate and the new cell state."""
