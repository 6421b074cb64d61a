"""The operation factory: one declaration per operator, found by the operator's name."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from tflrun.errors import BackendError, Error, ModelError, OperandError
from tflrun.forking import run_lock
from tflrun.ir.builder import Builder, Refused
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import STRING, Array, DType
from tflrun.ir.view import View
from tflrun.limits import NUMPY_ELEMENT, PYTHON_STEP, check_tensor, spend

Reference = Callable[..., Any]
Lowering = Callable[..., View | Sequence[View]]
Operand: TypeAlias = Any  # an array, or a value on a device that only the executor can use
F = TypeVar("F", bound=Callable[..., Any])

# The modules that declare operators. A lookup imports them in order, so the commonest come first.
FAMILIES = (
    "layers.convolution", "layers.matmul", "layers.pooling", "elementwise.arithmetic",
    "elementwise.activations", "elementwise.conversion", "movement.reshape", "movement.pad",
    "movement.concatenation", "reduce", "softmax", "resize", "layers.transpose_conv",
    "elementwise.unary", "movement.slicing", "movement.shapes", "indexing.gather",
    "elementwise.logic", "control_flow", "resources", "detection", "movement.blocks",
    "layers.attention", "layers.mediapipe", "layers.convolution_3d", "normalization", "cumsum",
    "recurrent.lstm", "recurrent.rnn", "recurrent.svdf", "indexing.search", "indexing.scatter",
    "indexing.windows", "spectrum", "audio", "random", "text", "elementwise.numeric_verify",
)  # fmt: skip

# What NumPy and the builder raise when operands or options make no sense together.
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_FAULTS = (Error, MemoryError, RecursionError, *_MALFORMED)
_MOST_LISTED = 8  # operands, in a message


class Runtime(Protocol):
    """What the executor lends to an operation with effects."""

    @property
    def resources(self) -> MutableMapping[Hashable, Any]:
        """Shared by every subgraph, and emptied by a reset."""

    def call(self, subgraph: int, inputs: Sequence[Operand]) -> list[Array]: ...

    def loop(self, condition: int, body: int, inputs: Sequence[Operand]) -> list[Array]:
        """Runs one subgraph on its own results for as long as the other says so."""


@dataclass
class Operation:
    """How to compute an operator.

    `reference(node, *arrays)` returns an array per output, and never changes its operands.
    `lowering(build, node, *views)` returns a view per output, or raises `Refused`.
    An absent operand is None in both.
    """

    name: str
    reference: Reference
    lowering: Lowering | None = None
    custom: bool = False
    # The operands that are variables which it rewrites. Their new values follow its outputs.
    updates: tuple[int, ...] | Callable[[Node], tuple[int, ...]] = ()
    # It gets a `Runtime` before the node, runs in order, and is never folded.
    effects: bool = False
    # It reads only its operands' shapes, so it is known as soon as they are.
    shapes_only: bool = False
    # It is the executor's own work, so running on the host is no fallback.
    steers: bool = False
    # Its operands from this one on only go to a subgraph, and are left on their devices.
    forwards: int | None = None

    def updated(self, node: Node) -> tuple[int, ...]:
        return self.updates(node) if callable(self.updates) else self.updates

    def compute(
        self, node: Node, operands: Sequence[Array | None], runtime: Runtime | None = None
    ) -> list[Array]:
        leading = (runtime, node) if self.effects else (node,)
        try:
            with np.errstate(all="ignore"):
                returned = self.reference(*leading, *operands)
            results = returned if isinstance(returned, list | tuple) else [returned]
            arrays = [np.asarray(result) for result in results]
            _check_results(node, arrays)
            # A reference that does more than visit each element counts the rest beforehand.
            read = () if self.shapes_only else operands[: self.forwards]
            elements = sum(array.size for array in (*read, *arrays) if array is not None)
            spend(4 * PYTHON_STEP + elements * NUMPY_ELEMENT)
        except (*_FAULTS, Refused) as error:
            raise _blamed(node, operands, error) from error
        return arrays

    def lower(self, build: Builder, operands: Sequence[View | None]) -> list[View]:
        if self.lowering is None:
            raise Refused("it has only a reference implementation")
        try:
            with np.errstate(all="ignore"):
                returned = self.lowering(build, build.node, *operands)
            views = [returned] if isinstance(returned, View) else list(returned)
            _check_results(build.node, views)
        except _FAULTS as error:
            raise _blamed(build.node, operands, error) from error
        return views


class Alias(Node):
    """What a pass leaves of an operator that only hands a value on. It keeps its name and index."""

    __slots__ = ()

    @staticmethod
    def of(node: Node, source: Tensor, target: Tensor) -> Alias:
        return Alias(node.op, (source,), (target,), index=node.index, subgraph=node.subgraph)


_ALIAS = Operation("", lambda node, x: x, lambda build, node, x: x)
_operations: dict[str, Operation] = {}
_importing = run_lock()  # so that no thread finds an operation whose lowering is yet to come


def register(declared: Operation) -> None:
    _operations[declared.name] = declared


def find_operation(name: str) -> Operation | None:
    """Return the operation with this name, importing families until one has declared it."""
    with _importing:
        for family in FAMILIES:
            if name in _operations:
                break
            importlib.import_module(f"tflrun.ops.{family}")
        return _operations.get(name)


def operations() -> Mapping[str, Operation]:
    """Return every operation by name. This imports all families."""
    find_operation("")  # no operation has this name
    return _operations


def operation(*names: str, **traits: Any) -> Callable[[F], F]:
    """Declares operators by their reference. `traits` are fields of `Operation`."""

    def declare(reference: F) -> F:
        for name in names:
            register(Operation(name, reference, **traits))
        return reference

    return declare


def lowering(*names: str) -> Callable[[F], F]:
    """Gives declared operators their lowering."""

    def declare(lower: F) -> F:
        for name in names:
            _operations[name].lowering = lower
        return lower

    return declare


def operation_of(node: Node) -> Operation:
    """Return the operation for a node that `check_supported` has accepted."""
    found = _ALIAS if type(node) is Alias else find_operation(node.op)
    assert found is not None
    return found


def _check_results(node: Node, results: Sequence[Array | View]) -> None:
    if len(results) != len(node.outputs):
        raise ModelError(f"it gives {len(results)} outputs, but has {len(node.outputs)}")
    for result, tensor in zip(results, node.outputs, strict=True):
        if result.dtype != tensor.dtype:
            raise ModelError(f"it gives {result.dtype}, but its output is {tensor.dtype}")
        check_tensor(result.shape, result.dtype.itemsize)


def _blamed(node: Node, operands: Sequence[Array | View | None], error: Exception) -> Error:
    """The error as users see it. NumPy's and Python's own messages say nothing about a model."""
    if isinstance(error, MemoryError):
        return BackendError(f"{node}: out of memory. {error}")
    if isinstance(error, Error | OperandError | Refused):
        return (type(error) if isinstance(error, Error) else ModelError)(f"{node}: {error}")
    given = [f"{_type_name(x.dtype)}{list(x.shape)}" for x in operands if x is not None]
    wanted = [_type_name(tensor.dtype) for tensor in node.outputs]
    made, taken = (", ".join(names[:_MOST_LISTED]) or "nothing" for names in (wanted, given))
    options = " with its options" if node.options else ""
    return ModelError(f"{node}: it cannot make {made} from {taken}{options}")


def _type_name(dtype: DType) -> str:
    return "string" if dtype == STRING else str(dtype)
