"""Reads a file's subgraphs, operators, signatures and metadata."""

from collections.abc import Sequence
from enum import IntEnum
from weakref import WeakKeyDictionary

from tflrun.errors import ModelError
from tflrun.ir.graph import Graph, Module, Node, Signature, Tensor
from tflrun.limits import check_limit
from tflrun.loader.files import ExternalBuffers
from tflrun.loader.flatbuffer import Table, check_span, pick
from tflrun.loader.flexbuffer import read_custom_options
from tflrun.loader.identify import check_identity
from tflrun.loader.options import read_options
from tflrun.loader.schema import enum_names
from tflrun.loader.tensors import TensorReader
from tflrun.loader.versions import version_warnings
from tflrun.model_file import ModelFile, Source, check_crc

_SCHEMA_VERSION = 3
_peeked: WeakKeyDictionary[ModelFile, Module] = WeakKeyDictionary()


class _Model(IntEnum):
    VERSION = 0
    OPERATOR_CODES = 1
    SUBGRAPHS = 2
    DESCRIPTION = 3
    BUFFERS = 4
    METADATA = 6
    SIGNATURES = 7
    EXTERNAL_GROUPS = 8
    EXTERNAL_BUFFERS = 9


class _Code(IntEnum):
    OLD_NUMBER = 0  # deprecated: it has only 8 bits
    CUSTOM_NAME = 1
    VERSION = 2
    NUMBER = 3


class _Subgraph(IntEnum):
    TENSORS = 0
    INPUTS = 1
    OUTPUTS = 2
    OPERATORS = 3
    NAME = 4


class _Operator(IntEnum):
    CODE = 0
    INPUTS = 1
    OUTPUTS = 2
    CUSTOM_OPTIONS = 5
    INTERMEDIATES = 8
    LARGE_CUSTOM_OPTIONS = 9


def read_module(source: ModelFile | Source) -> Module:
    file = source if isinstance(source, ModelFile) else ModelFile(source)
    return _peeked.pop(file, None) or _read_module(file)


def peek_at_module(file: ModelFile) -> Module:
    """Return a module that the caller must not change, since the next `read_module` takes it."""
    _peeked[file] = module = read_module(file)
    return module


def _read_module(file: ModelFile) -> Module:
    content = file.flatbuffer
    check_crc(content, file.checksum)
    check_identity(content)
    model = Table.root(content)
    if (version := model.integer(_Model.VERSION, "I")) != _SCHEMA_VERSION:
        raise ModelError(f"the file has schema version {version}; only {_SCHEMA_VERSION} is known")
    buffers = [_payload(table, inline=0, outside=1) for table in model.tables(_Model.BUFFERS)]
    code_tables = model.tables(_Model.OPERATOR_CODES)
    codes = [_operator_name(table) for table in code_tables]
    versions = zip(codes, (table.integer(_Code.VERSION) for table in code_tables), strict=True)
    warnings = version_warnings((op, version) for (op, custom), version in versions if not custom)
    subgraphs = model.tables(_Model.SUBGRAPHS)
    count = sum(table.length(_Subgraph.OPERATORS) for table in subgraphs)
    check_limit("operators", count, "the model has {} operators")
    groups, external = model.tables(_Model.EXTERNAL_GROUPS), model.tables(_Model.EXTERNAL_BUFFERS)
    reader = TensorReader(buffers, ExternalBuffers(groups, external, file.folder, file.weights))
    graphs = [_read_graph(index, table, codes, reader) for index, table in enumerate(subgraphs)]
    if not graphs:
        raise ModelError("the model has no subgraph")
    signatures = [_read_signature(table, graphs) for table in model.tables(_Model.SIGNATURES)]
    metadata = {
        table.text(0): pick(buffers, table.integer(1, "I"), "buffer")
        for table in model.tables(_Model.METADATA)
    }
    by_name = {signature.name: signature for signature in signatures}
    stored_bytes = len(file.content) + reader.external.opened_bytes
    description, weight_bytes = model.text(_Model.DESCRIPTION), sum(reader.stored.values())
    return Module(
        graphs, by_name, metadata, description, content, stored_bytes, weight_bytes, warnings
    )


def _payload(table: Table, inline: int, outside: int) -> memoryview:
    """Return bytes stored in a table's vector, or after the flatbuffer at an offset and a size."""
    start, size = table.integer(outside, "Q"), table.integer(outside + 1, "Q")
    if len(data := table.raw(inline)) or start <= 1:
        return data
    check_span(table.content, start, size)
    return table.content[start : start + size]


def _operator_name(code: Table) -> tuple[str, bool]:
    """Return an operator code's name, and whether it is a custom operator."""
    number = max(code.integer(_Code.OLD_NUMBER, "b"), code.integer(_Code.NUMBER))
    name = enum_names("BuiltinOperator").get(number, f"BUILTIN_{number}")
    return (code.text(_Code.CUSTOM_NAME), True) if name == "CUSTOM" else (name, False)


def _read_graph(
    subgraph: int, table: Table, codes: Sequence[tuple[str, bool]], reader: TensorReader
) -> Graph:
    tensors = reader.read(table.tables(_Subgraph.TENSORS))

    def operands(owner: Table, field: int) -> tuple[Tensor, ...]:
        return tuple(pick(tensors, index, "tensor") for index in owner.integers(field))

    def read_node(index: int, operator: Table) -> Node:
        op, custom = pick(codes, operator.integer(_Operator.CODE, "I"), "operator code")
        inputs = operator.integers(_Operator.INPUTS)
        options = _payload(operator, _Operator.CUSTOM_OPTIONS, _Operator.LARGE_CUSTOM_OPTIONS)
        operator.count_read(len(options))  # each node copies its options
        return Node(
            op=op,
            inputs=tuple(None if i == -1 else pick(tensors, i, "tensor") for i in inputs),
            outputs=operands(operator, _Operator.OUTPUTS),
            options=read_custom_options(bytes(options)) if custom else read_options(op, operator),
            intermediates=operands(operator, _Operator.INTERMEDIATES),
            custom_options=bytes(options),
            custom=custom,
            index=index,
            subgraph=subgraph,
        )

    return Graph(
        name=table.text(_Subgraph.NAME),
        inputs=operands(table, _Subgraph.INPUTS),
        outputs=operands(table, _Subgraph.OUTPUTS),
        nodes=[read_node(*entry) for entry in enumerate(table.tables(_Subgraph.OPERATORS))],
        tensors=tensors,
    )


def _read_signature(table: Table, graphs: Sequence[Graph]) -> Signature:
    subgraph = table.integer(4, "I")
    tensors = pick(graphs, subgraph, "subgraph").tensors
    inputs, outputs = (
        {entry.text(0): pick(tensors, entry.integer(1, "I"), "tensor") for entry in entries}
        for entries in (table.tables(0), table.tables(1))
    )
    if not set(inputs.values()) <= set(graphs[subgraph].inputs):
        raise ModelError(f"signature {table.text(2)!r} names an input that its subgraph lacks")
    return Signature(table.text(2), subgraph, inputs, outputs)
