"""Evaluates models side by side on one set of labelled data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tflrun.devtools.evaluation import classification
from tflrun.devtools.evaluation.classification import Classifier, ClassifierAccuracy, Prediction
from tflrun.devtools.evaluation.datasets import Dataset, read_dataset
from tflrun.devtools.evaluation.feeding import Entrant, Feed, run_all
from tflrun.devtools.evaluation.names import Matching, share_names
from tflrun.errors import InputError
from tflrun.io.decode.reading import naming_errors
from tflrun.io.write.files import suffix_of
from tflrun.postprocess.postprocessor import Postprocessor

if TYPE_CHECKING:
    from tflrun.devtools.evaluation.annotations import Annotations
    from tflrun.devtools.evaluation.detection import DetectorAccuracy, Sighting

# Takes the number of steps, and yields the function that counts finished ones.
Progress: TypeAlias = Callable[[int], AbstractContextManager[Callable[[int], None]]]


class Settings(NamedTuple):
    """The user's options, named after their flags."""

    matching: Matching
    batch: int = 1
    scores: str | None = None
    threshold: float | None = None
    iou: float | None = None


class Evaluation(NamedTuple):
    """`details` lists every sample's `Prediction`, or the first detector's results for COCO."""

    samples: int
    models: Sequence[ClassifierAccuracy | DetectorAccuracy]
    disagreements: Sequence[Prediction | Sighting]
    details: Callable[[], Sequence[Any]]

    @property
    def agreement(self) -> float:
        return (self.samples - len(self.disagreements)) / self.samples


def is_coco(path: str) -> bool:
    return suffix_of(path) == ".json"


def read_data(path: str, root: str | None) -> Dataset | Annotations:
    if not is_coco(path):
        return read_dataset(path, root)
    from tflrun.devtools.evaluation.annotations import read_annotations

    return read_annotations(path, root)


def evaluate(
    entrants: Sequence[Entrant],
    decoders: Sequence[Postprocessor],
    data: Dataset | Annotations,
    settings: Settings,
    progress: Progress,
) -> Evaluation:
    if isinstance(data, Dataset):
        return _classify(entrants, decoders, data, settings, progress)
    return _detect(entrants, decoders, data, settings, progress)


def _classify(
    entrants: Sequence[Entrant],
    decoders: Sequence[Postprocessor],
    dataset: Dataset,
    settings: Settings,
    progress: Progress,
) -> Evaluation:
    classifiers = []
    for (name, *_), decoder in zip(entrants, decoders, strict=True):
        with naming_errors(name):
            if decoder.detector:
                raise InputError("it is a detector, so --data must be boxes in COCO's .json format")
            classifiers.append(
                Classifier(name, decoder.outputs, settings.scores, settings.threshold)
            )
    share_names(classifiers)
    for classifier in classifiers:
        with naming_errors(classifier.name):
            classifier.prepare(dataset, settings.matching)
    counted = classification.counted_samples(classifiers)
    feed = Feed(dataset.files, dataset.path, dataset.arrays)
    with progress(len(counted) * len(entrants)) as advance:
        run_all(entrants, classifiers, feed, settings.batch, advance)
    differing = counted & ~classification.agreeing(classifiers)
    return Evaluation(
        int(counted.sum()),
        [classifier.accuracy(counted) for classifier in classifiers],
        classification.predictions(classifiers, dataset, differing),
        lambda: classification.predictions(classifiers, dataset, counted),
    )


def _detect(
    entrants: Sequence[Entrant],
    decoders: Sequence[Postprocessor],
    annotations: Annotations,
    settings: Settings,
    progress: Progress,
) -> Evaluation:
    try:
        from tflrun.devtools.evaluation.detection import Finder, disagreements
    except ImportError as error:
        raise InputError("mAP needs pycocotools: pip install 'tflrun[coco]'") from error
    finders, pictures = [], annotations.pictures
    for (name, *_), decoder in zip(entrants, decoders, strict=True):
        with naming_errors(name):
            if not (head := decoder.detector):
                raise InputError("COCO's boxes need a detector. If it is one, add --head")
            finders.append(Finder(name, head, decoder.outputs, settings.threshold, settings.iou))
    share_names(finders)
    for finder in finders:
        with naming_errors(finder.name):
            finder.prepare(annotations, settings.matching)
    counted = sorted(set.intersection(*(finder.matched for finder in finders)))
    if not counted:
        raise InputError("no category matches a class of every model")
    with progress(len(pictures) * len(entrants)) as advance:
        run_all(entrants, finders, Feed(annotations.files), settings.batch, advance)
        models = [finder.accuracy(annotations, counted) for finder in finders]
    return Evaluation(
        len(pictures),
        models,
        disagreements(finders, annotations),
        lambda: list(finders[0].results([picture.id for picture in pictures])),
    )
