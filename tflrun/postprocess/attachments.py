"""Reads labels and score calibration from the files attached to a model.

A model runs without them, so a damaged one is only a warning.
"""

from __future__ import annotations

from tflrun.errors import Error
from tflrun.io.metadata import EXPORT_FILES
from tflrun.loader.metadata import TensorMetadata, attached_file, attached_files
from tflrun.log import warn
from tflrun.postprocess.calibration import Calibration, parse_calibration
from tflrun.postprocess.label_documents import NoLabels
from tflrun.postprocess.labels import Labels, parse_labels


def output_labels(content: memoryview, about: TensorMetadata) -> Labels | None:
    """Read the labels that the metadata gives one output."""
    if not about.label_file or about.label_file in EXPORT_FILES:
        return None
    try:
        return parse_labels(attached_file(content, about.label_file), repr(about.label_file))
    except Error as error:
        warn(f"ignoring the model's labels: {error}")
        return None


def model_labels(content: memoryview) -> Labels | None:
    """Read the class names that an exporter attached to the model as a whole."""
    attached = attached_files(content)
    for name in (name for name in EXPORT_FILES if name in attached):
        try:
            return parse_labels(attached_file(content, name), repr(name), documents_only=True)
        except NoLabels:
            continue  # other tools attach files of these names too
        except Error as error:
            warn(f"ignoring the model's labels in {name!r}: {error}")
    return None


def output_calibration(content: memoryview, about: TensorMetadata) -> Calibration | None:
    if not (options := about.calibration):
        return None
    try:
        return parse_calibration(attached_file(content, options.file), options)
    except Error as error:
        warn(f"ignoring the model's score calibration in {options.file!r}: {error}")
        return None
