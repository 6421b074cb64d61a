"""TFLite_Detection_PostProcess, which turns a single-shot detector's anchors into detections."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, get_type_hints

import numpy as np

from tflrun.classes import dataclass
from tflrun.errors import ModelError
from tflrun.ir.builder import Builder, Position, Refused
from tflrun.ir.expr import Expr
from tflrun.ir.functions import equal, exp, where
from tflrun.ir.graph import Node, Tensor
from tflrun.ir.index import Index, clamped
from tflrun.ir.reduction import reduce
from tflrun.ir.sequential_builder import index, sequential
from tflrun.ir.types import FLOAT32, FLOAT64, INT32, Array
from tflrun.ir.view import View
from tflrun.limits import check_tensor
from tflrun.ops.detection.boxes import Box, ChosenBoxes, overlap, overlap_matrix
from tflrun.ops.indexing.indices import take
from tflrun.ops.indexing.top_k import sort_key
from tflrun.ops.indexing.tournament import Tournament, least_positions, leaves
from tflrun.ops.operands import check_kind
from tflrun.ops.registry import lowering, operation

_NAME = "TFLite_Detection_PostProcess"
_BATCH = 64  # the reference decodes and compares this many candidates at a time
_NO_CANDIDATE = np.iinfo(INT32).max  # the sort key of a score below the threshold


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
    """Read options as LiteRT does: a float that stands for a count is truncated."""
    required = [field.name for field in fields(_Options) if field.default is MISSING]
    if lacking := [name for name in required if name not in stored]:
        raise ModelError(f"its options lack {', '.join(lacking)}")
    types = get_type_hints(_Options)
    return _Options(**{name: types[name](stored[name]) for name in types if name in stored})


def _background_classes(options: _Options, *operands: Array | View) -> int:
    """Check the operands' shapes, and return how many leading classes to skip: 0 or 1."""
    encodings, predictions, anchors = (x.shape for x in operands)
    background: int = predictions[-1] - options.num_classes
    same_anchors = encodings[:-1] == predictions[:-1] == (1, *anchors[:-1])
    if not same_anchors or anchors[1:] != (4,) or encodings[-1] < 4 or background not in (0, 1):
        shapes = ", ".join(str(list(x.shape)) for x in operands)
        raise ModelError(f"{shapes} do not describe one picture of {options.num_classes} classes")
    return background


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
        clashes = overlap_matrix(decoded, decoded) > options.nms_iou_threshold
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


@operation(_NAME, custom=True, cpu_only=True)
def detection_postprocess(
    node: Node, encodings: Array, predictions: Array, anchors: Array
) -> list[Array]:
    """Return boxes, classes, scores and their count. Unused rows are zero."""
    options = _read_options(node.options)
    background = _background_classes(options, encodings, predictions, anchors)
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


