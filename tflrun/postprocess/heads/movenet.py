"""Decodes MoveNet, which gives y, x and a score for each of a body's 17 keypoints."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflrun.io.fit.source import Window
from tflrun.ir.types import Array
from tflrun.postprocess.boxes import Candidates, Keypoint, as_keypoints
from tflrun.postprocess.heads.detector import Detector
from tflrun.postprocess.output import Output

ONE_BODY, SIX_BODIES = (1, 1, 17, 3), (1, 6, 56)  # the output's shape


class MultiPose(Detector):
    """A body's keypoints are followed by top, left, bottom, right and its score."""

    keypoint_count = 17

    def __init__(self, output: Output, position: int) -> None:
        self.positions, self.labelled, self.scored = [position], output, output

    def candidates(self, reals: Sequence[Array]) -> tuple[Candidates, int]:
        rows = reals[0][0]
        boxes, keypoints = rows[:, [-4, -5, -2, -3]], _x_first(rows[:, :-5].reshape(-1, 17, 3))
        return Candidates(boxes, np.zeros(len(rows), int), rows[:, -1], keypoints), 1


def one_body(real: Array, window: Window | None) -> list[Keypoint]:
    return as_keypoints(_x_first(real.reshape(-1, 3)), window)


def _x_first(keypoints: Array) -> Array:
    return keypoints[..., [1, 0, 2]]
