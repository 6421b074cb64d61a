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

_CONDITIONS = (
    *("model", "devices", "precision", "winograd", "threads"),
    *("input_shapes", "prompt_tokens", "new_tokens"),
)


@dataclass(frozen=True)
class Verdict:
    """`change`, `margin` and `noise` are fractions of the baseline's median."""

    passed: bool
    measure: str  # latency, or a language model's prefill or decode
    p50_ms: float
    change: float
    margin: float
    noise: float
    differences: Mapping[str, Any]  # the baseline's conditions, where they differ from this run's


@dataclass(frozen=True)
class Baseline:
    """A saved report of `tflrun bench --json`. An older one may lack some conditions."""

    times: Mapping[str, tuple[float, float]]  # the p50 and p90 of each measure
    conditions: Mapping[str, Any]

    @staticmethod
    def read(path: Path, of_answers: bool) -> Baseline:
        """Read the report of a language model's answers, or else of a model's runs."""
        try:
            saved = json.loads(path.read_bytes())
            has_answers = "decode_ms" in saved
            times = {
                name: (float(saved[f"{name}_ms"]["p50"]), float(saved[f"{name}_ms"]["p90"]))
                for name in (("prefill", "decode") if has_answers else ("latency",))
            }
        except OSError as error:
            raise InputError(f"cannot read the baseline {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is not the output of `tflrun bench --json`") from error
        if has_answers != of_answers:
            timed = "a language model's answers" if has_answers else "single runs, not answers"
            raise InputError(f"{path} times {timed}. Give the options that it was saved with")
        if not all(0 < ms < math.inf for pair in times.values() for ms in pair):
            raise InputError(f"{path} has a latency that is not a positive number")
        return Baseline(times, {key: saved[key] for key in _CONDITIONS if key in saved})

    def judge(self, report: Mapping[str, Any], margin: float) -> Verdict:
        """Pass a report whose medians have grown by no more than the margin plus the noise.

        The noise is the baseline's p90 - p50 or the report's p50 - min, whichever is larger. The
        verdict is that of the measure with the least room left.
        """
        today = json.loads(json.dumps({key: report.get(key) for key in self.conditions}))
        differences = {key: then for key, then in self.conditions.items() if then != today[key]}
        for key, then in differences.items():
            warn(f"the baseline's {key}: {then}, but today's: {today[key]}")
        verdicts = []
        for measure, (p50, p90) in self.times.items():
            now: Latency = report[f"{measure}_ms"]
            change, noise = now.p50 / p50 - 1, max(p90 - p50, now.p50 - now.min) / p50
            passed = change <= margin + noise
            verdicts.append(Verdict(passed, measure, p50, change, margin, noise, differences))
        return max(verdicts, key=lambda verdict: verdict.change - verdict.noise)
