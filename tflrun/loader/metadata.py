"""Reads a model's metadata: a flatbuffer inside the model, and files in a ZIP appended to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.errors import ModelError
from tflrun.limits import check_limit
from tflrun.loader.flatbuffer import Table
from tflrun.log import warn

if TYPE_CHECKING:
    from zipfile import ZipFile


class _Model(IntEnum):
    NAME = 0
    DESCRIPTION = 1
    VERSION = 2
    SUBGRAPHS = 3
    AUTHOR = 4
    LICENSE = 5


class _Tensor(IntEnum):
    NAME = 0
    DESCRIPTION = 1
    CONTENT = 3
    PROCESS_UNITS = 4
    FILES = 6


_INPUTS, _OUTPUTS, _INPUT_UNITS, _CUSTOM = 2, 3, 5, 9  # fields of a subgraph
_PICTURE, _BOXES, _SOUND = 2, 3, 4  # kinds of content
_NORMALIZATION, _CALIBRATION, _THRESHOLD, _WORDPIECE, _REGEX = 1, 2, 3, 4, 6  # process units
_LABEL_FILES = (2, 3)  # kinds of file: labels along an axis, and labels of values
_CALIBRATION_FILE = 4
_TRANSFORMATIONS = ("identity", "log", "inverse_logistic")
_BOUNDARIES, _RATIO = 1, 0  # how boxes are given


@dataclass(frozen=True)
class ScoreCalibration:
    """How to calibrate scores. The attached `file` has each class's sigmoid parameters."""

    file: str
    transformation: str
    default_score: float


@dataclass(frozen=True)
class Tokenizer:
    """`vocabulary` is an attached file. Words are split at `delimiter`, or else as BERT does."""

    vocabulary: str
    delimiter: str | None = None


@dataclass(frozen=True)
class TensorMetadata:
    """Describes an input or an output. Pixels from 0 to 255 become (pixel - mean) / std."""

    name: str = ""
    description: str = ""
    picture: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    sample_rate: int = 0
    channels: int = 0
    # For each number of a box, the edge that it gives: 0 to 3 for left, top, right and bottom. The
    # numbers are fractions of the picture.
    box_edges: tuple[int, ...] = ()
    label_file: str = ""
    calibration: ScoreCalibration | None = None
    threshold: float | None = None  # the lowest score that counts
    tokenizer: Tokenizer | None = None


@dataclass(frozen=True)
class Metadata:
    """Describes a subgraph. Each of its inputs and outputs has an entry, which may be empty."""

    inputs: tuple[TensorMetadata, ...]
    outputs: tuple[TensorMetadata, ...]
    name: str = ""
    description: str = ""
    version: str = ""
    author: str = ""
    license: str = ""


def read_metadata(
    content: memoryview | None, input_count: int, output_count: int, subgraph: int = 0
) -> Metadata:
    """Parse the flatbuffer TFLITE_METADATA. A model runs without it, so damage is a warning."""
    blank = Metadata(_tensors([], input_count), _tensors([], output_count))
    if content is None:
        return blank
    try:
        model = Table.root(content)
        described = model.tables(_Model.SUBGRAPHS)[subgraph : subgraph + 1]
        inputs, outputs = (
            [tensor for table in described for tensor in table.tables(field)]
            for field in (_INPUTS, _OUTPUTS)
        )
        shared_units = [unit for table in described for unit in table.tables(_INPUT_UNITS)]
        return Metadata(
            _tensors(inputs, input_count, shared_units),
            _tensors(outputs, output_count),
            name=model.text(_Model.NAME),
            description=model.text(_Model.DESCRIPTION),
            version=model.text(_Model.VERSION),
            author=model.text(_Model.AUTHOR),
            license=model.text(_Model.LICENSE),
        )
    except ModelError as error:
        warn(f"ignoring the model's metadata: {error}")
        return blank


def custom_metadata(content: memoryview, name: str, subgraph: int = 0) -> memoryview | None:
    """Return the bytes that TFLITE_METADATA holds for a subgraph under this name."""
    described = Table.root(content).tables(_Model.SUBGRAPHS)[subgraph : subgraph + 1]
    entries = (entry for table in described for entry in table.tables(_CUSTOM))
    return next((entry.raw(1) for entry in entries if entry.text(0) == name), None)


