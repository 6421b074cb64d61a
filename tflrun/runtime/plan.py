"""A plan is what the executor runs for one subgraph. It is plain data, so it can be stored.

Tensors are named by their ids, and operators by their positions in the subgraph. Several steps may
start at one position, each made for other shapes; a run takes the first whose guards hold.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple

from tflrun.backends.placement import Placement
from tflrun.backends.values import Order, Value, on_host, same_numbers, storage_order
from tflrun.classes import dataclass
from tflrun.errors import InputError
from tflrun.ir.size_formulas import SizeFormulas
from tflrun.ir.types import Array, DType, Shape
from tflrun.runtime.free_guards import FreeGuards

if TYPE_CHECKING:
    from tflrun.backends.base import Program
    from tflrun.compiler.partition import Partition
    from tflrun.runtime.host import HostOperator


class Guards(NamedTuple):
    """What a step assumes about its tensors."""

    shapes: tuple[tuple[int, Shape], ...] = ()
    orders: tuple[tuple[int, Order], ...] = ()
    values: tuple[tuple[int, Array], ...] = ()  # of the tensors that decided a shape
    free: FreeGuards | None = None  # for the tensors with free sizes, which the others leave out

    def hold(self, values: Mapping[int, Value]) -> bool:
        """Whether the step can run as it is. One with free sizes needs its parameters first."""
        return self.free is None and self.fixed_hold(values)

    def fixed_hold(self, values: Mapping[int, Value]) -> bool:
        for tensor, shape in self.shapes:
            if values[tensor].shape != shape:
                return False
        for tensor, order in self.orders:
            if storage_order(values[tensor]) != order:
                return False
        for tensor, numbers in self.values:
            if values[tensor] is not numbers and not same_numbers(values[tensor], numbers):
                return False
        return True


class KernelSummary(NamedTuple):
    """What tools show of a fused kernel."""

    kind: str
    shape: Shape
    operators: tuple[tuple[int, int, str], ...]  # each one's subgraph, index and type
    flops: int
    traffic: int  # bytes


class Call(NamedTuple):
    """One run of a compiled segment. It returns the `results`, then a bool for each check."""

    backend: str
    inputs: tuple[tuple[int, Order], ...]
    results: tuple[int, ...]
    result_shapes: tuple[Shape, ...]
    resident: tuple[int, ...]  # the results that may stay in the program's memory
    checks: tuple[str, ...]  # the message for each that fails
    kernels: tuple[KernelSummary, ...]
    work: int  # as `limits` counts it
    has_open_loops: bool = False  # if so, the program charges the budget in force as they run
    counted: tuple[tuple[int, int], ...] = ()  # each result to cut, and the one with its count

    def store(self, returned: Sequence[Any], values: dict[int, Any]) -> None:
        """Add the results to a run's values."""
        values.update(zip(self.results, returned))  # noqa: B905
        for tensor, count in self.counted:
            values[tensor] = values[tensor][: values.pop(count)]

    def raise_failed_checks(self, returned: Sequence[Value], parameters: Any = ()) -> None:
        for message, passed in zip(self.checks, returned[len(self.results) :], strict=True):
            if not on_host(passed):
                sizes = [f"n{n} = {x}" for n, x in enumerate(parameters) if f"n{n}" in message]
                raise InputError(f"{message}, with {', '.join(sizes)}" if sizes else message)


@dataclass(eq=False, slots=True)
class Step:
    """Does the work of the operators from `start` to `end`, if its guards hold.

    That is one call, one operator in NumPy, or nothing but `constants`.
    """

    subgraph: int
    start: int
    end: int
    placements: tuple[Placement, ...]
    guards: Guards = Guards()
    call: Call | None = None
    in_numpy: bool = False
    constants: tuple[tuple[int, Array], ...] = ()  # results that follow from the guards
    released: tuple[int, ...] = ()  # the tensors that no later step reads
    gives_outputs: bool = False  # whether its results include all outputs, as arrays of their own
    deferred: bool = False  # it only stands in a forecast for operators that a run must plan
    executable: bytes | None = None  # the call's, once it has been compiled

    # The rest is this process's, and is not stored.
    partition: Partition | None = field(default=None, init=False)  # the IR, until it is compiled
    compiling: Callable[[], Program] | None = field(default=None, init=False)  # waits for `program`
    program: Program | None = field(default=None, init=False)
    operator: HostOperator | None = field(default=None, init=False)
    retries: dict[str, Step] = field(default_factory=dict, init=False)  # by variant
    input_shapes: tuple[Shape, ...] | None = field(default=None, init=False)  # of its first run
    has_run: bool = field(default=False, init=False)

    @property
    def outline(self) -> Hashable:
        """It is equal for steps that give the same tensors in the same way, at different shapes."""
        if self.constants or not (call := self.call):
            return self
        return self.start, self.end, self.gives_outputs, call.backend, call.results, call.counted


class StateSlot(NamedTuple):
    """A value that outlives a run: the run finds it in `before`, and leaves it in `after`."""

    key: Hashable
    before: int
    after: int
    initial: Array
    passed_on: bool  # whether `before` is itself an output, or the `after` of another slot


class Plan(NamedTuple):
    subgraph: int
    length: int  # operators
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    input_types: tuple[DType, ...]
    output_types: tuple[DType, ...]
    constants: dict[int, Array]  # the outputs and state that no operator computes
    state: tuple[StateSlot, ...]
    folded: tuple[Placement, ...]  # the operators that were computed when the model loaded
    steps: dict[int, list[Step]]  # by their start, with the most recently used first


RECORD_TYPES = (
    Guards,
    FreeGuards,
    SizeFormulas,
    KernelSummary,
    Call,
    Step,
    StateSlot,
    Plan,
    Placement,
)
