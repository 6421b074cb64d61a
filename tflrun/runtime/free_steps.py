"""The planner's part in free sizes: noting what has varied, and turning conditions into guards."""

from collections.abc import Iterable, Sequence

from tflrun.backends.values import Values, on_host
from tflrun.compiler.analysis import GraphAnalysis
from tflrun.ir.size_formulas import Pattern
from tflrun.ir.sizes import FreeSizes, Size, is_free
from tflrun.runtime.free_guards import FreeGuards
from tflrun.runtime.plan import Guards, Step


def note_variation(analysis: GraphAnalysis, earlier: Sequence[Step], values: Values) -> None:
    """Compare a run's values with the guards of earlier steps, or else with the declared shapes."""
    varying = analysis.varying
    if not earlier:
        for tensor in analysis.last_read:
            if tensor.id in values:
                varying.note_shape(tensor.id, values[tensor.id].shape, tensor.shape)
    for guards in (step.guards for step in earlier if step.has_run or step.executable):
        free = guards.free
        for id_, shape in (*guards.shapes, *(free.shapes if free else ())):
            varying.note_shape(id_, values[id_].shape, shape)
        numbers = [(id_, value.ravel().tolist()) for id_, value in guards.values]
        numbers += [(id_, list(pattern)) for id_, _, pattern in (free.values if free else ())]
        for id_, before in numbers:
            varying.note_value(id_, on_host(values[id_]), before)


def free_guards(guards: Guards, sizes: FreeSizes, work: int) -> Guards:
    """Move the guards that have free sizes in them to `free`, with all conditions on those."""

    def pattern(numbers: Iterable[int]) -> Pattern:
        return tuple(str(sizes.number_of(n)) if isinstance(n, Size) else n for n in numbers)

    shapes = {id_: pattern(shape) for id_, shape in guards.shapes if is_free(*shape)}
    values = {id_: (x.shape, pattern(x.flat)) for id_, x in guards.values if is_free(*x.flat)}
    # An operator that was left to the next step may have named a parameter that no guard has.
    given = {n for numbers in (*shapes.values(), *(p for _, p in values.values())) for n in numbers}
    bounds = tuple(
        (low, high) if str(number) in given else (sizes.hints[number],) * 2
        for number, (low, high) in enumerate(sizes.bounds)
    )
    return Guards(
        tuple(guard for guard in guards.shapes if guard[0] not in shapes),
        guards.orders,
        tuple(guard for guard in guards.values if guard[0] not in values),
        FreeGuards(
            tuple(shapes.items()),
            tuple((id_, *value) for id_, value in values.items()),
            bounds,
            sizes.formulas([work, *sizes.conditions()]),
        ),
    )
