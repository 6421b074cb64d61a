"""Decides which of a model's outputs are scores, detections, keypoints or masks, and decodes each.

Most models have no metadata, attachments, boxes or masks, so the code for those is imported late.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tflrun.errors import InputError
from tflrun.io.fit.source import Window
from tflrun.io.fit.target import picture_axes, picture_size
from tflrun.io.metadata import has_attachments, has_metadata, metadata_of
from tflrun.io.quantization import dequantized
from tflrun.ir.types import Array
from tflrun.log import note, warn
from tflrun.model import Model, introspect
from tflrun.postprocess.classes import RankedClass, top_classes
from tflrun.postprocess.output import Output
from tflrun.runtime.ports import Port

if TYPE_CHECKING:
    from tflrun.postprocess.boxes import Detection, Keypoint
    from tflrun.postprocess.heads.detector import Detector
    from tflrun.postprocess.labels import Labels
    from tflrun.postprocess.masks import Mask

HEADS = ("yolov5", "yolov8", "yolov8-pose", "end-to-end", "none")
_DEFAULT_THRESHOLD = 0.5
_SMALLEST_MASK = 8  # pixels on each side


class Results:
    """`top` and `masks` are keyed by output position.

    Only a detector has `detections`, and only a model of a single pose has `keypoints`.
    """

    def __init__(self) -> None:
        self.top: dict[int, list[RankedClass]] = {}
        self.masks: dict[int, Mask] = {}
        self.detections: list[Detection] | None = None
        self.keypoints: list[Keypoint] | None = None


class Postprocessor:
    """Decodes an output only where the model says what it is, its shape does, or the user asks.

    `top` or `labels` ask for any output that could be scores, and `masks` or `labels` for any that
    could be a mask. `inputs` are the model's, with any sizes that --shape gives them.
    """

    def __init__(
        self,
        model: Model,
        labels: Labels | None = None,
        top: int | None = None,
        threshold: float | None = None,
        masks: bool = False,
        default_top: int = 5,
        head: str | None = None,
        iou: float | None = None,
        inputs: Sequence[Port] = (),
    ) -> None:
        if head not in (None, *HEADS):
            raise InputError(f"--head must be one of {', '.join(HEADS)}, not {head!r}")
        if iou is not None and not 0 <= iou <= 1:
            raise InputError(f"--iou is a fraction from 0 to 1, not {iou}")
        self._top, self._default_top, self._threshold, self._iou = top, default_top, threshold, iou
        self._has_labels, self._masks_wanted = labels is not None, masks
        pictures = [port for port in inputs or model.inputs if len(picture_axes(port) or "") == 4]
        self._takes_picture = bool(pictures)
        described = (
            metadata_of(model).outputs if has_metadata(model) else [None] * len(model.outputs)
        )
        self._outputs = [
            Output(port, producer, about, labels, model.outputs)
            for port, producer, about in zip(
                model.outputs, introspect(model).output_producers, described, strict=True
            )
        ]
        self._detector: Detector | None = None
        self._body: int | None = None
        # A head has several outputs, or one of three axes or more. That spares classifiers imports.
        ranks = [len(port.shape) for port in model.outputs]
        if head != "none" and (head or len(ranks) > 1 or (pictures and max(ranks, default=0) > 2)):
            from tflrun.postprocess.heads.choice import find_body, find_detector

            size = picture_size(pictures[0]) if pictures else None
            self._detector = find_detector(model, self._outputs, size, head)
            self._body = find_body(self._outputs) if pictures and not self._detector else None
        # The outputs that the detections or the keypoints stand for.
        self.head_outputs = set(self._detector.positions) if self._detector else {self._body}
        self.threshold = self._threshold_of(self._detector.scored if self._detector else None)
        if has_metadata(model) or has_attachments(model):
            self._read_attachments(introspect(model).content)

    @property
    def outputs(self) -> Sequence[Output]:
        return self._outputs

    @property
    def detector(self) -> Detector | None:
        return self._detector

    @property
    def keypoint_count(self) -> int:
        """The number of keypoints that each detection has."""
        return self._detector.keypoint_count if self._detector else 0

    def process(self, arrays: Sequence[Array], window: Window | None = None) -> Results:
        """Decode the outputs of one run. `window` is the part of the picture that the model saw."""
        results, outputs = Results(), self._outputs
        if self._detector:
            found = self._detector.detections(outputs, arrays, self.threshold, self._iou, window)
            results.detections = found[: self._top]
        elif self._body is not None:
            from tflrun.postprocess.heads.movenet import one_body

            real = dequantized(arrays[self._body], outputs[self._body].port)
            results.keypoints = one_body(real, window)
        for position, (output, stored) in enumerate(zip(outputs, arrays, strict=True)):
            if position in self.head_outputs or not (stored.size and stored.dtype.kind in "iuf"):
                continue
            real = dequantized(stored, output.port)
            if self._takes_picture and _could_be_mask(real):
                certain = output.producer == "ARG_MAX" or output.labels
                if certain or self._masks_wanted or self._has_labels:
                    from tflrun.postprocess.masks import decode_mask

                    threshold = self._threshold_of(output)
                    results.masks[position] = decode_mask(output, real, threshold, window)
            elif real.dtype.kind == "f" and real.ndim and real.shape[-1] > 1:
                likely = real.size == real.shape[-1] and output.producer == "SOFTMAX"
                if output.names(real.shape[-1]) or self._top or likely or output.calibration:
                    results.top[position] = self._best_classes(output, stored, real)
        decoded = results.top or results.masks or results.keypoints or self._detector
        if (self._has_labels or self._top) and not decoded:
            warn("no output holds scores, detections or a mask for --top or --labels")
        return results

    def present(
        self, arrays: Sequence[Array], results: Results
    ) -> list[tuple[int, str | None, float]]:
        """List the class, label and score of all that reaches the threshold in one run.

        These are a detector's detections, or else the classes of the first output of scores.
        """
        if results.detections is not None:
            return [(found.index, found.label, found.score) for found in results.detections]
        for position in (*results.top, *range(len(arrays))):
            output = self._outputs[position]
            real = np.atleast_1d(dequantized(arrays[position], output.port))
            if real.dtype.kind == "f" and real.size:
                scores = output.calibrated(real).reshape(-1, real.shape[-1]).max(axis=0)
                names, best = output.names(len(scores)), np.argsort(-scores, kind="stable")
                best = best[scores[best] >= self._threshold_of(output)][: self._top]
                return [(at, names.get(at), float(scores[at])) for at in best.tolist()]
        raise InputError("no output holds scores or detections for --events")

    def _best_classes(self, output: Output, stored: Array, real: Array) -> list[RankedClass]:
        best = top_classes(output, stored, real, self._top or self._default_top)
        if output.threshold is None:
            return best
        threshold = self._threshold_of(output)
        return [each for each in best if each.score >= threshold]

    def _threshold_of(self, output: Output | None) -> float:
        if self._threshold is not None:
            return self._threshold
        if output is None or output.threshold is None:
            return _DEFAULT_THRESHOLD
        note(f"leaving out scores under {output.threshold:g}, as the model's metadata says")
        return output.threshold

    def _read_attachments(self, content: memoryview) -> None:
        from tflrun.postprocess.attachments import model_labels, output_calibration, output_labels

        for output in self._outputs:
            if output.metadata:
                output.labels = output_labels(content, output.metadata)
                output.calibration = output_calibration(content, output.metadata)
        if not any(output.labels for output in self._outputs) and (names := model_labels(content)):
            # The names belong to a detector's classes or to a row of scores, never to raw boxes.
            rows = [output for output in self._outputs if math.prod(output.port.shape[1:-1]) == 1]
            for output in [self._detector.labelled] if self._detector else rows:
                output.labels = names


def _could_be_mask(real: Array) -> bool:
    if real.dtype.kind == "f":
        shaped = real.ndim == 4
    else:  # class numbers have one channel, or no axis for it
        shaped = real.ndim >= 3 and real.shape[3:] in [(), (1,)]
    return shaped and len(real) == 1 and min(real.shape[1:3]) >= _SMALLEST_MASK
