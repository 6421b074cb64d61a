"""Lays one sample's results out as rows of a table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tflrun.ir.types import Array
from tflrun.postprocess.boxes import BODY_PARTS, Pose
from tflrun.postprocess.postprocessor import Results

Row = dict[str, object]
_EDGES = ("left", "top", "right", "bottom")
_POINT = ("x", "y", "score")


def as_rows(
    results: Results, keypoint_count: int, names: Sequence[str], values: Sequence[Array]
) -> tuple[list[str], list[Row]]:
    """Return the columns, and a row for each detection, keypoint or region of a mask.

    Any other model has one row, with the best classes and then the `values` of each output.
    """
    rows: list[Row] = []
    if results.detections is not None:
        points = [f"{key}{n}" for n in range(keypoint_count) for key in _POINT]
        columns = ["class", "label", "score", *_EDGES, *points]
        for found in results.detections:
            keypoints = found.keypoints if isinstance(found, Pose) else ()
            numbers = [found.score, *found.box, *(number for each in keypoints for number in each)]
            cells = [found.index, found.label, *np.array(numbers, np.float32)]
            rows.append(dict(zip(columns, cells, strict=True)))
        return columns, rows
    if results.keypoints:
        for part, point in zip(BODY_PARTS, np.array(results.keypoints, np.float32), strict=True):
            rows.append({"keypoint": part, **dict(zip(_POINT, point, strict=True))})
    elif results.masks:
        rows = [
            {"output": names[at], "class": each.index, "label": each.label, "share": each.share}
            for at, mask in results.masks.items()
            for each in mask.regions
        ]
    else:
        rows = [_classes(results, names) | _values(names, values)]
    return list(rows[0]), rows


def _classes(results: Results, names: Sequence[str]) -> Row:
    """Give the best class as `class`, `label` and `score`, the next as `class 2`, and so on."""
    row: Row = {}
    for at, ranked in results.top.items():
        prefix = f"{names[at]} " if len(results.top) > 1 else ""
        row |= dict.fromkeys(f"{prefix}{key}" for key in ("class", "label", "score"))
        for rank, each in enumerate(ranked, 1):
            cells = {"class": each.index, "label": each.label, "score": np.float32(each.score)}
            suffix = f" {rank}" if rank > 1 else ""
            row |= {f"{prefix}{key}{suffix}": cell for key, cell in cells.items()}
    return row


def _values(names: Sequence[str], arrays: Sequence[Array]) -> Row:
    return {
        f"{name}[{at}]": value
        for name, array in zip(names, arrays, strict=False)
        for at, value in enumerate(array.flat)
    }
