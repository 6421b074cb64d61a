"""Turns a segmentation model's output into a class for each pixel."""

from dataclasses import dataclass

import numpy as np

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
    """`classes` holds each pixel's class. `regions` has those that appear, largest first."""

    classes: Array
    regions: list[Region]


def decode_mask(output: Output, real: Array, threshold: float) -> Mask:
    """Decode class numbers, scores for each class, or one score to compare with `threshold`."""
    if real.dtype.kind != "f":
        classes, names = real.reshape(real.shape[1:3]), output.names(None)
    elif real.shape[-1] > 1:
        classes, names = output.calibrated(real)[0].argmax(axis=-1), output.names(real.shape[-1])
    else:
        classes = (output.calibrated(real)[0, ..., 0] >= threshold).astype(np.int32)
        names = {0: "background", 1: output.names(1).get(0, "foreground")}
    indices, counts = (part.tolist() for part in np.unique(classes, return_counts=True))
    pairs = sorted(zip(counts, indices, strict=True), reverse=True)
    return Mask(classes, [Region(i, names.get(i), count / classes.size) for count, i in pairs])
