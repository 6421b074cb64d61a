"""Score calibration, as TFLite's metadata schema defines it: one sigmoid for each class."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass

import numpy as np

from tflrun.errors import ModelError
from tflrun.ir.types import Array
from tflrun.loader.metadata import ScoreCalibration

_UNCALIBRATED = (0.0, 0.0, 0.0, math.inf)  # no score exceeds this minimum
_TINY = 1e-16  # keeps the logarithm of a score of 0 finite


@dataclass(frozen=True)
class Calibration:
    """`sigmoids` has a row of scale, slope, offset and minimum score for each line of the file."""

    options: ScoreCalibration
    sigmoids: Array

    def fits(self, classes: int) -> bool:
        """Say whether there is a line for each class, and only empty lines after those."""
        return len(self.sigmoids) >= classes and bool(np.isposinf(self.sigmoids[classes:, 3]).all())

    def apply(self, scores: Array, classes: Array) -> Array:
        """Map each score x to scale / (1 + exp(-(slope * g(x) + offset))), by its class.

        The default score replaces one that is not above its minimum, or whose class has no sigmoid.
        """
        known = (classes >= 0) & (classes < len(self.sigmoids))
        scale, slope, offset, minimum = self.sigmoids[np.where(known, classes, 0).astype(int)].T
        x = scores.astype(np.float64)
        with np.errstate(all="ignore"):
            calibrated = scale / (1 + np.exp(-(slope * self._transformed(x) + offset)))
        return np.where(~known | (x <= minimum), self.options.default_score, calibrated)

    def _transformed(self, x: Array) -> Array:
        if self.options.transformation == "identity":
            return x
        log: Array = np.log(np.maximum(x, _TINY))
        if self.options.transformation == "inverse_logistic":
            log -= np.log(np.maximum(1 - x, _TINY))
        return log


def parse_calibration(content: bytes, options: ScoreCalibration) -> Calibration:
    # The last line counts even if it is empty: it may stand for a class with no sigmoid.
    lines = content.decode("utf-8-sig", "replace").split("\n")
    sigmoids = [_sigmoid(line.strip(), number) for number, line in enumerate(lines, 1)]
    return Calibration(options, np.array(sigmoids, np.float32))


def _sigmoid(line: str, number: int) -> tuple[float, ...]:
    if not line:
        return _UNCALIBRATED
    try:
        values = [float(field) for field in next(csv.reader([line]))]
    except (ValueError, csv.Error):
        values = []
    if len(values) not in (3, 4) or not all(abs(value) < 1e38 for value in values) or values[0] < 0:
        raise ModelError(
            f"line {number} must hold a scale from 0 up, a slope, an offset and perhaps a minimum"
        )
    return (*values, -math.inf)[:4]
