"""Scores classifiers: top-1 and top-5 accuracy, each class's confusions, and their agreement."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflrun.devtools.evaluation.datasets import Dataset
from tflrun.devtools.evaluation.names import Classes, Matching, folded, is_number, match_labels
from tflrun.errors import InputError
from tflrun.io.quantization import dequantized, quantization_of
from tflrun.ir.types import Array
from tflrun.log import note, warn
from tflrun.postprocess.output import Output
from tflrun.runtime.ports import position_of
from tflrun.streaming.batches import Finished

_TOP = 5
_NONE = -1  # the class of a label that matches none, and the prediction from scores with a NaN
_USUAL_THRESHOLD = 0.5


class Confusion(NamedTuple):
    predicted: str
    samples: int


class ClassAccuracy(NamedTuple):
    label: str
    samples: int
    accuracy: float
    confusions: Sequence[Confusion]


class ClassifierAccuracy(NamedTuple):
    """`top5_accuracy` is None for a model that gives only its best class."""

    model: str
    accuracy: float
    top5_accuracy: float | None
    classes: Sequence[ClassAccuracy]


class Prediction(NamedTuple):
    """A sample's label, and each model's best class. `file` is None for a row of an array."""

    sample: int
    file: str | None
    label: str
    predicted: Sequence[str]


class Classifier:
    """Collects a model's best classes for each sample. A file's windows add up their scores.

    The chosen output holds a score for each class, the score of class 1 alone, or a class number.
    """

    def __init__(
        self, name: str, outputs: Sequence[Output], scores: str | None, threshold: float | None
    ) -> None:
        self.name, self._threshold = name, threshold
        self._position = _position_of_scores(outputs, scores)
        self._output = output = outputs[self._position]
        self._gives_class = _width(output) in (1, None) and not _holds_reals(output)
        count = None if self._gives_class else {1: 2}.get(_width(output) or 0, _width(output))
        if threshold is not None and (self._gives_class or _width(output) != 1):
            raise InputError("--threshold is for a detector, or a model that gives a single score")
        self.classes = Classes(count, {} if _names_one_class(output) else output.names(count))

    def prepare(self, dataset: Dataset, matching: Matching) -> None:
        """Match the data's labels to the classes, before anything runs."""
        self.matched = match_labels(dataset.classes, self.classes, matching, dataset.numbered)
        self.truth = np.array([self.matched.get(label, _NONE) for label in dataset.labels])
        self.best = np.full((len(self.truth), _TOP), _NONE)
        named = {at: label for label, at in self.matched.items() if not is_number(label)}
        numbered = {at: label for label, at in self.matched.items()}
        self._shown = {_NONE: "NaN", **numbered, **self.classes.names, **named}
        self._by_number = not named
        self._last: tuple[int, Array | float] = (_NONE, 0.0)

    def add(self, samples: Sequence[int], finished: Finished) -> None:
        rows = self._rows([outputs[self._position] for outputs in finished.outputs])
        numbers, starts = np.unique(samples, return_index=True)
        if len(numbers) < len(samples) or numbers[0] == self._last[0]:
            if self._gives_class:
                raise InputError("its output is a class, so each file must be a single sample")
            note("a file with several windows or frames gets the mean of their scores")
        if self._gives_class:
            self.best[numbers, 0], self._last = rows[:, 0], (numbers[-1], 0.0)
            return
        sums = np.add.reduceat(self._scores(rows), starts)
        if numbers[0] == self._last[0]:
            sums[0] += self._last[1]
        self._last = numbers[-1], sums[-1]
        best = np.argsort(-sums, axis=1, kind="stable")[:, :_TOP]
        best[np.isnan(sums).any(axis=1)] = _NONE
        self.best[numbers, : best.shape[1]] = best

    def shown(self, index: int) -> str:
        """Name a class as the data does, or else as the model does."""
        return self._shown.get(index, f"class {index}")

    def accuracy(self, counted: Array) -> ClassifierAccuracy:
        """Score the samples for which `counted` is true."""
        truth, best = self.truth[counted], self.best[counted]
        hits = best == truth[:, None]
        self._warn_of_likely_mistakes(truth, best[:, 0])
        tallies: dict[int, Counter[int]] = {at: Counter() for at in sorted(set(truth.tolist()))}
        for wanted, found in zip(truth.tolist(), best[:, 0].tolist(), strict=True):
            tallies[wanted][found] += 1
        classes = [
            ClassAccuracy(
                self.shown(at),
                tally.total(),
                tally[at] / tally.total(),
                [
                    Confusion(self.shown(found), n)
                    for found, n in tally.most_common()
                    if found != at
                ],
            )
            for at, tally in tallies.items()
        ]
        top5 = None if self._gives_class else float(hits.any(axis=1).mean())
        return ClassifierAccuracy(self.name, float(hits[:, 0].mean()), top5, classes)

    def _rows(self, runs: Sequence[Array]) -> Array:
        """Return a row of real values for each run."""
        port, shape = self._output.port, runs[0].shape
        if any(run.shape != shape for run in runs):
            return np.concatenate([self._rows([run]) for run in runs])
        real = dequantized(np.stack(runs), port)
        if real.size and math.prod(shape[:-1]) == 1:
            return real.reshape(len(runs), -1)
        if self._gives_class or len(shape) > 3 or not real.size:
            raise InputError(
                f"output {port.name!r} has shape {list(shape)}, which is not one class or a score"
                " for each. eval takes classifiers and detectors"
            )
        note(f"output {port.name!r} has several rows of scores: taking their mean")
        return np.asarray(real.reshape(len(runs), -1, shape[-1]).mean(axis=1))

    def _scores(self, rows: Array) -> Array:
        scores = self._output.calibrated(rows).astype(np.float64)
        if scores.shape[1] > 1:
            return scores
        if self._threshold is None and ((scores < 0) | (scores > 1)).any():
            raise InputError(
                "its single score is not a probability. Give the score above which the class is 1,"
                " such as --threshold 0 for a logit"
            )
        threshold = _USUAL_THRESHOLD if self._threshold is None else self._threshold
        note(f"a single score above {threshold:g} means class 1")
        return np.hstack([threshold - scores, scores - threshold])

    def _warn_of_likely_mistakes(self, truth: Array, predicted: Array) -> None:
        if missing := int((predicted == _NONE).sum()):
            warn(f"{self.name}: the scores of {missing} samples hold NaN, and count as wrong")
        right = (predicted == truth).mean()
        for shift in (1, -1) if self._by_number and len(self.matched) > 2 else ():
            if (shifted := (predicted == truth + shift).mean()) > max(2 * right, 0.5):
                warn(
                    f"{self.name}: with {shift:+} added to each label, {shifted:.1%} would be"
                    " right. If its classes are numbered so, use --label-offset"
                )


