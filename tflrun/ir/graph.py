"""A model as its file declares it: tensors, operators, subgraphs and signatures."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import field
from typing import Any

from tflrun.classes import dataclass
from tflrun.errors import ModelError
from tflrun.ir.quantization import Quantization, unpack
from tflrun.ir.types import Array, DType, Shape


@dataclass(eq=False, slots=True)
class Tensor:
    """A value in a graph. `shape` is as declared; the real one follows from a run's inputs."""

    name: str
    shape: Shape
    dtype: DType
    quantization: Quantization | None = None
    data: Array | None = field(default=None, repr=False)  # read-only, for a constant
    free_axes: tuple[int, ...] = ()
    variable: bool = False
    stored_as: str = ""  # the schema's type, which may be narrower than `dtype`: "INT4"
    sparse: bool = False  # whether the file left out its zeros; `data` has them
    index: int = -1
    id: int = -1  # unique in its module, from the last graph pass on; plans name tensors by it
    default: Array | None = field(default=None, repr=False)  # what the file stores for an input
    has_rank: bool = True  # if not, `shape` is empty and a run may give it any shape
    packed_bits: int = 0  # if 2 or 4, `data` is int8 [rows, columns * bits / 8], as in the file

    @property
    def values(self) -> Array | None:
        """A constant's elements, unpacked if `data` is packed."""
        if self.data is None or not self.packed_bits:
            return self.data
        values = unpack(self.data, self.packed_bits)
        values.flags.writeable = False
        return values

    @property
    def quantized(self) -> Quantization:
        """The quantization of a tensor that must have one."""
        if self.quantization is None:
            raise ModelError(f"the {self.dtype} tensor {self.name!r} has no scale")
        return self.quantization


@dataclass(eq=False, slots=True)
class Node:
    """One use of an operator. `options` has the schema's field names; an absent input is None."""

    op: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    intermediates: tuple[Tensor, ...] = ()
    custom_options: bytes = b""
    custom: bool = False
    index: int = 0
    subgraph: int = 0
    region: Graph | None = field(default=None, repr=False)  # a StableHLO operator's body
    noise_sensitive: bool = False  # a consumer of this convolution amplifies rounding noise
    sparse_input: bool = False  # much of its input is probably zero
    dense_weights: bool = False  # few of its weights are negligible, and they are not round numbers

    def input(self, position: int) -> Tensor:
        """Return an operand, or raise if it is absent."""
        tensor = self.inputs[position] if position < len(self.inputs) else None
        if tensor is None:
            raise ModelError(f"operand {position} is missing")
        return tensor

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def __str__(self) -> str:
        within = f" of subgraph {self.subgraph}" if self.subgraph else ""
        return f"{self.op} (operator {self.index}{within})"


@dataclass(frozen=True)
class StateSlot:
    """A value kept between runs: a run finds it in `before` and leaves it in `after`."""

    key: Hashable
    before: Tensor
    after: Tensor
    initial: Array
    carried: bool = False  # whether it was an input and an output, which `carry` has joined

    @property
    def stored_key(self) -> Hashable:
        """The key as plain data: a resource variable's name, or a variable tensor's id."""
        return self.key.id if isinstance(self.key, Tensor) else self.key


@dataclass(eq=False)
class Graph:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: list[Node]
    tensors: list[Tensor]
    folded: list[Node] = field(default_factory=list)  # computed once, before any run
    state: list[StateSlot] = field(default_factory=list)
    refusal: str | None = None  # why it cannot run; its nodes have then been dropped


@dataclass(frozen=True)
class Signature:
    name: str
    subgraph: int
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


@dataclass(eq=False)
class Module:
    """All the subgraphs, signatures and metadata of one model file."""

    graphs: list[Graph]
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    metadata: Mapping[str, memoryview] = field(default_factory=dict)
    description: str = ""
    content: memoryview = field(default=memoryview(b""), repr=False)
    stored_bytes: int = 0  # of the file, and of those that hold its weights
    weight_bytes: int = 0  # of its constants as they are stored, counting a shared buffer once
    warnings: tuple[str, ...] = ()  # about the file, for every load of it to repeat
