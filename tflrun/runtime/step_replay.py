"""Repeats a short run of several steps, or of an operator in NumPy, as one Python function.

Walking a plan costs several times what a small operator does. The function has a variable for each
tensor, and leaves out the checks that an earlier run has passed:

    def run(inputs):
        [t0] = inputs
        t0 = c0(t0)                     # Port.accept
        [t3] = small(c1(c2, t0, c3))    # a reference, with its node and a constant
        [t7] = c4(t3) or c5(t3)         # bound programs, for different shapes
        ...

Like a `Replay`, it gives up at anything unusual, errors included, and the executor does the run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.backends.values import Value, frozen, on_host
from tflrun.ir.types import Array
from tflrun.limits import Budget
from tflrun.runtime.bound_guards import guarded_tensors
from tflrun.runtime.bound_steps import BoundStep, BoundSteps
from tflrun.runtime.plan import Plan, Step
from tflrun.runtime.ports import Port

if TYPE_CHECKING:
    from tflrun.ops import Runtime
    from tflrun.runtime.executor import Executor
    from tflrun.runtime.host import HostOperator

_MOST_ELEMENTS = 1 << 15  # of a result in NumPy; the executor checks larger ones against the limits


def can_replay(plan: Plan, steps: Iterable[Step], bound: Mapping[int, BoundSteps]) -> bool:
    """Return whether every call is bound, and running each operator twice is harmless."""
    for step in steps:
        if step.subgraph != plan.subgraph:
            return False
        # A GPU's results may stay there.
        if step.call and (step.call.backend != "cpu" or step not in bound.get(step.start, ())):
            return False
        if (host := step.operator) and host.operation.effects and not host.operation.idempotent:
            return False
    return True


class StepReplay:
    """It repeats the run that the executor has just made."""

    def __init__(
        self, executor: Executor, plan: Plan, bound: Mapping[int, BoundSteps], budget: Budget
    ) -> None:
        writer = _Writer(plan, executor.interface.inputs, executor.session.state)
        for step in executor.trace:
            if step.call:
                writer.call(bound[step.start].alike(step))
            else:
                writer.guards(step)
            if step.operator:
                writer.operator(step.operator, executor)
            writer.constants(step.constants)
        self._function = writer.finish(plan, copied=not step.gives_outputs)
        self._budget = budget
        # Both are context variables, and switching to a context is cheaper than setting either.
        with budget, np.errstate(all="ignore"):
            self._context = copy_context()

    def run(self, inputs: Sequence[Any]) -> list[Array] | None:
        """Return the outputs, or None if the executor must do this run."""
        self._budget.spent = 0
        try:
            return self._context.copy().run(self._function, inputs)
        except Exception:  # if it is an error, the executor meets it too, and has the message
            return None


class _Writer:
    """Writes the function. Its source holds only numbered names, and no text from the model."""

    def __init__(self, plan: Plan, ports: Sequence[Port], state: dict[Hashable, Value]) -> None:
        self._globals: dict[str, Any] = {"small": _small, "state": state}
        self._lines = [f"[{_names(plan.inputs)}] = inputs"]
        for name, port in zip(map(_name, plan.inputs), ports, strict=True):
            self._lines.append(f"{name} = {self._constant(port.accept)}({name})")
        self.constants(plan.constants.items())
        for slot in plan.state:
            fetch, key, initial = map(self._constant, (on_host, slot.key, slot.initial))
            self._lines.append(f"{_name(slot.before)} = {fetch}(state.get({key}, {initial}))")

    def constants(self, arrays: Iterable[tuple[int, Array]]) -> None:
        self._lines += [f"{_name(tensor)} = {self._constant(x)}" for tensor, x in arrays]

    def guards(self, step: Step) -> None:
        if values := ", ".join(f"{t}: {_name(t)}" for t in guarded_tensors(step.guards)):
            self._lines.append(f"if not {self._constant(step.guards.hold)}({{{values}}}): return")

    def call(self, variants: Sequence[BoundStep]) -> None:
        """A program that declines returns None. If all do, unpacking that raises."""
        call = variants[0].call
        tries = (f"{self._constant(each.run)}({_names(each.arguments)})" for each in variants)
        self._lines.append(f"[{_names(call.results)}] = {' or '.join(tries)}")
        self._lines += [f"{_name(t)} = {_name(t)}[:{_name(n)}]" for t, n in call.counted]

    def operator(self, operator: HostOperator, runtime: Runtime) -> None:
        node, operation = operator.node, operator.operation
        arguments = [*map(self._constant, (runtime, node) if operation.effects else (node,))]
        for x in node.inputs:
            arguments.append(_name(x.id) if x and x.data is None else self._constant(x and x.data))
        call = f"{self._constant(operation.reference)}({', '.join(arguments)})"
        self._lines.append(f"[{_names(y.id for y in node.outputs)}] = small({call})")

    def finish(self, plan: Plan, copied: bool) -> Callable[[Sequence[Any]], list[Array] | None]:
        """State changes last and all at once, so a run that gives up leaves it as it was."""
        returned = ", ".join(_name(tensor) + ".copy()" * copied for tensor in plan.outputs)
        self._lines.append(f"outputs = [{returned}]")
        if changed := [slot for slot in plan.state if slot.after != slot.before]:
            keep = self._constant(frozen)
            items = (f"{self._constant(s.key)}: {keep}({_name(s.after)})" for s in changed)
            self._lines.append(f"state.update({{{', '.join(items)}}})")
        exec("\n ".join(["def run(inputs):", *self._lines, "return outputs"]), self._globals)
        return self._globals.pop("run")  # type: ignore[no-any-return]

    def _constant(self, value: object) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name


def _name(tensor: int) -> str:
    return f"t{tensor}".replace("-", "_")


def _names(tensors: Iterable[int]) -> str:
    return ", ".join(map(_name, tensors))


def _small(returned: Any) -> list[Array]:
    """Return a reference's results as a list of arrays, or raise if one is large."""
    if type(returned) is np.ndarray and returned.size <= _MOST_ELEMENTS:
        return [returned]
    arrays = [*map(np.asarray, returned if isinstance(returned, list | tuple) else [returned])]
    for array in arrays:
        if array.size > _MOST_ELEMENTS:
            raise OverflowError
    return arrays