@lowering(_NAME)
def lower_detection_postprocess(
    build: Builder, node: Node, encodings: View, predictions: View, anchors: View
) -> list[View]:
    options = _read_options(node.options)
    background = _background_classes(options, encodings, predictions, anchors)
    most, slots = options.max_detections, options.max_classes_per_detection
    classes = options.num_classes
    if min(most, slots, classes, anchors.size) < 1:
        raise Refused("it has nothing to detect")
    count, scored = anchors.shape[0], node.input(1)
    stored = build.reshape(predictions, predictions.shape[1:])
    stored = stored.slice(slice(None), slice(background, None))
    decode = partial(_decoded, node, options, encodings, anchors)

    def best_score(at: Position) -> Expr:
        return reduce("max", classes, lambda label: stored[at[1], label])

    if options.use_regular_nms:
        competing, most_per_class = stored.transpose((1, 0)), options.detections_per_class
    else:  # an anchor competes once, with its best class
        competing, most_per_class = build.map((1, count), stored.dtype, best_score), most
    scores = build.apply(lambda x: _dequantized(scored, x), competing)
    boxes, labels, found, total = _lower_suppress(build, options, decode, scores, most_per_class)

    if options.use_regular_nms:
        labels, step = labels.expand(1), 1
    else:
        keys = build.apply(lambda x: sort_key(_dequantized(scored, x)), take(build, stored, found))
        labels, step = least_positions(build, keys, min(slots, classes)), slots

    def output(edges: tuple[int, ...], value: Callable[[Index, Index, Position], Expr]) -> View:
        """Emit an output from `value(detection, label, edge)`. A detection takes `step` rows."""

        def element(at: Position) -> Expr:
            detection, slot = clamped(at[1] // step, 0, most - 1), at[1] % step
            label = clamped(labels.get((detection, slot), 0), 0, classes - 1)
            used = (at[1] // step < total[()]) & (slot < labels.shape[1])
            return where(used, value(detection, label, at[2:]), 0)

        return build.map((1, most * slots, *edges), FLOAT32, element)

    def score(detection: Index, label: Index, _: Position) -> Expr:
        return _dequantized(scored, stored[clamped(found[detection], 0, count - 1), label])

    return [
        output((4,), lambda detection, _, edge: boxes.get((*edge, detection), 0)),
        output((), lambda _, label, __: label.cast(FLOAT32)),
        output((), score),
        build.map((1,), FLOAT32, lambda _: total[()].cast(FLOAT32)),
    ]


def _dequantized(tensor: Tensor, stored: Expr) -> Expr:
    check_kind(tensor, "fiu")
    if stored.dtype.kind == "f":
        return stored.cast(FLOAT32)
    return (stored.cast(FLOAT32) - tensor.quantized.zero_point) * tensor.quantized.scale


def _decoded(node: Node, options: _Options, encodings: View, anchors: View, anchor: Index) -> Box:
    """Return `_decode` for one anchor. It runs only for candidates, which are few."""
    scales = np.array([options.y_scale, options.x_scale, options.h_scale, options.w_scale], FLOAT32)
    relative = [
        _dequantized(node.input(0), encodings[0, anchor, part]).cast(FLOAT64) / float(scales[part])
        for part in range(4)
    ]
    prior = [_dequantized(node.input(2), anchors[anchor, part]).cast(FLOAT64) for part in range(4)]
    centres = [(relative[i] * prior[i + 2] + prior[i]).cast(FLOAT32) for i in (0, 1)]
    halves = [(0.5 * exp(relative[i]) * prior[i]).cast(FLOAT32) for i in (2, 3)]
    return [*map(operator.sub, centres, halves), *map(operator.add, centres, halves)]


def _lower_suppress(
    build: Builder,
    options: _Options,
    decode: Callable[[Index], Box],
    scores: View,
    most_per_class: int,
) -> tuple[View, View, View, View]:
    """Emit `_suppress`. Return boxes, classes and anchors, padded with zeros, and their count."""
    (classes, count), length = scores.shape, options.max_detections
    most_per_class = min(max(most_per_class, 0), length)
    most = max(min(length, scores.size, most_per_class * classes), 1)

    def key(score: Expr) -> Expr:
        return where(score >= options.nms_score_threshold, sort_key(score), _NO_CANDIDATE)

    keys = leaves(build, build.reshape(build.apply(key, scores), [scores.size]))
    with sequential(build) as code:
        order, chosen = Tournament(code, keys), ChosenBoxes(code, most)
        labels = code.filled([max(length, chosen.padded_capacity)], INT32)
        found, per_class = code.filled([length], INT32), code.filled([classes], INT32)
        with code.loop(scores.size, lambda _: (order.key < _NO_CANDIDATE) & (chosen.count < most)):
            place = index(code.let(order.position), scores.size)
            label, anchor = place // count, place % count
            with code.when(per_class[label] < most_per_class):
                box = [code.let(edge) for edge in decode(anchor)]

                def clashes(rank: Index) -> Expr:
                    overlaps = overlap(box, chosen[rank]) > options.nms_iou_threshold
                    return overlaps & equal(labels[rank], label)

                with code.when(~chosen.any(clashes)):
                    code.set(labels[chosen.next_rank], label)
                    code.set(found[chosen.next_rank], anchor)
                    code.set(per_class[label], per_class[label] + 1)
                    chosen.append(box)
            order.advance()
        total = View.new((), INT32)
        code.set(total[()], chosen.count)
    return chosen.edges, labels.slice(slice(length)), found, total
