"""The interface of a detector's head, and the steps from its candidates to detections."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tflrun.io.fit.source import Window
from tflrun.io.quantization import dequantized
from tflrun.ir.types import Array
from tflrun.postprocess.boxes import (
    Candidates,
    Detection,
    Pose,
    as_keypoints,
    in_picture,
    suppressed,
)
from tflrun.postprocess.output import Output


class Detector(ABC):
    """Decodes the outputs at `positions`. `labelled` has the class names, and `scored` the scores.

    `iou` is the head's usual limit for non-maximum suppression, or None if the model has done that.
    """

    positions: Sequence[int]
    labelled: Output
    scored: Output
    iou: float | None = None
    keypoint_count = 0
    clips = True  # whether boxes are cut off at the picture's edges

    @abstractmethod
    def candidates(self, reals: Sequence[Array]) -> tuple[Candidates, int | None]:
        """Decode the outputs at `positions`. Also return the number of classes, if it is known."""

    def suppress(self, ranked: Candidates, iou: float) -> Candidates:
        return suppressed(ranked, iou)

    def detections(
        self,
        outputs: Sequence[Output],
        arrays: Sequence[Array],
        threshold: float,
        iou: float | None,
        window: Window | None,
    ) -> list[Detection]:
        """Return the detections that score at least `threshold`, best first."""
        reals = [dequantized(arrays[at], outputs[at].port) for at in self.positions]
        with np.errstate(all="ignore"):
            found, class_count = self.candidates(reals)
            found = found._replace(scores=self.scored.calibrated(found.scores, found.classes))
            found = found.ranked(threshold)
            if self.iou is not None:
                found = self.suppress(found, self.iou if iou is None else iou)
        boxes = in_picture(found.boxes.reshape(-1, 2, 2), window).reshape(-1, 4)
        boxes = boxes.clip(0, 1) if self.clips or window else boxes
        names = self.labelled.names(class_count)
        rows = zip(found.classes.tolist(), found.scores.tolist(), boxes.tolist(), strict=True)
        fields = [(int(at), names.get(int(at)), score, tuple(box)) for at, score, box in rows]
        if found.keypoints is None:
            return [Detection(*each) for each in fields]
        pairs = zip(fields, found.keypoints, strict=True)
        return [Pose(*each, as_keypoints(points, window)) for each, points in pairs]