def counted_samples(classifiers: Sequence[Classifier]) -> Array:
    """Say for each sample whether every model has a class for its label."""
    counted = np.asarray(np.all([each.truth != _NONE for each in classifiers], axis=0))
    if not counted.any():
        raise InputError("no sample has a label that matches a class of every model")
    return counted


def agreeing(classifiers: Sequence[Classifier]) -> Array:
    """Say for each sample whether all models chose the same class.

    Models that number their classes differently, as with a background class, are compared by name.
    """
    first = classifiers[0]
    if all(
        (c.classes.total, c.matched) == (first.classes.total, first.matched) for c in classifiers
    ):
        chosen = np.array([each.best[:, 0] for each in classifiers])
    else:
        chosen = np.array([[folded(c.shown(at)) for at in c.best[:, 0]] for c in classifiers])
    return np.asarray((chosen == chosen[0]).all(axis=0))


def predictions(
    classifiers: Sequence[Classifier], dataset: Dataset, chosen: Array
) -> list[Prediction]:
    """List the samples for which `chosen` is true."""
    return [
        Prediction(
            sample,
            dataset.files[sample] if dataset.files else None,
            classifiers[0].shown(classifiers[0].truth[sample]),
            [each.shown(each.best[sample, 0]) for each in classifiers],
        )
        for sample in np.flatnonzero(chosen).tolist()
    ]


def _position_of_scores(outputs: Sequence[Output], name: str | None) -> int:
    listed = ", ".join(f"{output.port.name!r} ({output.port})" for output in outputs)
    if name is not None:
        position = position_of(name, [output.port for output in outputs])
        if position is None and not (name.isdecimal() and int(name) < len(outputs)):
            raise InputError(f"it has no output {name!r}, but {listed}")
        return int(name) if position is None else position
    numeric = [at for at, output in enumerate(outputs) if output.port.dtype.kind in "iuf"]
    labelled = [at for at in numeric if outputs[at].labels]
    likely = [at for at in numeric if outputs[at].producer in ("SOFTMAX", "LOGISTIC")]
    for candidates in (numeric, labelled, likely):
        if len(candidates) == 1:
            if numeric[1:]:
                note(f"the scores are output {outputs[candidates[0]].port.name!r}")
            return candidates[0]
    raise InputError(f"give --scores the output that holds the scores, among {listed}")


def _width(output: Output) -> int | None:
    """Return the extent of the output's last axis, if the file declares it."""
    shape = output.port.shape_signature
    return None if not shape or (shape[-1] < 0 and math.prod(shape) != -1) else abs(shape[-1])


def _holds_reals(output: Output) -> bool:
    return output.port.dtype.kind == "f" or quantization_of(output.port) is not None


def _names_one_class(output: Output) -> bool:
    """Say whether the model's labels name only what its single score is for."""
    return _width(output) == 1 and bool(output.labels and len(output.labels.lines) == 1)
