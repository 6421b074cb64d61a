"""Chooses the decoder for a model's head: by --head, by what the model records, or by shapes."""

from __future__ import annotations

from collections.abc import Sequence

from tflrun.errors import InputError, ModelError
from tflrun.io.metadata import custom_metadata_of
from tflrun.io.yolo import Export, cell_counts, head_of_shape, read_export
from tflrun.log import note, warn
from tflrun.model import Model
from tflrun.postprocess.heads import mediapipe, movenet
from tflrun.postprocess.heads.detector import Detector
from tflrun.postprocess.heads.ssd import find_finished_ssd
from tflrun.postprocess.heads.yolo import Yolo
from tflrun.postprocess.output import Output

_BODY = (17, 3)
_BOX_CLASS_AND_BODY = 4 + 1 + 17 * 3


def find_detector(
    model: Model, outputs: Sequence[Output], size: tuple[int, int] | None, head: str | None
) -> Detector | None:
    """`size` is the width and height of the model's picture, if it takes one."""
    if head:
        return _named(model, outputs, size, head)
    if found := find_finished_ssd(outputs) or _anchored(model, outputs):
        return found
    if size is None:
        return None
    if export := read_export(model):
        return _exported(outputs, size, export)
    return _guessed(outputs, size)


def find_body(outputs: Sequence[Output]) -> int | None:
    """Return the position of an output that holds one body's keypoints."""
    for at, output in enumerate(outputs):
        if output.port.shape == movenet.ONE_BODY:
            _note_guess(output, "MoveNet")
            return at
    return None


def _named(
    model: Model, outputs: Sequence[Output], size: tuple[int, int] | None, head: str
) -> Detector:
    heads = [at for at, output in enumerate(outputs) if len(output.port.shape) == 3]
    if size is None or not heads:
        raise InputError(f"--head {head} needs a model that takes a picture and gives three axes")
    export = read_export(model)
    keypoints = (export and export.keypoints) or (_BODY if head == "yolov8-pose" else None)
    return _yolo(head.removesuffix("-pose"), outputs, heads[0], size, keypoints)


def _anchored(model: Model, outputs: Sequence[Output]) -> Detector | None:
    try:
        content = custom_metadata_of(model, "DETECTOR_METADATA")
        return mediapipe.from_metadata(outputs, content) if content else None
    except ModelError as error:
        warn(f"ignoring the model's DETECTOR_METADATA: {error}")
        return None


def _exported(outputs: Sequence[Output], size: tuple[int, int], export: Export) -> Detector | None:
    if export.task == "obb":
        note("oriented boxes are not decoded")
    heads = [at for at, output in enumerate(outputs) if len(output.port.shape) == 3]
    if not heads or export.task in ("obb", "classify"):
        return None
    kind = head_of_shape(outputs[heads[0]].port.shape, size) or "end-to-end"
    keypoints = export.keypoints or (_BODY if export.task == "pose" else None)
    return _yolo(kind, outputs, heads[0], size, keypoints)


def _guessed(outputs: Sequence[Output], size: tuple[int, int]) -> Detector | None:
    if found := mediapipe.find_blaze(outputs, size):
        _note_guess(outputs[found.positions[0]], "BlazeFace")
        return found
    for at, output in enumerate(outputs):
        shape = output.port.shape
        if len(shape) != 3 or shape[0] != 1:
            continue
        kind, subject = head_of_shape(shape, size), f"output {output.port.name!r} is {output.port}"
        if shape == movenet.SIX_BODIES:
            _note_guess(output, "MoveNet")
            return movenet.MultiPose(output, at)
        if kind == "yolov8" and shape[1] == _BOX_CLASS_AND_BODY:
            note(f"{subject}. Add --head yolov8-pose for bodies, or --head yolov8 for 52 classes")
        elif kind and len(outputs) == 1 + len(_prototypes(outputs)):
            _note_guess(output, kind)
            return _yolo(kind, outputs, at, size, None)
        elif kind or (shape[1] in cell_counts(size) and shape[2] >= 5):
            note(f"{subject}. If it is a YOLO head, add --head {kind or 'yolov8'}")
        elif shape[2] == 6 and len(outputs) == 1:
            note(f"{subject}. If each row is a box, a score and a class, add --head end-to-end")
    return None


def _yolo(
    kind: str,
    outputs: Sequence[Output],
    at: int,
    size: tuple[int, int],
    keypoints: tuple[int, int] | None,
) -> Detector:
    prototypes = _prototypes(outputs)
    if prototypes:
        note("decoding the boxes, but not their masks")
    masks = min(outputs[prototypes[0]].port.shape[1:]) if prototypes else 0
    return Yolo(kind, outputs[at], [at, *prototypes], size, keypoints, masks)


def _prototypes(outputs: Sequence[Output]) -> list[int]:
    """Find the mask prototypes of a segmenting YOLO. Each box ends in a weight for each."""
    return [at for at, out in enumerate(outputs) if len(outputs) == 2 and len(out.port.shape) == 4]


def _note_guess(output: Output, kind: str) -> None:
    note(f"by its shape, output {output.port.name!r} is decoded as {kind}; --head none stops that")
