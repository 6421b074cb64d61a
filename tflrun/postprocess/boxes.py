"""Detections and keypoints, and the geometry that every detector's decoding shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tflrun.io.fit.source import Window
from tflrun.ir.types import Array

_MOST_KEPT = 300  # by non-maximum suppression, as in Ultralytics
# COCO's order, which MoveNet and YOLO's pose models share.
BODY_PARTS = (
    "nose",
    *(
        f"{side} {part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)


class Keypoint(NamedTuple):
    """`x` and `y` are fractions of the picture's width and height."""

    x: float
    y: float
    score: float


@dataclass(frozen=True)
class Detection:
    """`box` is left, top, right and bottom, as fractions of the picture's width and height."""

    index: int
    label: str | None
    score: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class Pose(Detection):
    """A detection with keypoints: the joints of a body, or the landmarks of a face."""

    keypoints: Sequence[Keypoint]


class Candidates(NamedTuple):
    """Detections as arrays with a row for each, in fractions of the model's input.

    `boxes` is [n, 4]. `keypoints` is [n, count, 3], with x, y and score.
    """

    boxes: Array
    classes: Array
    scores: Array
    keypoints: Array | None = None

    def taken(self, rows: Array) -> Candidates:
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return Candidates(self.boxes[rows], self.classes[rows], self.scores[rows], keypoints)

    def ranked(self, threshold: float) -> Candidates:
        """Keep the finite ones that score at least `threshold`, best first."""
        rows = np.flatnonzero(self.scores >= np.float64(threshold))
        rows = rows[np.isfinite(self.boxes[rows]).all(axis=1) & np.isfinite(self.classes[rows])]
        return self.taken(rows[np.argsort(-self.scores[rows], kind="stable")])


def corners(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def suppressed(ranked: Candidates, iou: float) -> Candidates:
    """Apply non-maximum suppression within each class."""
    return ranked.taken(np.array([group[0] for group in _groups(ranked, iou)], int))


def blended(ranked: Candidates, iou: float) -> Candidates:
    """Replace each group of overlapping boxes by its mean, weighted by score, as BlazeFace does."""
    groups = list(_groups(ranked, iou))
    best = ranked.taken(np.array([group[0] for group in groups], int))
    for row, group in enumerate(groups):
        weights = np.maximum(ranked.scores[group], np.finfo(np.float32).tiny)
        best.boxes[row] = np.average(ranked.boxes[group], 0, weights)
        if best.keypoints is not None and ranked.keypoints is not None:
            best.keypoints[row, :, :2] = np.average(ranked.keypoints[group, :, :2], 0, weights)
    return best


def in_picture(points: Array, window: Window | None) -> Array:
    """Map points, with x and y on the last axis, from the model's input to the picture."""
    if window is None:
        return points
    first, last = np.reshape(window, (2, 2))
    return np.asarray(first + points * (last - first))


def as_keypoints(rows: Array, window: Window | None) -> list[Keypoint]:
    """Convert rows of x, y and score in the model's input to keypoints in the picture."""
    pairs = zip(in_picture(rows[:, :2], window).tolist(), rows[:, 2].tolist(), strict=True)
    return [Keypoint(x, y, score) for (x, y), score in pairs]


def _groups(ranked: Candidates, iou: float) -> Iterator[Array]:
    """Yield the rows of the best box left and of those of its class that overlap it."""
    rows, boxes = np.arange(len(ranked.scores)), ranked.boxes.astype(np.float64)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    for _ in range(_MOST_KEPT):
        if not rows.size:
            return
        best, rivals = rows[0], np.flatnonzero(ranked.classes[rows] == ranked.classes[rows[0]])
        others = boxes[rows[rivals]]
        sides = np.minimum(others, boxes[best])[:, 2:] - np.maximum(others, boxes[best])[:, :2]
        shared = np.maximum(sides, 0).prod(axis=1)
        overlaps = shared > iou * (areas[best] + areas[rows[rivals]] - shared)
        overlaps[0] = True
        yield rows[rivals[overlaps]]
        rows = np.delete(rows, rivals[overlaps])
