"""Finds a model's metadata. Most models have none, and then the parser is not imported."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tflrun.model import Model, introspect
from tflrun.runtime.interface import omitting

if TYPE_CHECKING:
    from tflrun.loader.metadata import Metadata

# Ultralytics' exporters attach one of these. It describes the whole model, not one output.
EXPORT_FILES = ("metadata.json", "metadata.yaml", "temp_meta.txt", "meta.txt")
_ZIP_END, _ZIP_END_WITHIN = b"PK\5\6", 22 + 0xFFFF  # a ZIP's last record, which may have a comment


def has_attachments(model: Model) -> bool:
    return _ZIP_END in bytes(introspect(model).content[-_ZIP_END_WITHIN:])


def has_metadata(model: Model) -> bool:
    return _flatbuffer(model) is not None


def metadata_of(model: Model) -> Metadata:
    """Parse the model's metadata. Without any, each input and output gets an empty entry."""
    from tflrun.loader.metadata import read_metadata

    interface = introspect(model).interface
    fed, feeding = dict(interface.carried), interface.carried_outputs
    counts = len(model.inputs) + len(fed), len(model.outputs) + len(feeding)
    found = read_metadata(_flatbuffer(model), *counts, interface.subgraph)
    return replace(
        found, inputs=omitting(found.inputs, fed), outputs=omitting(found.outputs, feeding)
    )


def custom_metadata_of(model: Model, name: str) -> memoryview | None:
    if (content := _flatbuffer(model)) is None:
        return None
    from tflrun.loader.metadata import custom_metadata

    return custom_metadata(content, name, introspect(model).subgraph)


def _flatbuffer(model: Model) -> memoryview | None:
    return introspect(model).metadata.get("TFLITE_METADATA")
