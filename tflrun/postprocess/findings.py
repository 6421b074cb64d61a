"""What a model's outputs mean, where that is known: top classes, detections and masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tflrun.errors import InputError
from tflrun.io.fit.target import picture_axes
from tflrun.io.metadata import metadata_of
from tflrun.io.quantization import dequantized
from tflrun.ir.graph import Graph, Node, Tensor
from tflrun.ir.types import Array
from tflrun.loader.metadata import TensorMetadata
from tflrun.log import note, warn
from tflrun.model import Model
from tflrun.postprocess.attachments import model_labels, output_calibration, output_labels
from tflrun.postprocess.labels import Labels

_SMALLEST_MASK = 8  # pixels a side
_PASS_THROUGH = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "CAST")
_DETECTOR = "TFLite_Detection_PostProcess"
_DETECTOR_EDGES = (1, 0, 3, 2)  # it gives top, left, bottom, right


@dataclass(frozen=True)
class Guess:
    """A class among the best of one row of scores. `stored` is the output's own value."""

    row: int
    index: int
    label: str | None
    score: float
    stored: float


@dataclass(frozen=True)
class Detection:
    """`box` is left, top, right and bottom, as shares of the picture's width and height."""

    index: int
    label: str | None
    score: float
    box: tuple[float, ...]


@dataclass(frozen=True)
class Region:
    index: int
    label: str | None
    share: float


@dataclass(frozen=True)
class Mask:
    """`classes` has each pixel's. `regions` are the classes that appear, largest first."""

    classes: Array
    regions: list[Region]


@dataclass
class Findings:
    """`top` and `masks` go by the output's position. `detections` is None unless it detects."""

    top: dict[int, list[Guess]] = field(default_factory=dict)
    masks: dict[int, Mask] = field(default_factory=dict)
    detections: list[Detection] | None = None


@dataclass(frozen=True)
class _Detector:
    """The positions of a detector's outputs."""

    boxes: int
    classes: int
    scores: int
    count: int | None
    edges: tuple[int, ...]