def attached_files(model_file: memoryview) -> list[str]:
    try:
        with _archive(model_file) as archive:
            return archive.namelist()
    except ModelError:
        return []


def attached_file(model_file: memoryview, name: str) -> bytes:
    with _archive(model_file) as archive, archive.open(name) as file:
        size = archive.getinfo(name).file_size
        check_limit("attachment_bytes", size, "one unpacks to {} bytes")
        return file.read(size)


def _tensors(
    tables: list[Table], count: int, shared_units: Sequence[Table] = ()
) -> tuple[TensorMetadata, ...]:
    if tables and len(tables) != count:
        raise ModelError(f"it describes {len(tables)} tensors where there are {count}")
    return tuple(_tensor(table, shared_units) for table in tables) or (TensorMetadata(),) * count


def _tensor(table: Table, shared_units: Sequence[Table]) -> TensorMetadata:
    found: dict[str, Any] = {}
    if (content := table.table(_Tensor.CONTENT)) and (properties := content.table(1)):
        found |= _content(content.integer(0, "B"), properties)
    for unit in [*shared_units, *table.tables(_Tensor.PROCESS_UNITS)]:
        if unit.integer(0, "B") == _NORMALIZATION and (options := unit.table(1)):
            mean, std = (options.array(field, np.float32) for field in (0, 1))
            if not (np.isfinite([*mean, *std]).all() and std.all()):
                raise ModelError("its normalization gives no finite values")
            found |= {"mean": tuple(mean.tolist()), "std": tuple(std.tolist())}
        elif unit.integer(0, "B") == _CALIBRATION and (options := unit.table(1)):
            found["calibration"] = _calibration(options, table)
        elif unit.integer(0, "B") == _THRESHOLD and (options := unit.table(1)):
            found["threshold"] = options.real(0)
        elif (kind := unit.integer(0, "B")) in (_WORDPIECE, _REGEX) and (options := unit.table(1)):
            field, delimiter = (1, options.text(0)) if kind == _REGEX else (0, None)
            for file in options.tables(field)[:1]:
                found["tokenizer"] = Tokenizer(file.text(0), delimiter)
    # Further label files are translations of the first.
    labels = _files(table, *_LABEL_FILES)
    name, description = table.text(_Tensor.NAME), table.text(_Tensor.DESCRIPTION)
    return TensorMetadata(name, description, label_file=next(iter(labels), ""), **found)


def _files(tensor: Table, *kinds: int) -> list[str]:
    return [file.text(0) for file in tensor.tables(_Tensor.FILES) if file.integer(2, "b") in kinds]


def _calibration(options: Table, tensor: Table) -> ScoreCalibration | None:
    files, transformation = _files(tensor, _CALIBRATION_FILE), options.integer(0, "B")
    if files and transformation < len(_TRANSFORMATIONS):
        return ScoreCalibration(files[0], _TRANSFORMATIONS[transformation], options.real(1))
    cause = f"transformation {transformation} is unknown" if files else "it names no file"
    warn(f"ignoring the model's score calibration: {cause}")
    return None


def _content(kind: int, properties: Table) -> dict[str, Any]:
    if kind == _SOUND:
        return {"sample_rate": properties.integer(0, "I"), "channels": properties.integer(1, "I")}
    if kind == _BOXES:
        edges = properties.integers(0) or (0, 1, 2, 3)
        form = properties.integer(1, "b"), properties.integer(2, "b")
        known = form == (_BOUNDARIES, _RATIO) and sorted(edges) == [0, 1, 2, 3]
        return {"box_edges": edges if known else ()}
    return {"picture": kind == _PICTURE}


@contextmanager
def _archive(model_file: memoryview) -> Iterator[ZipFile]:
    from zipfile import ZipFile  # late: most runs read no attachment

    from tflrun.loader.memory_file import MemoryFile

    try:
        with ZipFile(MemoryFile(model_file)) as archive:
            yield archive
    except Exception as error:  # zipfile and its codecs have no common exception
        raise ModelError(f"cannot read the files attached to the model: {error}") from error
