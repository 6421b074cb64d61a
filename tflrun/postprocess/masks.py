"""Turns a segmentation model's output into a class for each pixel."""

from dataclasses import dataclass

import numpy as np

from tflrun.io.fit.source import Window
from tflrun.ir.types import Array
from tflrun.postprocess.output import Output


@dataclass(frozen=True)
class Region:
    """The pixels of one class. `share` is their fraction of the picture."""

    index: int
    label: str | None
    share: float


@dataclass(frozen=True)
class Mask:
    """`classes` holds each pixel's class. `regions` has those that appear, largest first.

    `window` is the part of the picture that the mask covers, if that is not all of it.
    """

    classes: Array
    regions: list[Region]
    window: Window | None = None


def decode_mask(output: Output, real: Array, threshold: float, window: Window | None) -> Mask:
    """Decode class numbers, scores for each class, or one score to compare with `threshold`."""
    if real.dtype.kind != "f":
        classes, names = real.reshape(real.shape[1:3]), output.names(None)
    elif real.shape[-1] > 1:
        classes, names = output.calibrated(real)[0].argmax(axis=-1), output.names(real.shape[-1])
    else:
        classes = (output.calibrated(real)[0, ..., 0] >= threshold).astype(np.int32)
        names = {0: "background", 1: output.names(1).get(0, "foreground")}
    if window:  # a letterbox's padding is no part of the picture
        left, top, right, bottom = window.picture_in((classes.shape[1], classes.shape[0]))
        classes, window = classes[top:bottom, left:right], window.clipped()
    indices, counts = (part.tolist() for part in np.unique(classes, return_counts=True))
    pairs = sorted(zip(counts, indices, strict=True), reverse=True)
    regions = [Region(i, names.get(i), count / classes.size) for count, i in pairs]
    return Mask(classes, regions, window)