class Reader:
    """Reads one model's outputs. With `top`, any output that could be scores is ranked."""

    def __init__(
        self,
        model: Model,
        labels: Labels | None = None,
        top: int | None = None,
        threshold: float = 0.5,
        masks: bool = False,
        default_top: int = 5,
    ) -> None:
        executor, metadata = model._executor, metadata_of(model)
        graph = executor.module.graphs[executor.entry]
        producers = [_producer(tensor, graph) for tensor in graph.outputs]
        self._ports, self._top, self.threshold = model.outputs, top, threshold
        self._given, self._masks_wanted, self._default_top = labels, masks, default_top
        self._own = [output_labels(executor.module, about) for about in metadata.outputs]
        self._calibrations = [output_calibration(executor.module, a) for a in metadata.outputs]
        self._last_ops = [node.op if node else None for node, _ in producers]
        self._detector = _find_detector(producers, metadata.outputs)
        self._sees = any(len(picture_axes(port) or "") == 4 for port in model.inputs)
        self._named: dict[tuple[int, int | None], dict[int, str]] = {}
        self.detector_outputs: set[int | None] = set()
        if found := self._detector:
            self.detector_outputs = {found.boxes, found.classes, found.scores, found.count}
        if not any(self._own) and (names := model_labels(executor.module)):
            # The names belong to a detector's classes or to a row of scores, never to raw boxes.
            rows = [at for at, port in enumerate(self._ports) if math.prod(port.shape[1:-1]) == 1]
            for position in [found.classes] if found else rows:
                self._own[position] = names

    def read(self, outputs: Sequence[Array]) -> Findings:
        findings = Findings()
        if self._detector:
            findings.detections = self._detections(self._detector, outputs)
        for position, stored in enumerate(outputs):
            numbers = stored.size and stored.dtype.kind in "iuf"
            if position in self.detector_outputs or not numbers:
                continue
            real = dequantized(stored, self._ports[position])
            if self._sees and _could_be_mask(real):
                certain = self._last_ops[position] == "ARG_MAX" or self._own[position]
                if certain or self._masks_wanted or self._given:
                    findings.masks[position] = self._mask(position, real)
            elif real.dtype.kind == "f" and real.ndim and real.shape[-1] > 1:
                likely = real.size == real.shape[-1] and self._last_ops[position] == "SOFTMAX"
                wanted = self._top or likely or self._calibrations[position]
                if self._names(position, real.shape[-1]) or wanted:
                    findings.top[position] = self._guesses(position, stored, real)
        if (self._given or self._top) and not (findings.top or findings.masks or self._detector):
            warn("no output holds scores, detections or a mask for --top or --labels")
        return findings

    def _names(self, position: int, classes: int | None) -> dict[int, str]:
        if (position, classes) not in self._named:
            self._named[position, classes] = self._look_up(position, classes)
        return self._named[position, classes]

    def _look_up(self, position: int, classes: int | None) -> dict[int, str]:
        if self._given:
            try:
                return self._given.by_class(classes)
            except InputError:
                if not any(self._given_fits(p.shape[-1]) for p in self._ports if p.shape):
                    raise
        try:
            own = self._own[position]
            return own.by_class(classes) if own else {}
        except InputError as error:
            warn(f"ignoring the model's labels: {str(error).partition('. ')[0]}")
            return {}

    def _given_fits(self, classes: int) -> bool:
        try:
            return bool(self._given and self._given.by_class(classes))
        except InputError:
            return False

    def _calibrated(self, position: int, scores: Array, classes: Array | None = None) -> Array:
        """Apply the output's calibration, if any. By default the last axis is the class."""
        if not (calibration := self._calibrations[position]):
            return scores
        file = calibration.options.file
        if classes is None:
            classes = np.arange(scores.shape[-1])
            if not calibration.fits(len(classes)):
                cause = f"it does not have a line for each of {len(classes)} classes"
                warn(f"ignoring the model's score calibration in {file!r}: {cause}")
                return scores
        note(f"scores are calibrated by the model's {file!r}; the output's values are not")
        return calibration.apply(scores, classes)

    def _guesses(self, position: int, stored: Array, real: Array) -> list[Guess]:
        names = self._names(position, real.shape[-1])
        real = self._calibrated(position, real)
        real, stored = (array.reshape(-1, real.shape[-1]) for array in (real, stored))
        best = np.argsort(-real, axis=1, kind="stable")[:, : self._top or self._default_top]
        return [
            Guess(row, index, names.get(index), float(real[row, index]), stored[row, index].item())
            for row, indices in enumerate(best.tolist())
            for index in indices
        ]

    def _mask(self, position: int, real: Array) -> Mask:
        if real.dtype.kind == "f":
            real = self._calibrated(position, real)
        if real.ndim == 3 or real.dtype.kind != "f":
            classes, names = real.reshape(real.shape[1:3]), self._names(position, None)
        elif real.shape[-1] > 1:
            classes, names = real[0].argmax(axis=-1), self._names(position, real.shape[-1])
        else:
            classes = (real[0, ..., 0] >= self.threshold).astype(np.int32)
            names = {0: "background", 1: self._names(position, 1).get(0, "foreground")}
        indices, counts = (part.tolist() for part in np.unique(classes, return_counts=True))
        pairs = sorted(zip(counts, indices, strict=True), reverse=True)
        return Mask(classes, [Region(i, names.get(i), count / classes.size) for count, i in pairs])

    def _detections(self, at: _Detector, outputs: Sequence[Array]) -> list[Detection]:
        def real(position: int) -> Array:
            return dequantized(outputs[position], self._ports[position]).ravel()

        names, scores = self._names(at.classes, None), real(at.scores)
        if not real(at.boxes).size == 4 * scores.size == 4 * real(at.classes).size:
            return []
        scores = self._calibrated(at.scores, scores, real(at.classes))
        boxes = real(at.boxes).reshape(-1, 4)[:, np.argsort(at.edges)]
        count = scores.size if at.count is None else real(at.count).sum()
        columns = real(at.classes).tolist(), scores.tolist(), boxes.tolist()
        found = [
            Detection(int(index), names.get(int(index)), score, tuple(box))
            for row, (index, score, box) in enumerate(zip(*columns, strict=True))
            if row < count and score >= self.threshold and all(map(math.isfinite, [index, *box]))
        ]
        return sorted(found, key=lambda detection: -detection.score)[: self._top]


def _could_be_mask(real: Array) -> bool:
    indices = real.dtype.kind != "f"
    # Class numbers have one channel, or no axis for it.
    shaped = (real.ndim >= 3 and real.shape[3:] in [(), (1,)]) if indices else real.ndim == 4
    return shaped and len(real) == 1 and min(real.shape[1:3]) >= _SMALLEST_MASK


def _producer(tensor: Tensor, graph: Graph) -> tuple[Node | None, Tensor]:
    """The operator that computes a value, and its result, before any change of type or shape."""
    for node in reversed(graph.nodes):
        if tensor in node.outputs:
            if node.op not in _PASS_THROUGH:
                return node, tensor
            tensor = node.input(0)
    return None, tensor


def _find_detector(
    producers: Sequence[tuple[Node | None, Tensor]], metadata: Sequence[TensorMetadata]
) -> _Detector | None:
    """From the operator that makes the outputs, or else from their names in the metadata."""
    roles = {
        node.outputs.index(tensor): position
        for position, (node, tensor) in enumerate(producers)
        if node and node.op == _DETECTOR
    }
    if roles.keys() >= {0, 1, 2}:
        return _Detector(roles[0], roles[1], roles[2], roles.get(3), _DETECTOR_EDGES)
    named = {about.name.lower(): position for position, about in enumerate(metadata)}
    boxes = next((position for position, about in enumerate(metadata) if about.box_edges), None)
    if boxes is None or not named.keys() >= {"category", "score"}:
        return None
    count = named.get("number of detections")
    return _Detector(boxes, named["category"], named["score"], count, metadata[boxes].box_edges)
