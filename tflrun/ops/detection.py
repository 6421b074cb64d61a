"""Non-maximum suppression, and the post-processing of single-shot detectors.

A box is (top, left, bottom, right), along the last axis.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, Array
from tflrun.limits import NUMPY_ELEMENT, PYTHON_STEP, check_tensor, spend
from tflrun.ops.operands import check_kind, mismatch_error
from tflrun.ops.registry import operation

# Candidates are decoded and compared this many at a time: most are never reached.
_BATCH = 64


def _overlaps(first: Array, second: Array) -> Array:
    """Return the intersection over union of each of the first boxes with each of the second."""

    def area(low: Array, high: Array) -> Array:
        height, width = np.maximum(high - low, 0)
        return np.asarray(height * width)

    spend(PYTHON_STEP + len(first) * len(second) * NUMPY_ELEMENT)
    a, b = first.T.copy()[:, :, None], second.T.copy()[:, None, :]  # far quicker than strided
    shared = area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
    return np.where(shared > 0, shared / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared), 0)


class _Candidate(float):
    """A box's negated score. The heap breaks ties in the same way as LiteRT's."""

    __slots__ = ("box",)
    box: int


def _push(queue: list[_Candidate], box: int, score: float) -> None:
    candidate = _Candidate(-score)
    candidate.box = box
    heapq.heappush(queue, candidate)


@operation("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    node: Node,
    boxes: Array,
    scores: Array,
    limit: Array,
    overlap_threshold: Array,
    score_threshold: Array,
    sigma: Array | None = None,
) -> list[Array]:
    """Select boxes greedily. A positive `sigma` (soft NMS) lowers overlapping boxes' scores."""
    if boxes.dtype != FLOAT32 or scores.dtype != FLOAT32:
        raise ModelError("boxes and scores must be float32")
    if scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise ModelError(f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    for position, operand in ((2, limit), (5, sigma)):
        if operand is not None and operand < 0:
            raise mismatch_error(node, f"operand {position} may not be negative", position)
    check_tensor([limit.item()], INT32.itemsize)
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)  # any two opposite corners
    chosen, chosen_scores = np.zeros(limit.item(), INT32), np.zeros(limit.item(), FLOAT32)
    scores, alive = scores.copy(), scores > score_threshold
    queue: list[_Candidate] = []
    spend(scores.size * 100 * NUMPY_ELEMENT)  # a heap of Python objects
    for box in np.flatnonzero(alive).tolist():
        _push(queue, box, scores[box])

    count = 0
    while queue and count < chosen.size:
        candidate = heapq.heappop(queue)
        box = candidate.box
        if not alive[box]:
            continue
        if scores[box] == -candidate:  # nothing has lowered it since it was queued
            chosen[count], chosen_scores[count], alive[box] = box, scores[box], False
            count += 1
            (overlaps,) = _overlaps(boxes[box, None], boxes)
            if sigma:
                scores *= np.exp(-0.5 / sigma * overlaps * overlaps)
            alive &= (overlaps < overlap_threshold) & (scores > score_threshold)
            # LiteRT queues a chosen box again, and later ties depend on that.
            _push(queue, box, chosen_scores[count - 1])
        else:
            _push(queue, box, scores[box])
    total = np.array(count, INT32)
    return [chosen, total] if sigma is None else [chosen, chosen_scores, total]


@dataclass(frozen=True)
class _Options:
    max_detections: int
    num_classes: int
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    nms_score_threshold: float = 0
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    use_regular_nms: bool = False


def _read_options(stored: Mapping[str, Any]) -> _Options:
    required = [field.name for field in fields(_Options) if field.default is MISSING]
    if lacking := [name for name in required if name not in stored]:
        raise ModelError(f"its options lack {', '.join(lacking)}")
    return _Options(**{f.name: stored[f.name] for f in fields(_Options) if f.name in stored})


def _real(tensor: Tensor, stored: Array) -> Array:
    check_kind(tensor, "fiu")
    if stored.dtype.kind == "f":
        return stored
    steps: Array = stored.astype(FLOAT32) - tensor.quantized.zero_point
    return steps * tensor.quantized.scale


