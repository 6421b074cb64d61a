"""Decodes YOLO heads, which give every box in one output."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflrun.errors import InputError
from tflrun.io.yolo import head_of_shape
from tflrun.ir.types import Array
from tflrun.postprocess.boxes import Candidates, corners
from tflrun.postprocess.heads.detector import Detector
from tflrun.postprocess.output import Output

_USUAL_IOU = {"yolov5": 0.45, "yolov8": 0.7, "end-to-end": None}
_LARGEST_FRACTION = 8  # a box may reach past the picture, but never this far


class Yolo(Detector):
    """A box's numbers depend on `kind`:

    - yolov5: centre, size, objectness, and a score for each class.
    - yolov8: centre, size, and a score for each class.
    - end-to-end: left, top, right, bottom, score and class.

    Keypoints follow, as `keypoints[0]` groups of `keypoints[1]` numbers, or else `masks` weights.
    """

    def __init__(
        self,
        kind: str,
        output: Output,
        positions: Sequence[int],
        size: tuple[int, int],
        keypoints: tuple[int, int] | None = None,
        masks: int = 0,
    ) -> None:
        self.positions, self.labelled, self.scored = positions, output, output
        self.iou = _USUAL_IOU[kind]
        self._kind, self._size, self._keypoints = kind, size, keypoints
        self.keypoint_count = keypoints[0] if keypoints else 0
        self._extras = keypoints[0] * keypoints[1] if keypoints else masks

    def candidates(self, reals: Sequence[Array]) -> tuple[Candidates, int | None]:
        rows = self._rows(reals[0])
        end = rows.shape[1] - self._extras
        boxes = self._as_fractions(rows[:, :4].reshape(-1, 2, 2)).reshape(-1, 4)
        if self._kind == "end-to-end":
            found, class_count = Candidates(boxes, rows[:, 5], rows[:, 4]), None
        else:
            scores = rows[:, 5:end] * rows[:, 4:5] if self._kind == "yolov5" else rows[:, 4:end]
            boxes, class_count = corners(boxes[:, :2], boxes[:, 2:]), scores.shape[1]
            found = Candidates(boxes, scores.argmax(axis=1), scores.max(axis=1))
        if self._keypoints:
            points = rows[:, end:].reshape(len(rows), *self._keypoints)
            keypoints = np.empty((*points.shape[:2], 3), np.float32)
            keypoints[..., :2] = self._as_fractions(points[..., :2])
            keypoints[..., 2] = points[..., 2] if points.shape[2] > 2 else found.scores[:, None]
            found = found._replace(keypoints=keypoints)
        return found, class_count

    def _rows(self, real: Array) -> Array:
        """Return a row for each box. Exporters differ on the order of the two axes."""
        if real.ndim == 3 and len(real) == 1:
            rows: Array = real[0].astype(np.float32, copy=False)
            if self._kind != "end-to-end" and self._is_transposed(rows):
                rows = rows.T
            if rows.shape[1] - self._extras >= (5 if self._kind == "yolov8" else 6):
                return rows
        raise InputError(
            f"output {self.scored.port.name!r} has shape {list(real.shape)}, which is not a"
            f" {self._kind} head for one picture. To leave it as it is, add --head none"
        )

    def _is_transposed(self, rows: Array) -> bool:
        by_shape = head_of_shape((1, *rows.shape), self._size)
        return by_shape == "yolov8" or (by_shape is None and len(rows) < rows.shape[1])

    def _as_fractions(self, points: Array) -> Array:
        """Divide by the input's size if these are pixels. Exporters differ, even within a head."""
        in_pixels = np.max(points, initial=0, where=np.isfinite(points)) > _LARGEST_FRACTION
        return points / np.array(self._size, np.float32) if in_pixels else points
