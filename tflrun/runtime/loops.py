"""Notices that a loop which the executor runs has begun to repeat itself."""

from collections.abc import Sequence

from tflrun.backends.values import Value, on_host
from tflrun.compiler.graph.counters import deciding_positions
from tflrun.ir.graph import Graph
from tflrun.limits import CycleDetector


class LoopHistory:
    def __init__(self, condition: Graph, body: Graph) -> None:
        self._positions = deciding_positions(condition, body)
        self._cycles = CycleDetector()

    def check(self, values: Sequence[Value]) -> None:
        """Raise if the values that decide the condition have been seen before."""
        if self._positions is not None:
            parts = []
            for array in (on_host(values[position]) for position in self._positions):
                content = (
                    repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
                )
                parts += [repr(array.shape).encode(), content]
            self._cycles.check(parts)
