"""Reads detections from outputs that already hold boxes, classes and scores."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tflrun.io.quantization import dequantized
from tflrun.ir.types import Array
from tflrun.postprocess.output import Output

if TYPE_CHECKING:
    from tflrun.loader.metadata import TensorMetadata

_OPERATOR_EDGES = (1, 0, 3, 2)  # TFLite_Detection_PostProcess gives top, left, bottom, right


@dataclass(frozen=True)
class Detection:
    """`box` is left, top, right and bottom, as fractions of the picture's width and height."""

    index: int
    label: str | None
    score: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class Detector:
    """The positions of a detector's outputs. `edges` gives the order of a box's four numbers."""

    boxes: int
    classes: int
    scores: int
    count: int | None
    edges: tuple[int, ...]

    def detections(
        self, outputs: Sequence[Output], arrays: Sequence[Array], threshold: float
    ) -> list[Detection]:
        """Return the detections that score at least `threshold`, best first."""

        def real(position: int) -> Array:
            return dequantized(arrays[position], outputs[position].port).ravel()

        names = outputs[self.classes].names(None)
        boxes, classes, scores = map(real, (self.boxes, self.classes, self.scores))
        if not boxes.size == 4 * scores.size == 4 * classes.size:
            return []
        scores = outputs[self.scores].calibrated(scores, classes)
        boxes = boxes.reshape(-1, 4)[:, np.argsort(self.edges)]
        count = scores.size if self.count is None else real(self.count).sum()
        rows = zip(classes.tolist(), scores.tolist(), boxes.tolist(), strict=True)
        found = [
            Detection(int(index), names.get(int(index)), score, tuple(box))
            for row, (index, score, box) in enumerate(rows)
            if row < count and score >= threshold and all(map(math.isfinite, [index, *box]))
        ]
        return sorted(found, key=lambda detection: -detection.score)


def find_detector(roles: Mapping[int, int], metadata: Sequence[TensorMetadata]) -> Detector | None:
    """Recognize a detector by its operator, or else by its outputs' names in the metadata.

    `roles` maps the outputs of TFLite_Detection_PostProcess, by number, to the model's.
    """
    if roles.keys() >= {0, 1, 2}:
        return Detector(roles[0], roles[1], roles[2], roles.get(3), _OPERATOR_EDGES)
    named = {about.name.lower(): position for position, about in enumerate(metadata)}
    boxes = next((position for position, about in enumerate(metadata) if about.box_edges), None)
    if boxes is None or not named.keys() >= {"category", "score"}:
        return None
    count = named.get("number of detections")
    return Detector(boxes, named["category"], named["score"], count, metadata[boxes].box_edges)
