"""The command line's reading of files and decoding of outputs, for Python programs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.atomic import StrPath
from tflrun.errors import InputError
from tflrun.io.fit.source import Origin, origins_of
from tflrun.io.fit.target import FitOptions, Target
from tflrun.io.inputs import read_inputs, targets_of
from tflrun.io.samples import open_samples
from tflrun.ir.types import Array
from tflrun.model import Model
from tflrun.postprocess.labels import Labels, read_labels
from tflrun.postprocess.postprocessor import Postprocessor, Results

if TYPE_CHECKING:
    from PIL.Image import Image

_OPTIONS = ("mean", "std", "resize", "bgr", "alpha", "rate", "hop", "layout", "dtype")


class Sample(tuple[Array, ...]):
    """An array for each of a model's inputs. `file`, `frame` and `time` are None or its source."""

    def __new__(cls, arrays: Iterable[Array], origin: Origin | None = None) -> Sample:
        return super().__new__(cls, arrays)

    def __init__(self, arrays: Iterable[Array], origin: Origin | None = None) -> None:
        self._origin = origin or Origin()
        self.file, self.frame, self.time = self._origin[:3]


def read(model: Model, *files: StrPath, text: str | None = None, **options: Any) -> Sample:
    """Read one run's inputs, as `--input` and `--text` do. `options` are named as their flags."""
    import json

    texts = [] if text is None else [json.dumps(text, ensure_ascii=False)]
    arrays, sources = read_inputs(_targets(model, options, True), [*_paths(files), *texts])
    return Sample(arrays, *origins_of(sources))


def read_stream(
    model: Model, *files: StrPath, keep_pictures: bool = False, **options: Any
) -> Iterator[Sample]:
    """Yield the samples that `--stream` runs on. `Decoder.draw` needs `keep_pictures`."""
    with ExitStack() as closing:
        targets = _targets(model, options, keep_pictures)
        for block in open_samples(targets, _paths(files), 1, closing).blocks:
            for at, arrays in enumerate(zip(*block.columns, strict=True)):
                yield Sample(map(np.asarray, arrays), *block.origins[at : at + 1])


class Decoder:
    """Decodes a model's outputs as the command line does. Its options are named as their flags.

    `labels` is a file, or a list of names.
    """

    def __init__(
        self,
        model: Model,
        *,
        labels: StrPath | Sequence[str] | None = None,
        top: int | None = None,
        threshold: float | None = None,
        iou: float | None = None,
        head: str | None = None,
    ) -> None:
        names = None
        if isinstance(labels, str | os.PathLike):
            names = read_labels(labels)
        elif labels is not None:
            names = Labels("labels", tuple(labels))
        self._postprocessor = Postprocessor(
            model, names, top, threshold, masks=True, head=head, iou=iou
        )

    def decode(self, outputs: Sequence[Array], sample: Sample | None = None) -> Results:
        """Decode one run's outputs. Positions are in `sample`'s picture, or else in the input."""
        return self._postprocessor.process(outputs, _origin_of(sample).window)

    def draw(self, results: Results, sample: Sample) -> Image:
        """Return a copy of the sample's picture with the results on it."""
        from tflrun.postprocess.drawing import drawn

        if (picture := _origin_of(sample).picture) is None:
            raise InputError("the sample has no picture. For a stream, give keep_pictures=True")
        return drawn(picture, results)


def _origin_of(sample: object) -> Origin:
    return sample._origin if isinstance(sample, Sample) else Origin()


def _paths(files: Sequence[StrPath]) -> list[str]:
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise InputError("each file must be a path. Arrays go straight to Model.run")
    return [os.fspath(file) for file in files]


def _targets(model: Model, options: dict[str, Any], keep_pictures: bool) -> list[Target]:
    if unknown := options.keys() - _OPTIONS:
        raise InputError(f"there is no option {min(unknown)!r}; there are: {', '.join(_OPTIONS)}")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & {"mean", "std"}:
        given[name] = tuple(np.ravel(given[name]).astype(float).tolist())
    return targets_of(model, FitOptions(**given, keep_pictures=keep_pictures))
