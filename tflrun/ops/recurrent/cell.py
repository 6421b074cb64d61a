"""The structure of a full LSTM, whatever its arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from tflrun.ir.builder import Builder
from tflrun.ir.view import View
from tflrun.ops.movement.parts import split
from tflrun.ops.recurrent.sequence import Operand, Operands, State, unroll


class Gate(IntEnum):
    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


_WITH_PEEPHOLES = (Gate.INPUT, Gate.FORGET, Gate.OUTPUT)


@dataclass(frozen=True)
class Positions:
    """Where one direction's operands are. Those of the four gates follow each other."""

    sources: Mapping[int, int]  # each input, by its weights
    recurrent: int  # then come three peepholes, the biases, and the projection with its bias
    state: int  # the output state; the cell state follows
    norms: int | None = None


class Cell(ABC):
    """Without an input gate, the forget gate's complement serves."""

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
        return unroll(self.build, self._step, self.feed(), state, backward)

    def _step(self, fed: View, state: State) -> State:
        output, cell = state
        sums = dict(
            zip(self.gates, split(self.recall(fed, output), 1, len(self.gates)), strict=True)
        )
        admit = self.gate(Gate.INPUT, sums[Gate.INPUT], cell) if Gate.INPUT in sums else None
        forget, candidate = (self.gate(g, sums[g], cell) for g in (Gate.FORGET, Gate.CELL))
        cell = self.update(cell, forget, candidate, admit)
        return [self.emit(self.gate(Gate.OUTPUT, sums[Gate.OUTPUT], cell), cell), cell]

    @abstractmethod
    def feed(self) -> View:
        """What the inputs give each gate, side by side, for every step."""

    @abstractmethod
    def recall(self, fed: View, output: View) -> View:
        """One step of `feed`, plus what the previous output gives each gate."""

    @abstractmethod
    def gate(self, gate: Gate, total: View, cell: View) -> View:
        """A gate's value: its sum after the peephole, the norm and the activation."""

    @abstractmethod
    def update(self, cell: View, forget: View, candidate: View, admit: View | None) -> View:
        """The next cell state."""

    @abstractmethod
    def emit(self, gate: View, cell: View) -> View:
        """The next output."""
