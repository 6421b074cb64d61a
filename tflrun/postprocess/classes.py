"""Ranks the classes in rows of scores."""

from typing import NamedTuple

import numpy as np

from tflrun.ir.types import Array
from tflrun.postprocess.output import Output


class RankedClass(NamedTuple):
    """One of a row's best classes. `stored` is its score before dequantizing and calibrating."""

    row: int
    index: int  # type: ignore[assignment]  # a key of the JSON output, which hides tuple.index
    label: str | None
    score: float
    stored: float


def top_classes(output: Output, stored: Array, real: Array, count: int) -> list[RankedClass]:
    """Return the `count` best classes of each row. The last axis is the class."""
    names, scores = output.names(real.shape[-1]), output.calibrated(real)
    scores, stored = (array.reshape(-1, real.shape[-1]) for array in (scores, stored))
    best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return [
        RankedClass(row, at, names.get(at), float(scores[row, at]), stored[row, at].item())
        for row, indices in enumerate(best.tolist())
        for at in indices
    ]
