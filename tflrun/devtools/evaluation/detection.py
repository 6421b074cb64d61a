"""Scores detectors: their mean average precision by pycocotools, and their agreement."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou

from tflrun.devtools.evaluation.annotations import Annotations
from tflrun.devtools.evaluation.names import Classes, Matching, by_name, check_matched
from tflrun.ir.types import Array
from tflrun.log import note
from tflrun.postprocess.heads.detector import Detector
from tflrun.postprocess.heads.ssd import FinishedSsd
from tflrun.postprocess.output import Output
from tflrun.streaming.batches import Finished

_LOWEST_SCORE = 0.001  # precision is averaged over all recalls, so weak detections count too
_MOST_DETECTIONS = 100  # in one picture, as in COCO's rules
# Two models agree if each confident detection of one has a plausible one of the other on it.
_CONFIDENT, _PLAUSIBLE, _SAME_OBJECT = 0.5, 0.25, 0.5
_SCORE, _CATEGORY = 4, 5  # columns, after the box's left, top, width and height in pixels


class CategoryPrecision(NamedTuple):
    """`samples` counts the category's boxes, and `accuracy` is its average precision."""

    label: str
    samples: int
    accuracy: float


class DetectorAccuracy(NamedTuple):
    """`accuracy` is the mAP over overlaps of 0.5 to 0.95. The others are for a single overlap."""

    model: str
    accuracy: float
    map50: float
    map75: float
    classes: Sequence[CategoryPrecision]


class Sighting(NamedTuple):
    """What each model confidently found in a picture."""

    sample: int
    file: str
    predicted: Sequence[Sequence[str]]


class Finder:
    """Collects a detector's boxes in each picture, with the annotations' categories."""

    def __init__(
        self,
        name: str,
        head: Detector,
        outputs: Sequence[Output],
        threshold: float | None,
        overlap: float | None,
    ) -> None:
        self.name, self._head, self._outputs, self._overlap = name, head, outputs, overlap
        self._threshold = _LOWEST_SCORE if threshold is None else threshold
        self.classes = Classes(None, head.labelled.names(None))
        self.found: list[Array] = []

    def prepare(self, annotations: Annotations, matching: Matching) -> None:
        """Match the annotations' categories to the classes, before anything runs."""
        self._pictures, categories = annotations.pictures, annotations.categories
        if matching.offset is not None:
            classes = {key: key + matching.offset for key in categories}
        elif self.classes.names:
            used = {box["category_id"] for box in annotations.boxes}
            wanted = {key: name for key, name in categories.items() if key in used}
            named = by_name(wanted.values(), self.classes.names)
            unmatched = [name for name in wanted.values() if name not in named]
            check_matched(unmatched, self.classes, matching, named)
            classes = {key: named[name] for key, name in wanted.items() if name in named}
        else:
            classes = self._by_id(categories)
        self.matched = set(classes)
        self._categories = {index: key for key, index in classes.items()}

    def add(self, samples: Sequence[int], finished: Finished) -> None:
        for sample, arrays, origin in zip(samples, finished.outputs, finished.origins, strict=True):
            if sample < len(self.found):
                continue  # a further frame of an animation
            found = self._head.detections(
                self._outputs, arrays, self._threshold, self._overlap, origin.window
            )
            kept = [each for each in found[:_MOST_DETECTIONS] if each.index in self._categories]
            listed = [(*each.box, each.score, self._categories[each.index]) for each in kept]
            rows, picture = np.array(listed).reshape(-1, 6), self._pictures[sample]
            rows[:, 2:4] -= rows[:, :2]
            rows[:, :4] *= (picture.width, picture.height) * 2
            self.found.append(rows)

    def results(self, ids: Sequence[object]) -> Iterator[dict[str, Any]]:
        """Yield the detections in COCO's format for results. `ids` are the pictures'."""
        for key, rows in zip(ids, self.found, strict=True):
            for *box, score, category in rows.tolist():
                yield {"image_id": key, "category_id": int(category), "bbox": box, "score": score}

    def accuracy(self, annotations: Annotations, counted: Sequence[int]) -> DetectorAccuracy:
        """Score the categories whose ids are `counted`, in ascending order."""
        precision = _precision(annotations, self, counted)
        boxes = Counter(box["category_id"] for box in annotations.boxes if not box["iscrowd"])
        classes = [
            CategoryPrecision(annotations.categories[key], boxes[key], _mean(precision[..., at]))
            for at, key in enumerate(counted)
            if boxes[key]
        ]
        at_50, at_75 = precision[0], precision[5]
        return DetectorAccuracy(self.name, _mean(precision), _mean(at_50), _mean(at_75), classes)

    def _by_id(self, categories: Mapping[int, str]) -> dict[int, int]:
        """Number the categories as training does. An SSD keeps the gaps between COCO's ids."""
        advice = "--labels or --label-offset changes that"
        if isinstance(self._head, FinishedSsd):
            first = min(categories)
            note(f"{self.name}: class 0 is taken for category {first}, and so on by id. {advice}")
            return {key: key - first for key in categories}
        note(f"{self.name}: the classes are taken for the categories, in order of id. {advice}")
        return {key: index for index, key in enumerate(categories)}


def disagreements(finders: Sequence[Finder], annotations: Annotations) -> list[Sighting]:
    """List the pictures in which one model is confident of an object that another misses."""
    sightings = []
    for sample, picture in enumerate(annotations.pictures):
        found = [finder.found[sample] for finder in finders]
        if not all(_confirms(*pair) for pair in permutations(found, 2)):
            confident = [rows[rows[:, _SCORE] >= _CONFIDENT, _CATEGORY] for rows in found]
            names = [[annotations.categories[int(key)] for key in keys] for keys in confident]
            sightings.append(Sighting(sample, picture.file, names))
    return sightings


def _confirms(witness: Array, claims: Array) -> bool:
    claims = claims[claims[:, _SCORE] >= _CONFIDENT]
    witness = witness[witness[:, _SCORE] >= _PLAUSIBLE]
    if not (len(claims) and len(witness)):
        return not len(claims)
    overlaps = iou(claims[:, :4].copy(), witness[:, :4].copy(), [0] * len(witness))
    same = claims[:, _CATEGORY, None] == witness[:, _CATEGORY]
    return bool((same & (overlaps >= _SAME_OBJECT)).any(axis=1).all())


def _precision(annotations: Annotations, finder: Finder, categories: Sequence[int]) -> Array:
    """Return the precision by overlap, recall and category. It is -1 where there are no boxes."""
    positions = range(len(annotations.pictures))
    found = [
        each | {"id": number, "area": each["bbox"][2] * each["bbox"][3], "iscrowd": 0}
        for number, each in enumerate(finder.results(positions), 1)
    ]
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        sets = COCO(), COCO()
        for each, boxes in zip(sets, (annotations.boxes, found), strict=True):
            each.dataset = {
                "images": [{"id": position} for position in positions],
                "categories": [{"id": key} for key in categories],
                "annotations": boxes,
            }
            each.createIndex()
        scoring = COCOeval(*sets, "bbox")
        # Its figures by size and for fewer detections are not reported, and take most of its time.
        wanted = scoring.params
        wanted.areaRng, wanted.maxDets = wanted.areaRng[:1], [_MOST_DETECTIONS]
        scoring.evaluate()
        scoring.accumulate()
    return np.asarray(scoring.eval["precision"][..., 0, 0])


def _mean(precision: Array) -> float:
    known = precision[precision >= 0]
    return float(known.mean()) if known.size else 0.0
