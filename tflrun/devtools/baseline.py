"""Judges a benchmark against a saved one."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflrun.devtools.benchmark import Latency
from tflrun.errors import InputError
from tflrun.log import warn

_CONDITIONS = ("model", "devices", "precision", "winograd", "threads", "input_shapes")


@dataclass(frozen=True)
class Verdict:
    """`change`, `margin` and `noise` are fractions of the baseline's median."""

    passed: bool
    p50_ms: float
    change: float
    margin: float
    noise: float
    differences: Mapping[str, Any]  # the baseline's conditions, where they differ from this run's


@dataclass(frozen=True)
class Baseline:
    """A saved report of `tflrun bench --json`. An older one may lack some conditions."""

    p50: float
    p90: float
    conditions: Mapping[str, Any]

    @staticmethod
    def read(path: Path) -> Baseline:
        try:
            saved = json.loads(path.read_bytes())
            p50, p90 = (float(saved["latency_ms"][key]) for key in ("p50", "p90"))
        except OSError as error:
            raise InputError(f"cannot read the baseline {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is not the output of `tflrun bench --json`") from error
        if not (0 < p50 < math.inf and 0 < p90 < math.inf):
            raise InputError(f"{path} has a latency that is not a positive number")
        return Baseline(p50, p90, {key: saved[key] for key in _CONDITIONS if key in saved})

    def judge(self, report: Mapping[str, Any], margin: float) -> Verdict:
        """Pass a report whose median has grown by no more than the margin plus the noise.

        The noise is the baseline's p90 - p50 or the report's p50 - min, whichever is larger.
        """
        now: Latency = report["latency_ms"]
        noise = max(self.p90 - self.p50, now.p50 - now.min) / self.p50
        change = now.p50 / self.p50 - 1
        today = json.loads(json.dumps({key: report[key] for key in self.conditions}))
        differences = {key: then for key, then in self.conditions.items() if then != today[key]}
        for key, then in differences.items():
            warn(f"the baseline's {key}: {then}, but today's: {today[key]}")
        return Verdict(change <= margin + noise, self.p50, change, margin, noise, differences)
