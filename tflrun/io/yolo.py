"""Recognizes a YOLO model, by the file that Ultralytics attaches or by the shape of its head.

The result decides both how pictures are prepared and how the head is decoded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tflrun.errors import Error
from tflrun.io.fit.target import Preset
from tflrun.io.metadata import EXPORT_FILES, has_attachments
from tflrun.ir.types import Shape, ceil_div
from tflrun.model import Model, introspect

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))  # usual, P6, P2 and tiny
_V5_ANCHORS = 3  # for each cell
_END_TO_END = (300, 6)  # Ultralytics' default number of boxes; edges, score and class
_TASKS = ("detect", "segment", "pose", "obb", "classify")


class Export(NamedTuple):
    """What Ultralytics recorded. `keypoints` is their count, and the numbers for each."""

    task: str
    keypoints: tuple[int, int] | None


def read_export(model: Model) -> Export | None:
    if not has_attachments(model):
        return None
    from tflrun.io.decode.documents import as_text, parse_literal, parse_yaml
    from tflrun.loader.metadata import attached_file, attached_files

    content = introspect(model).content
    for name in (name for name in attached_files(content) if name in EXPORT_FILES):
        try:
            text = as_text(attached_file(content, name))
            fields = parse_yaml(text) if name.endswith(".yaml") else parse_literal(text)
        except Error:
            continue  # reading the labels from the same file reports the damage
        if isinstance(fields, dict) and "names" in fields and fields.get("task") in _TASKS:
            return Export(fields["task"], _keypoint_shape(fields.get("kpt_shape")))
    return None


def head_of_shape(shape: Shape, size: tuple[int, int]) -> str | None:
    """Name the YOLO head that gives this output for a picture of this size, if one does.

    A head has a box for each cell of a few grids. Few other outputs have exactly that length.
    """
    if len(shape) != 3:
        return None
    if shape[2] in cell_counts(size) and shape[1] >= 5:
        return "yolov8"
    if shape[1] / _V5_ANCHORS in cell_counts(size) and shape[2] >= 6:
        return "yolov5"
    return "end-to-end" if shape[1:] == _END_TO_END else None


def cell_counts(size: tuple[int, int]) -> Sequence[int]:
    width, height = size
    return [sum(ceil_div(width, s) * ceil_div(height, s) for s in strides) for strides in _STRIDES]


def yolo_preset(model: Model, size: tuple[int, int]) -> Preset | None:
    """Return the preprocessing that a YOLO model was trained with, or None for another model."""
    if export := read_export(model):
        return Preset("crop" if export.task == "classify" else "letterbox", "Ultralytics' exports")
    if any(head_of_shape(port.shape, size) for port in model.outputs):
        return Preset("letterbox", "YOLO models, since an output has the shape of their head")
    return None


def _keypoint_shape(value: Any) -> tuple[int, int] | None:
    numbers = [str(number) for number in value] if isinstance(value, list | tuple) else []
    valid = len(numbers) == 2 and numbers[0].isdecimal() and numbers[1] in ("2", "3")
    return (int(numbers[0]), int(numbers[1])) if valid else None
