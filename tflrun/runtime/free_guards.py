"""The guards of a step that has free sizes. Checking them yields the parameters for its program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

from tflrun.backends.binding import WorkMeter
from tflrun.backends.values import Value, on_host
from tflrun.classes import dataclass
from tflrun.ir.size_formulas import Pattern, SizeFormulas
from tflrun.ir.types import Shape

PARAMETERS = -1  # the tensor id under which a run holds them, as the last input of the step's call

Parameters = tuple[int, ...]


@dataclass(eq=False, slots=True)
class FreeGuards:
    shapes: tuple[tuple[int, Pattern], ...]
    values: tuple[tuple[int, Shape, Pattern], ...]  # of the tensors that decided a shape
    bounds: tuple[tuple[int, int], ...]  # of each parameter, inclusive
    formulas: SizeFormulas  # the run's work, and then sizes that must not be negative

    meter: WorkMeter = field(default_factory=WorkMeter, init=False)  # for its bound runs
    _evaluate: Callable[[Sequence[int]], list[int]] | None = field(default=None, init=False)

    @property
    def tensors(self) -> list[int]:
        return [*(tensor for tensor, _ in self.shapes), *(tensor for tensor, _, _ in self.values)]

    def match(self, values: Mapping[int, Value]) -> tuple[Parameters, int] | None:
        """Return the parameters and the work of a run on these values, if the guards hold."""
        found: dict[str, int] = {}
        for tensor, pattern in self.shapes:
            if not _matches(values[tensor].shape, pattern, found):
                return None
        for tensor, shape, pattern in self.values:
            value = on_host(values[tensor])
            if value.shape != shape or not _matches(value.ravel().tolist(), pattern, found):
                return None
        parameters = tuple([found.get(str(n), low) for n, (low, _) in enumerate(self.bounds)])
        for parameter, (low, high) in zip(parameters, self.bounds, strict=True):
            if not low <= parameter <= high:
                return None
        self._evaluate = self._evaluate or self.formulas.compiled()
        results = self._evaluate(parameters)
        return (parameters, results[0]) if min(results) >= 0 else None


def _matches(numbers: Sequence[int], pattern: Pattern, found: dict[str, int]) -> bool:
    if len(numbers) != len(pattern):
        return False
    for number, wanted in zip(numbers, pattern, strict=True):
        if number != (found.setdefault(wanted, number) if isinstance(wanted, str) else wanted):
            return False
    return True
