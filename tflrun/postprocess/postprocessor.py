"""Decides which of a model's outputs are scores, detections or masks, and decodes each.

Most models have no metadata, attachments, boxes or masks, so the code for those is imported late.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tflrun.io.fit.target import picture_axes
from tflrun.io.metadata import has_metadata, metadata_of
from tflrun.io.quantization import dequantized
from tflrun.ir.types import Array
from tflrun.log import warn
from tflrun.model import Model, introspect
from tflrun.postprocess.classes import RankedClass, top_classes
from tflrun.postprocess.output import Output

if TYPE_CHECKING:
    from tflrun.loader.metadata import TensorMetadata
    from tflrun.postprocess.detections import Detection, Detector
    from tflrun.postprocess.labels import Labels
    from tflrun.postprocess.masks import Mask

_SMALLEST_MASK = 8  # pixels on each side
_DETECTION_OPERATOR = "TFLite_Detection_PostProcess"
_ZIP_END, _ZIP_END_WITHIN = b"PK\5\6", 22 + 0xFFFF  # a ZIP's last record, which may have a comment


class Results:
    """`top` and `masks` are keyed by output position. Only a detector has `detections`."""

    def __init__(self) -> None:
        self.top: dict[int, list[RankedClass]] = {}
        self.masks: dict[int, Mask] = {}
        self.detections: list[Detection] | None = None


class Postprocessor:
    """Decodes an output only where the model says what it is, or the user asks.

    `top` or `labels` ask for any output that could be scores, and `masks` or `labels` for any that
    could be a mask.
    """

    def __init__(
        self,
        model: Model,
        labels: Labels | None = None,
        top: int | None = None,
        threshold: float = 0.5,
        masks: bool = False,
        default_top: int = 5,
    ) -> None:
        self._top, self._default_top, self.threshold = top, default_top, threshold
        self._has_labels, self._masks_wanted = labels is not None, masks
        self._takes_picture = any(len(picture_axes(port) or "") == 4 for port in model.inputs)
        producers = [producer or (None, 0) for producer in introspect(model).output_producers]
        self._outputs = [
            Output(port, op, labels, model.outputs)
            for port, (op, _) in zip(model.outputs, producers, strict=True)
        ]
        metadata = metadata_of(model).outputs if has_metadata(model) else ()
        roles = {role: at for at, (op, role) in enumerate(producers) if op == _DETECTION_OPERATOR}
        self._detector: Detector | None = None
        self.detector_outputs: set[int | None] = set()
        if roles or metadata:
            from tflrun.postprocess.detections import find_detector

            if found := find_detector(roles, metadata):
                self._detector = found
                self.detector_outputs = {found.boxes, found.classes, found.scores, found.count}
        content = introspect(model).content
        if metadata or _ZIP_END in bytes(content[-_ZIP_END_WITHIN:]):
            self._read_attachments(content, metadata)

    def process(self, arrays: Sequence[Array]) -> Results:
        """Decode the outputs of one run."""
        results = Results()
        if self._detector:
            found = self._detector.detections(self._outputs, arrays, self.threshold)
            results.detections = found[: self._top]
        for position, (output, stored) in enumerate(zip(self._outputs, arrays, strict=True)):
            if position in self.detector_outputs or not (
                stored.size and stored.dtype.kind in "iuf"
            ):
                continue
            real = dequantized(stored, output.port)
            if self._takes_picture and _could_be_mask(real):
                certain = output.producer == "ARG_MAX" or output.labels
                if certain or self._masks_wanted or self._has_labels:
                    from tflrun.postprocess.masks import decode_mask

                    results.masks[position] = decode_mask(output, real, self.threshold)
            elif real.dtype.kind == "f" and real.ndim and real.shape[-1] > 1:
                likely = real.size == real.shape[-1] and output.producer == "SOFTMAX"
                if output.names(real.shape[-1]) or self._top or likely or output.calibration:
                    count = self._top or self._default_top
                    results.top[position] = top_classes(output, stored, real, count)
        if (self._has_labels or self._top) and not (results.top or results.masks or self._detector):
            warn("no output holds scores, detections or a mask for --top or --labels")
        return results

    def _read_attachments(self, content: memoryview, metadata: Sequence[TensorMetadata]) -> None:
        from tflrun.postprocess.attachments import model_labels, output_calibration, output_labels

        for output, about in zip(self._outputs, metadata, strict=False):
            output.labels = output_labels(content, about)
            output.calibration = output_calibration(content, about)
        if not any(output.labels for output in self._outputs) and (names := model_labels(content)):
            # The names belong to a detector's classes or to a row of scores, never to raw boxes.
            rows = [output for output in self._outputs if math.prod(output.port.shape[1:-1]) == 1]
            for output in [self._outputs[self._detector.classes]] if self._detector else rows:
                output.labels = names


def _could_be_mask(real: Array) -> bool:
    if real.dtype.kind == "f":
        shaped = real.ndim == 4
    else:  # class numbers have one channel, or no axis for it
        shaped = real.ndim >= 3 and real.shape[3:] in [(), (1,)]
    return shaped and len(real) == 1 and min(real.shape[1:3]) >= _SMALLEST_MASK
