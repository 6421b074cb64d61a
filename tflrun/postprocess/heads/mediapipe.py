"""Decodes MediaPipe's detectors, which give each box as an offset from an anchor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.types import Array, ceil_div
from tflrun.loader.flatbuffer import Table
from tflrun.postprocess.boxes import Candidates, blended, corners, suppressed
from tflrun.postprocess.heads.detector import Detector
from tflrun.postprocess.output import Output

# The face, palm and body detectors record no anchors. These are their grids, as the number of
# anchors in each cell, by stride. For any one input size, each gives another count.
_BLAZE_GRIDS = ({8: 2, 16: 6}, {4: 1}, {16: 2, 32: 6}, {8: 2, 16: 2, 32: 6})


class _Option(IntEnum):
    """The fields of TensorsDecodingOptions, in MediaPipe's object_detector_metadata_schema."""

    CLASSES = 0
    BOXES = 1
    NUMBERS = 2
    FIRST_KEYPOINT = 3
    KEYPOINTS = 4
    PER_KEYPOINT = 5
    X_SCALE = 6  # y, width and height follow
    EXPONENTIAL = 10
    SIGMOID = 11


class Coding(NamedTuple):
    """How to read a row of offsets.

    `anchors` and `scales` are in the order x, y, width, height. `columns` lists the pairs of
    columns that hold an x and a y: the centre, the size, and then each keypoint.
    """

    anchors: Array
    scales: Array
    columns: Array
    exponential: bool = False
    sigmoid: bool = True
    blends: bool = False


class Anchored(Detector):
    """The outputs are the offsets, and a score for each anchor and class."""

    iou = 0.3

    def __init__(self, outputs: Sequence[Output], positions: Sequence[int], coding: Coding) -> None:
        self.positions, self._coding = positions, coding
        self.labelled = self.scored = outputs[positions[1]]
        self.keypoint_count = len(coding.columns) - 2

    def candidates(self, reals: Sequence[Array]) -> tuple[Candidates, int]:
        coding = self._coding
        offsets, scores = (real[0].astype(np.float32, copy=False) for real in reals)
        pairs, anchors = offsets[:, coding.columns], coding.anchors[:, None]
        points = pairs / coding.scales[:2] * anchors[..., 2:] + anchors[..., :2]
        sizes = pairs[:, 1] / coding.scales[2:]
        sizes = (np.exp(sizes) if coding.exponential else sizes) * coding.anchors[:, 2:]
        best = 1 / (1 + np.exp(-scores.max(axis=1))) if coding.sigmoid else scores.max(axis=1)
        keypoints = None
        if count := self.keypoint_count:  # they have no scores of their own
            keypoints = np.dstack([points[:, 2:], best[:, None].repeat(count, axis=1)])
        found = Candidates(corners(points[:, 0], sizes), scores.argmax(axis=1), best, keypoints)
        return found, scores.shape[1]

    def suppress(self, ranked: Candidates, iou: float) -> Candidates:
        return (blended if self._coding.blends else suppressed)(ranked, iou)


def from_metadata(outputs: Sequence[Output], content: memoryview) -> Detector:
    """Read the flatbuffer DETECTOR_METADATA, which MediaPipe's object detectors carry."""
    root = Table.root(content)
    listing, options = (ssd := root.table(1)) and ssd.table(0), root.table(2)
    if not (listing and options):
        raise ModelError("it has no anchors")
    bits = [[anchor.integer(field, "I") for field in range(4)] for anchor in listing.tables(0)]
    anchors = np.array(bits, np.uint32).view(np.float32)
    classes, boxes, numbers, first, count, step = map(options.integer, range(_Option.X_SCALE))
    offsets, scores = (_shaped(outputs, (1, boxes, last)) for last in (numbers, classes))
    if offsets == scores:  # four classes: only the names tell the two apart
        offsets.sort(key=lambda at: getattr(outputs[at].metadata, "name", "") != "location")
        scores = offsets[1:]
    starts = range(first, first + count * step, max(step, 1))
    if not (offsets and scores and classes and numbers >= 4 and 0 < boxes == len(anchors)):
        raise ModelError("its anchors do not match the outputs")
    if starts and not 0 <= starts[0] <= starts[-1] < numbers - 1:
        raise ModelError("its keypoints do not match the outputs")
    coding = Coding(
        anchors,
        np.array([options.real(_Option.X_SCALE + i) for i in range(4)], np.float32),
        np.array([(start + 1, start) for start in (0, 2, *starts)]),  # y comes before x
        exponential=bool(options.integer(_Option.EXPONENTIAL, "B")),
        sigmoid=bool(options.integer(_Option.SIGMOID, "B")),
    )
    return Anchored(outputs, (offsets[0], scores[0]), coding)


def find_blaze(outputs: Sequence[Output], size: tuple[int, int]) -> Detector | None:
    """Recognize BlazeFace and its relatives: a box, keypoints and one score for each anchor."""
    if len(outputs) != 2:
        return None
    positions = sorted(range(2), key=lambda at: outputs[at].port.shape[-1:], reverse=True)
    offsets, scores = (outputs[at].port.shape for at in positions)
    if len(offsets) != 3 or scores != (1, offsets[1], 1) or offsets[2] < 6 or offsets[2] % 2:
        return None
    for grids in _BLAZE_GRIDS:
        cells = {stride: [ceil_div(side, stride) for side in size] for stride in grids}
        if offsets[1] == sum(each * math.prod(cells[stride]) for stride, each in grids.items()):
            anchors = [_grid(*cells[stride]).repeat(each, axis=0) for stride, each in grids.items()]
            columns = np.arange(offsets[2]).reshape(-1, 2)
            scales = np.array([*size, *size], np.float32)
            coding = Coding(np.concatenate(anchors), scales, columns, blends=True)
            return Anchored(outputs, positions, coding)
    return None


def _grid(across: int, down: int) -> Array:
    """Return an anchor of size 1 at the centre of each cell, row by row."""
    y, x = (np.indices((down, across), np.float32) + 0.5).reshape(2, -1)
    return np.stack([x / across, y / down, np.ones_like(x), np.ones_like(x)], axis=1)


def _shaped(outputs: Sequence[Output], shape: tuple[int, ...]) -> list[int]:
    return [at for at, output in enumerate(outputs) if output.port.shape == shape]