def _decode(options: _Options, encodings: Array, anchors: Array) -> Array:
    """Return boxes from encodings relative to anchors. Both are (y, x, height, width)."""
    scales = options.y_scale, options.x_scale, options.h_scale, options.w_scale
    relative = encodings.astype(FLOAT64) / np.array(scales, FLOAT32)
    centres = (relative[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(FLOAT32)
    halves = (0.5 * np.exp(relative[:, 2:]) * anchors[:, 2:]).astype(FLOAT32)
    return np.hstack([centres - halves, centres + halves])


def _best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def _candidates(scores: Array, floor: float) -> Iterator[Array]:
    """Yield batches of the positions that score at least `floor`, best first, sorting lazily."""
    waiting, wanted = scores >= floor, _BATCH
    while (remaining := scores[waiting]).size:
        wanted = min(8 * wanted, remaining.size)
        places = np.flatnonzero(waiting & (scores >= np.partition(remaining, -wanted)[-wanted]))
        waiting[places] = False
        places = places[_best_first(scores[places])]
        yield from (places[start : start + _BATCH] for start in range(0, places.size, _BATCH))


def _suppress(
    options: _Options, boxes: Callable[[Array], Array], scores: Array, most_per_class: int
) -> tuple[Array, Array]:
    """Return the classes and anchors of the best boxes that overlap no better one of their class.

    `scores` is [classes, anchors], and `boxes` decodes the boxes of some anchors.
    """
    kept = np.zeros(0, np.intp)
    for batch in _candidates(scores.ravel(), options.nms_score_threshold):
        places = np.concatenate([kept, batch])
        classes, anchors = np.divmod(places, scores.shape[1])
        decoded = boxes(anchors)
        clashes = _overlaps(decoded, decoded) > options.nms_iou_threshold
        clashes &= classes == classes[:, None]
        chosen: list[int] = []
        counts: Counter[int] = Counter()
        dropped = np.zeros(places.size, bool)
        for row, label in enumerate(classes.tolist()):
            full = len(chosen) >= options.max_detections or counts[label] >= most_per_class
            if not (full or dropped[row]):
                chosen.append(row)
                counts[label] += 1
                dropped |= clashes[row]
        kept = places[chosen]
        if kept.size >= min(options.max_detections, most_per_class * len(scores)):
            break
    return np.divmod(kept, scores.shape[1])


@operation("TFLite_Detection_PostProcess", custom=True)
def detection_postprocess(
    node: Node, encodings: Array, predictions: Array, anchors: Array
) -> list[Array]:
    """Return boxes, classes, scores and their count. Unused rows are zero."""
    options = _read_options(node.options)
    background = predictions.shape[-1] - options.num_classes
    counts = {encodings.shape[:-1], predictions.shape[:-1], (1, *anchors.shape[:-1])}
    if len(counts) > 1 or background not in (0, 1):
        shapes = ", ".join(str(list(x.shape)) for x in (encodings, predictions, anchors))
        raise ModelError(f"{shapes} do not describe one picture of {options.num_classes} classes")
    stored_scores, scored = predictions[0, :, background:], node.input(1)

    def boxes(chosen: Array) -> Array:
        relative = _real(node.input(0), encodings[0, chosen, :4])
        return _decode(options, relative, _real(node.input(2), anchors[chosen]))

    slots = options.max_classes_per_detection
    if options.use_regular_nms:
        scores = _real(scored, stored_scores.T)
        classes, found = _suppress(options, boxes, scores, options.detections_per_class)
        classes, rows = classes[:, None], np.arange(found.size)[:, None]
    else:  # an anchor competes once, with its best class
        best = np.take_along_axis(stored_scores, stored_scores.argmax(axis=1, keepdims=True), 1)
        _, found = _suppress(options, boxes, _real(scored, best.T), options.max_detections)
        classes = _best_first(_real(scored, stored_scores[found]))[:, :slots]
        rows = np.arange(found.size)[:, None] * slots + np.arange(classes.shape[1])

    length = options.max_detections * slots
    check_tensor((length, 4), FLOAT32.itemsize)
    outputs = [np.zeros(shape, FLOAT32) for shape in ((1, length, 4), (1, length), (1, length))]
    values = boxes(found)[:, None], classes, _real(scored, stored_scores[found[:, None], classes])
    for output, value in zip(outputs, values, strict=True):
        output[0, rows] = value
    return [*outputs, np.array([found.size], FLOAT32)]
