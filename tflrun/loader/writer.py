"""Writes a part of a model as a .tflite file of its own. Sparse constants are written dense."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import flatbuffers
import numpy as np
import tflite

from tflrun.ir.graph import Graph, Module, Node, Tensor
from tflrun.ir.quantization import Quantization
from tflrun.ir.types import STRING, Array
from tflrun.loader.constants import PACKED_BITS
from tflrun.loader.options import table_name
from tflrun.loader.schema import enum_names

_ALIGNMENT = 16
_BLOCKWISE = 2  # in the union QuantizationDetails


def write_graph(graph: Graph, source: Module) -> bytes:
    """Serialize a graph. `source` supplies the subgraphs that it calls, and operator versions."""
    return _Writer(graph, source).finish()


class _Writer:
    """Builds the flatbuffer. Methods return the offset of what they wrote."""

    def __init__(self, main: Graph, source: Module) -> None:
        self._source = source
        self._builder = flatbuffers.Builder()
        self._graphs = _Numbering({main: 0})
        self._codes = _Numbering()
        self._buffers = [self._table("Buffer")]

    def finish(self) -> bytes:
        subgraphs: list[int] = []
        while len(subgraphs) < len(self._graphs):  # writing one may add those that it calls
            subgraphs.append(self._subgraph(list(self._graphs)[len(subgraphs)]))
        model = self._table(
            "Model",
            version=3,
            operator_codes=self._offsets([self._code(*code) for code in self._codes]),
            subgraphs=self._offsets(subgraphs),
            description="Part of a model, cut out by tflrun",
            buffers=self._offsets(self._buffers),
        )
        self._builder.Finish(model, b"TFL3")
        return bytes(self._builder.Output())

    def _code(self, op: str, custom: bool) -> int:
        number = _code_of("BuiltinOperator", "CUSTOM" if custom else op)
        model = tflite.Model.GetRootAs(self._source.content)
        codes = map(model.OperatorCodes, range(model.OperatorCodesLength()))
        versions = [code.Version() for code in codes if code.BuiltinCode() == number]
        return self._table(
            "OperatorCode",
            deprecated_builtin_code=min(number, 127),
            builtin_code=number,
            custom_code=op if custom else None,
            version=1 if custom else max(versions, default=1),
        )

    def _subgraph(self, graph: Graph) -> int:
        index = _Numbering()
        inputs = _integers([index[tensor] for tensor in graph.inputs])
        operators = [self._operator(node, index) for node in graph.nodes]
        outputs = _integers([index[tensor] for tensor in graph.outputs])
        tensors: list[int] = []
        while len(tensors) < len(index):  # blockwise scales add tensors
            tensors += [self._tensor(tensor, index) for tensor in list(index)[len(tensors) :]]
        return self._table(
            "SubGraph",
            tensors=self._offsets(tensors),
            inputs=inputs,
            outputs=outputs,
            operators=self._offsets(operators),
            name=graph.name,
        )

    def _operator(self, node: Node, index: _Numbering) -> int:
        fields: dict[str, Any] = {
            key: _integers([-1 if tensor is None else index[tensor] for tensor in tensors])
            for key in ("inputs", "outputs", "intermediates")
            if (tensors := getattr(node, key)) or key != "intermediates"
        }
        if node.custom:
            fields["custom_options"] = np.frombuffer(node.custom_options, np.uint8)
        elif name := table_name(node.op):
            suffix = "" if name in enum_names("BuiltinOptions").values() else "2"
            options = {key: self._option(name, key, value) for key, value in node.options.items()}
            fields[f"builtin_options{suffix}"] = self._table(name, **options)
            fields[f"builtin_options{suffix}_type"] = _code_of(f"BuiltinOptions{suffix}", name)
        return self._table("Operator", opcode_index=self._codes[node.op, node.custom], **fields)

    def _option(self, table: str, key: str, value: Any) -> Any:
        if key.endswith("subgraph_index"):
            return self._graphs[self._source.graphs[value]]
        if not isinstance(value, tuple):
            return value
        # The package tells the width of a vector's elements only to a builder.
        spy = SimpleNamespace(StartVector=lambda width, *_: width)
        width = _function(table, f"Start{_camel(key)}Vector")(spy, 0)
        return np.array(value, f"{np.array(value).dtype.kind}{width}") if value else None

    def _tensor(self, tensor: Tensor, index: _Numbering) -> int:
        free = [-1 if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape)]
        stored_as = tensor.stored_as if tensor.dtype.kind != "f" else tensor.dtype.name.upper()
        quantization, values = tensor.quantization, tensor.values
        return self._table(
            "Tensor",
            shape=_integers(tensor.shape),
            type=_code_of("TensorType", stored_as),
            buffer=0 if values is None else self._buffer(_encoded(values, stored_as)),
            name=tensor.name,
            quantization=quantization and self._quantization(quantization, index),
            is_variable=tensor.variable,
            shape_signature=_integers(free) if tensor.free_axes else None,
            has_rank=tensor.has_rank or bool(tensor.shape),
        )

    def _quantization(self, given: Quantization, index: _Numbering) -> int:
        if not given.block_size:
            return self._table(
                "QuantizationParameters",
                scale=given.scales.astype(np.float32),
                zero_point=given.zero_points.astype(np.int64),
                quantized_dimension=given.axis,
            )
        half = given.scales.astype(np.float16)  # the only type that LiteRT takes
        scales = index[_constant("scales", half if (half == given.scales).all() else given.scales)]
        zeros = _constant("zero_points", given.zero_points.astype(np.int32))
        fields = (scales, index[zeros] if given.zero_points.any() else -1, given.block_size)
        self._builder.StartObject(len(fields))  # BlockwiseQuantization, which the package lacks
        for slot, value in enumerate(fields):
            self._builder.PrependInt32Slot(slot, value, 0)
        details = self._builder.EndObject()
        return self._table("QuantizationParameters", details_type=_BLOCKWISE, details=details)

    def _buffer(self, data: bytes) -> int:
        """Write a buffer and return its index, not its offset."""
        self._builder.Prep(_ALIGNMENT, len(data))
        self._buffers.append(self._table("Buffer", data=self._builder.CreateByteVector(data)))
        return len(self._buffers) - 1

    def _offsets(self, tables: Sequence[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self._builder.PrependUOffsetTRelative(table)
        return int(self._builder.EndVector())

    def _table(self, table: str, /, **fields: Any) -> int:
        """Write a table. A field is a number, an offset, a string, an array, or None to omit it."""
        builder = self._builder
        for key, value in fields.items():
            if isinstance(value, str):
                fields[key] = builder.CreateString(value)
            elif isinstance(value, np.ndarray):
                fields[key] = builder.CreateNumpyVector(value)
        _function(table, "Start")(builder)
        for key, value in fields.items():
            if value is not None:
                _function(table, f"Add{_camel(key)}")(builder, value)
        return int(builder.EndObject())


class _Numbering(dict[Any, int]):
    """Gives each key the next number when it is first looked up."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def _function(table: str, name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = getattr(importlib.import_module(f"tflite.{table}"), name)
    return found


def _camel(key: str) -> str:
    return "".join(word.capitalize() for word in key.split("_"))


def _code_of(enum: str, name: str) -> int:
    return next(code for code, known in enum_names(enum).items() if known == name)


def _integers(values: Sequence[int]) -> Array:
    return np.array(values, np.int32)


def _constant(name: str, data: Array) -> Tensor:
    return Tensor(name, data.shape, data.dtype, data=data, stored_as=data.dtype.name.upper())


def _encoded(data: Array, stored_as: str) -> bytes:
    if data.dtype == STRING:
        strings = data.ravel().tolist()
        offsets = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
        return _integers([len(strings), *offsets]).tobytes() + b"".join(strings)
    if bits := PACKED_BITS.get(stored_as):
        planes = np.unpackbits(data.reshape(-1, 1).view(np.uint8), axis=1, bitorder="little")
        return np.packbits(planes[:, :bits], bitorder="little").tobytes()
    return data.tobytes()
