"""The registry of operations, which finds an operator's implementation by its name."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from tflrun.classes import dataclass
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
    "elementwise.logic", "control_flow", "resources", "movement.blocks",
    "layers.attention", "layers.mediapipe", "layers.convolution_3d", "normalization", "cumsum",
    "recurrent.lstm", "recurrent.rnn", "recurrent.svdf", "indexing.top_k", "indexing.selection",
    "indexing.scatter", "indexing.windows", "random", "text", "elementwise.numeric_verify",
    "spectrum", "audio", "detection.postprocess", "detection.suppression", "layers.hadamard",
    "layers.experts",
)  # fmt: skip

# What NumPy and the builder raise when operands or options make no sense together.
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_FAULTS = (Error, MemoryError, RecursionError, *_MALFORMED)
_SEVERAL = (list, tuple)
_MAX_LISTED = 8  # operands, in a message


class Runtime(Protocol):
    """The executor's services to an operation with effects."""

    @property
    def resources(self) -> MutableMapping[Hashable, Any]:
        """State that every subgraph shares, and that a reset empties."""

    def call(self, subgraph: int, inputs: Sequence[Operand]) -> list[Array]: ...

    def loop(self, condition: int, body: int, inputs: Sequence[Operand]) -> list[Array]:
        """Run `body` on its own results for as long as `condition` is true."""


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
    # Positions of the variable operands that it updates. It returns their new values after its
    # outputs.
    updates: tuple[int, ...] | Callable[[Node], tuple[int, ...]] = ()
    # It has side effects: it takes a `Runtime` before the node, runs in order, and is never folded.
    effects: bool = False
    # Despite its effects, running it twice is the same as running it once.
    idempotent: bool = False
    # It reads only its operands' shapes, and so is folded once those are known.
    shapes_only: bool = False
    # It is control flow or a variable access, so running it on the host is not a fallback.
    steers: bool = False
    # Operands from this position on are only passed to a subgraph, and stay on their devices.
    forwards: int | None = None
    # Its lowering takes complex64 tensors too, which only `cpu` can move.
    takes_complex: bool = False
    # `acl_cl` refuses every use of its lowering. Only the table of operators needs to be told.
    cpu_only: bool = False

    def updated(self, node: Node) -> tuple[int, ...]:
        return self.updates(node) if callable(self.updates) else self.updates

    @np.errstate(all="ignore")  # a `with` would make a new object in every call
    def compute(
        self, node: Node, operands: Sequence[Array | None], runtime: Runtime | None = None
    ) -> list[Array]:
        """Run the reference, check its results, and turn any failure into a user's error."""
        leading = (runtime, node) if self.effects else (node,)
        try:
            returned = self.reference(*leading, *operands)
            arrays = [*map(np.asarray, returned if isinstance(returned, _SEVERAL) else [returned])]
            _check_results(node, arrays)
            # This charges for one visit to each element. A costlier reference charges the rest
            # itself.
            read = () if self.shapes_only else operands[: self.forwards]
            elements = sum([array.size for array in (*read, *arrays) if array is not None])
            spend(4 * PYTHON_STEP + elements * NUMPY_ELEMENT)
        except (*_FAULTS, Refused) as error:
            raise _user_error(node, operands, error) from error
        return arrays

    def lower(self, build: Builder, operands: Sequence[View | None]) -> list[View]:
        """Run the lowering, check its results, and turn any failure into a user's error."""
        if self.lowering is None:
            raise Refused("it has only a reference implementation")
        try:
            with np.errstate(all="ignore"):
                returned = self.lowering(build, build.node, *operands)
            views = [returned] if isinstance(returned, View) else list(returned)
            _check_results(build.node, views)
        except _FAULTS as error:
            raise _user_error(build.node, operands, error) from error
        return views


class Alias(Node):
    """An identity node that a pass leaves in place of an operator, with its name and index."""

    __slots__ = ()

    @staticmethod
    def of(node: Node, source: Tensor, target: Tensor) -> Alias:
        return Alias(node.op, (source,), (target,), index=node.index, subgraph=node.subgraph)


@dataclass(eq=False, slots=True, kw_only=True)
class Rewritten(Node):
    """An operator that a pass has given other operands and an operation of tflrun's own."""

    operation: Operation

    @staticmethod
    def of(node: Node, operation: Operation, inputs: tuple[Tensor, ...]) -> Rewritten:
        return Rewritten(
            node.op,
            inputs,
            node.outputs,
            operation=operation,
            index=node.index,
            subgraph=node.subgraph,
        )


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
    """Declare operators by their reference function. `traits` are fields of `Operation`."""

    def declare(reference: F) -> F:
        for name in names:
            register(Operation(name, reference, **traits))
        return reference

    return declare


def lowering(*names: str) -> Callable[[F], F]:
    """Attach a lowering to operators that `operation` has declared."""

    def declare(lower: F) -> F:
        for name in names:
            _operations[name].lowering = lower
        return lower

    return declare


def operation_of(node: Node) -> Operation:
    """Return the operation for a node that `check_supported` has accepted."""
    if type(node) is Rewritten:
        return node.operation
    found = _ALIAS if type(node) is Alias else find_operation(node.op)
    assert found is not None
    return found


def _check_results(node: Node, results: Sequence[Array | View]) -> None:
    if len(results) != len(node.outputs):
        raise ModelError(f"it gives {len(results)} outputs, but has {len(node.outputs)}")
    for result, tensor in zip(results, node.outputs):  # noqa: B905
        if result.dtype != tensor.dtype:
            raise ModelError(f"it gives {result.dtype}, but its output is {tensor.dtype}")
        check_tensor(result.shape, result.dtype.itemsize)


def _user_error(node: Node, operands: Sequence[Array | View | None], error: Exception) -> Error:
    """Return the error to show users. NumPy's own messages say nothing about the model."""
    if isinstance(error, MemoryError):
        return BackendError(f"{node}: out of memory. {error}")
    if isinstance(error, Error | OperandError | Refused):
        return (type(error) if isinstance(error, Error) else ModelError)(f"{node}: {error}")
    given = [f"{_type_name(x.dtype)}{list(x.shape)}" for x in operands if x is not None]
    wanted = [_type_name(tensor.dtype) for tensor in node.outputs]
    made, taken = (", ".join(names[:_MAX_LISTED]) or "nothing" for names in (wanted, given))
    options = " with its options" if node.options else ""
    return ModelError(f"{node}: it cannot make {made} from {taken}{options}")


def _type_name(dtype: DType) -> str:
    return "string" if dtype == STRING else str(dtype)
