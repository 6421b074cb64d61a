"""Reads detections from outputs that already hold boxes, classes and scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflrun.ir.types import Array
from tflrun.postprocess.boxes import Candidates
from tflrun.postprocess.heads.detector import Detector
from tflrun.postprocess.output import Output

_OPERATOR = "TFLite_Detection_PostProcess"
_OPERATOR_EDGES = (1, 0, 3, 2)  # it gives top, left, bottom, right


class FinishedSsd(Detector):
    """The outputs are boxes, classes, scores and perhaps a count. `edges` is a box's order."""

    clips = False

    def __init__(
        self, outputs: Sequence[Output], positions: Sequence[int | None], edges: Sequence[int]
    ) -> None:
        self.positions = [at for at in positions if at is not None]
        self.labelled, self.scored = (outputs[at] for at in self.positions[1:3])
        self._order = np.argsort(edges)

    def candidates(self, reals: Sequence[Array]) -> tuple[Candidates, None]:
        boxes, classes, scores, *count = (real.ravel() for real in reals)
        if not boxes.size == 4 * scores.size == 4 * classes.size:
            boxes = classes = scores = np.empty(0)
        found = Candidates(boxes.reshape(-1, 4)[:, self._order], classes, scores)
        return found.taken(np.arange(scores.size) < count[0].sum()) if count else found, None


def find_finished_ssd(outputs: Sequence[Output]) -> Detector | None:
    """Recognize a detector by its operator, or else by its outputs' names in the metadata."""
    roles = {output.slot: at for at, output in enumerate(outputs) if output.producer == _OPERATOR}
    if roles.keys() >= {0, 1, 2}:
        return FinishedSsd(outputs, [roles.get(slot) for slot in range(4)], _OPERATOR_EDGES)
    described = {at: output.metadata for at, output in enumerate(outputs) if output.metadata}
    named = {about.name.lower(): at for at, about in described.items()}
    boxes = next((at for at, about in described.items() if about.box_edges), None)
    if boxes is None or not named.keys() >= {"category", "score"}:
        return None
    positions = [boxes, named["category"], named["score"], named.get("number of detections")]
    return FinishedSsd(outputs, positions, described[boxes].box_edges)
