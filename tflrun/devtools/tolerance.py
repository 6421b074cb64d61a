"""Compares arrays within a tolerance, and describes the worst difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.errors import InputError
from tflrun.ir.types import Array

# For each float width in bits: rtol, and atol for an array whose largest magnitude is 1.
_DEFAULTS = {16: (1e-2, 1e-2), 32: (1e-4, 1e-5), 64: (1e-9, 1e-10)}


@dataclass(frozen=True)
class Tolerance:
    """Allows `atol + rtol * abs(expected)`. Integers and bools get only `atol`."""

    rtol: float = 0.0
    atol: float = 0.0

    @staticmethod
    def default(expected: Array, precision: str = "float32", floor: float = 1.0) -> Tolerance:
        """Return the default tolerance for an array. Only floats get any.

        The rounding error of a sum grows with its largest terms, even where they cancel. So `atol`
        scales with the array's largest magnitude, or with `floor` if that is larger.
        """
        if expected.dtype.kind not in "fc":
            return Tolerance()
        rtol, atol = _DEFAULTS[16 if precision == "float16" else np.finfo(expected.dtype).bits]
        return Tolerance(rtol, float(f"{atol * max(floor, peak(expected)):.3g}"))

    def overridden(self, rtol: float | None, atol: float | None) -> Tolerance:
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be a finite number from 0 up, not {value}")
        return Tolerance(self.rtol if rtol is None else rtol, self.atol if atol is None else atol)


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: object
    expected: object
    error: float
    allowed: float

    def __str__(self) -> str:
        values = f"{_formatted(self.actual)}, expected {_formatted(self.expected)}"
        by = f" (off by {self.error:.3g}, allowed {self.allowed:.3g})"
        return f"at {list(self.index)}: {values}{by if math.isfinite(self.error) else ''}"


@dataclass(frozen=True)
class Mismatch:
    """`worst` is the element furthest past its limit, or None if the shapes or types differ."""

    message: str
    differing: int
    size: int
    worst: Element | None = None
    output: str | None = None
    step: int | None = None

    def __str__(self) -> str:
        places = {"step": self.step, "output": self.output}
        place = ", ".join(f"{key} {value}" for key, value in places.items() if value is not None)
        return f"{place}: {self.message}" if place else self.message


def mismatch(
    actual: Array, expected: Array, tolerance: Tolerance, slack: Array | float = 0.0
) -> Mismatch | None:
    """Describe how two arrays differ, or return None if they match.

    Types and shapes must be equal, and NaN equals NaN. `slack` widens each element's limit.
    """
    if expected.dtype.kind in "SO" and actual.dtype.kind in "SO":
        if actual.dtype != expected.dtype:  # a file's strings have lost any trailing NULs
            actual, expected = actual.astype(np.bytes_), expected.astype(np.bytes_)
    elif actual.dtype != expected.dtype.newbyteorder("="):
        return Mismatch(f"type {actual.dtype}, expected {expected.dtype}", actual.size, actual.size)
    if actual.shape != expected.shape:
        shapes = f"shape {list(actual.shape)}, expected {list(expected.shape)}"
        return Mismatch(shapes, actual.size, actual.size)
    error = distance(actual, expected)
    allowed = np.full(expected.shape, tolerance.atol + slack, np.float64)
    if expected.dtype.kind in "fc":
        allowed += tolerance.rtol * _finite_magnitude(expected)
    wrong = error > allowed
    if not wrong.any():
        return None
    with np.errstate(invalid="ignore"):
        flat = np.argmax(np.where(wrong, error - allowed, 0))
    at = tuple(map(int, np.unravel_index(flat, expected.shape)))
    worst = Element(at, actual.item(at), expected.item(at), error.item(at), allowed.item(at))
    count = int(wrong.sum())
    return Mismatch(f"{count} of {wrong.size} differ; worst {worst}", count, wrong.size, worst)


def check_outputs(
    names: Sequence[str],
    actual: Sequence[Array],
    expected: Sequence[Array],
    tolerances: Sequence[Tolerance],
    step: int | None = None,
) -> list[Mismatch]:
    """Return a mismatch for each output that differs."""
    if len(actual) != len(expected):
        return [Mismatch(f"{len(actual)} outputs, expected {len(expected)}", 0, 0, step=step)]
    found = zip(names, map(mismatch, actual, expected, tolerances), strict=True)
    return [Mismatch(m.message, m.differing, m.size, m.worst, name, step) for name, m in found if m]


def distance(actual: Array, expected: Array) -> Array:
    """Return abs(actual - expected), or infinity where strings, NaNs or infinities differ."""
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    gap: Array
    with np.errstate(all="ignore"):
        if expected.dtype.kind in "biu":
            # Unsigned arithmetic wraps to the exact gap, which float64 would lose beyond 2^53.
            high, low = np.maximum(actual, expected), np.minimum(actual, expected)
            gap = np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
        elif expected.dtype.kind in "fc":
            gap = np.abs(actual - expected.astype(np.result_type(expected, np.float64)))
        else:
            gap = np.array(np.inf)
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def peak(array: Array) -> float:
    """Return the largest finite magnitude."""
    return float(_finite_magnitude(array).max(initial=0))


def _finite_magnitude(array: Array) -> Array:
    return np.where(np.isfinite(array), np.abs(array), np.float64(0))


def _formatted(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else repr(value)
