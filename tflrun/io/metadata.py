"""Finds a model's metadata. Most models have none, and then the parser is not imported."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tflrun.model import Model, introspect

if TYPE_CHECKING:
    from tflrun.loader.metadata import Metadata


def has_metadata(model: Model) -> bool:
    return _flatbuffer(model) is not None


def metadata_of(model: Model) -> Metadata:
    """Parse the model's metadata. Without any, each input and output gets an empty entry."""
    from tflrun.loader.metadata import read_metadata

    subgraph = introspect(model).subgraph
    return read_metadata(_flatbuffer(model), len(model.inputs), len(model.outputs), subgraph)


def _flatbuffer(model: Model) -> memoryview | None:
    return introspect(model).metadata.get("TFLITE_METADATA")
