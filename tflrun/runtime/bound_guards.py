"""Restates a step's guards for `Program.bind`, whose result checks them in native code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from tflrun.backends.binding import Argument, FreeUse, value_pattern
from tflrun.backends.values import Value, placeholder
from tflrun.ir.size_formulas import Pattern
from tflrun.ir.types import INT8, Array
from tflrun.runtime.plan import Guards, Plan, Step


def guarded_tensors(guards: Guards) -> list[int]:
    fixed = [tensor for tensor, _ in (*guards.shapes, *guards.orders, *guards.values)]
    return [*fixed, *guards.free.tensors] if guards.free else fixed


def guarded_arguments(
    guards: Guards, tensors: Sequence[int], arrays: Sequence[Value]
) -> list[Argument]:
    """Return what each tensor must be in later runs, given arrays for which the guards hold."""
    shapes: dict[int, Pattern] = {t: x.shape for t, x in zip(tensors, arrays, strict=True)}
    values = {tensor: value_pattern(numbers) for tensor, numbers in guards.values}
    if guards.free:
        shapes.update(guards.free.shapes)
        values.update({tensor: pattern for tensor, _, pattern in guards.free.values})
    return [
        Argument(array.dtype, shapes[tensor], values.get(tensor, ()))
        for tensor, array in zip(tensors, arrays, strict=True)
    ]


def free_use(plan: Plan, step: Step) -> FreeUse | None:
    """Describe a step's free sizes, leaving out those for which the plan has exact code."""
    if not (free := step.guards.free):
        return None
    excluded = []
    for other in plan.steps.get(step.start, ()):
        with suppress(KeyError):  # the other step has free sizes too, or reads other tensors
            if match := free.match(_stand_ins(other.guards)):
                excluded.append(match[0])
    return FreeUse(free.bounds, excluded, free.formulas, free.meter)


def _stand_ins(guards: Guards) -> Mapping[int, Array]:
    """Return arrays that have the guarded shapes and values, and take no memory."""
    shaped = {tensor: placeholder(shape, INT8) for tensor, shape in guards.shapes}
    return shaped | dict(guards.values)
