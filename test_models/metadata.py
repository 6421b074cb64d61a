"""Adds TFLite metadata and attached files to a model, for the demo and for tests."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflrun.ir.types import Array

# A table is a dict from field numbers to strings, tables, lists of tables, arrays and scalars.
Table = dict[int, Any]


def picture(name: str, mean: Sequence[float] = (), std: Sequence[float] = ()) -> Table:
    normalization = {0: np.uint8(1), 1: {0: np.array(mean, "f4"), 1: np.array(std, "f4")}}
    return {0: name, 3: {0: np.uint8(2), 1: {}}, 4: [normalization] if mean else []}


def sound(name: str, rate: int, channels: int = 1) -> Table:
    return {0: name, 3: {0: np.uint8(4), 1: {0: np.uint32(rate), 1: np.uint32(channels)}}}


def boxes(name: str, edges: Sequence[int]) -> Table:
    """`edges` says which of left, top, right and bottom each number is."""
    return {0: name, 3: {0: np.uint8(3), 1: {0: np.array(edges, "u4"), 1: np.uint8(1)}}}


def feature(name: str, labels: str | None = None) -> Table:
    """`labels` is the name of an attached file."""
    return {0: name, 6: [{0: labels, 2: np.uint8(2)}] if labels else []}


def calibrated(tensor: Table, file: str, transformation: int = 0, default: float = 0.0) -> Table:
    """Add score calibration to a tensor. `file` is the name of an attached file."""
    options = {0: np.uint8(transformation), 1: np.float32(default).view(np.uint32)}
    files = [*tensor.get(6, []), {0: file, 2: np.uint8(4)}]
    return tensor | {4: [{0: np.uint8(2), 1: options}], 6: files}


def thresholded(tensor: Table, threshold: float) -> Table:
    return tensor | {4: [{0: np.uint8(3), 1: {0: np.float32(threshold).view(np.uint32)}}]}


def tokenizer(vocabulary: str, delimiter: str | None = None) -> Table:
    """A process unit that splits text at a regular expression, or else as BERT does."""
    files = [{0: vocabulary, 2: np.uint8(5)}]
    if delimiter is None:
        return {0: np.uint8(4), 1: {0: files}}
    return {0: np.uint8(6), 1: {0: delimiter, 1: files}}


def flatbuffer(root: Table, identifier: bytes) -> Array:
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, root), identifier)
    return np.frombuffer(builder.Output(), np.uint8)


def with_metadata(
    model: bytes,
    inputs: Sequence[Table],
    outputs: Sequence[Table],
    files: Mapping[str, bytes] | None = None,
    name: str = "",
    description: str = "",
    license: str = "",
    subgraph: Table | None = None,
) -> bytes:
    """`subgraph` has further fields of the subgraph's table."""
    described = {2: list(inputs), 3: list(outputs), **(subgraph or {})}
    root = {0: name, 1: description, 3: [described], 5: license}
    unpacked = schema.ModelT.InitFromPackedBuf(model)
    unpacked.metadata = [schema.MetadataT("TFLITE_METADATA", len(unpacked.buffers))]
    unpacked.buffers.append(schema.BufferT(flatbuffer(root, b"M001")))
    builder = flatbuffers.Builder()
    builder.Finish(unpacked.Pack(builder), b"TFL3")
    content = io.BytesIO(builder.Output())
    with zipfile.ZipFile(content, "a") as archive:
        for file, data in (files or {}).items():
            archive.writestr(zipfile.ZipInfo(file), data)  # undated, so that the bytes repeat
    return content.getvalue()


def _write(builder: flatbuffers.Builder, value: Any) -> int:
    if isinstance(value, str):
        return int(builder.CreateString(value))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if isinstance(value, list):
        items = [_write(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())
    offsets = {f: _write(builder, v) for f, v in value.items() if not isinstance(v, np.generic)}
    builder.StartObject(max(value, default=-1) + 1)
    for field, item in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            prepend = builder.PrependUint8Slot if item.itemsize == 1 else builder.PrependUint32Slot
            prepend(field, int(item), 0)
    return int(builder.EndObject())
