"""Picks the next token from a decoder's logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.ir.types import Array

_GROUP = 1024  # a vocabulary is searched in groups of this many tokens
_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures that float32 can divide by


class Sampling(NamedTuple):
    """A temperature of 0 is greedy. A `top_k` of 0 and a `top_p` of 1 keep every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def overridden(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Sampling:
        """Apply a caller's choices. A `top_k` or a `top_p` asks for sampling even by itself."""
        if temperature is None and (top_k, top_p) != (None, None):
            temperature = self.temperature or 1.0
        pairs = zip((temperature, top_k, top_p, seed), self, strict=True)
        sampling = Sampling._make(old if new is None else new for new, old in pairs)
        sampling.check(InputError)
        return sampling

    def check(self, error: type[Error], owner: str = "") -> None:
        temperature, top_k, top_p, seed = self
        if not (isinstance(temperature, Real) and 0 <= self.temperature < math.inf):
            raise error(f"{owner}temperature must be 0 or more, not {temperature!r}")
        if not (isinstance(top_p, Real) and 0 < self.top_p <= 1):
            raise error(f"{owner}top-p must be above 0 and at most 1, not {top_p!r}")
        for name, count in (("top-k", top_k), ("seed", seed or 0)):
            if not (isinstance(count, Integral) and count >= 0):
                raise error(f"{owner}{name} must be a whole number, 0 or more, not {count!r}")


class Sampler:
    """Picks the tokens of one answer. It never picks one of `suppressed`."""

    def __init__(self, sampling: Sampling, suppressed: Sequence[int] = ()) -> None:
        self._sampling, self._suppressed = sampling, np.array(suppressed, np.intp)
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None

    def pick(self, logits: Array) -> int:
        """Return a token for a flat array of logits, which this may change."""
        if self._suppressed.size:
            logits[self._suppressed] = -np.inf
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(top := logits.item(best)):
            raise ModelError(f"the model gave a logit of {top}, so no token can be chosen")
        if self._random is None:
            return best
        temperature, top_k, top_p, _ = self._sampling
        tokens = _largest(logits, top_k) if 0 < top_k < logits.size else None
        weights = _weights(logits if tokens is None else logits[tokens], top, temperature)
        if top_p < 1:
            kept = _nucleus(weights, top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        drawn = _draw(weights, self._random)
        return drawn if tokens is None else int(tokens[drawn])


def _largest(logits: Array, count: int) -> Array:
    """Return the positions of the `count` largest logits, in rising order.

    Partitioning a whole vocabulary is slow. Seen as a matrix, the logits have `count` columns whose
    maxima reach some bound, so nothing below that bound is among the largest.
    """
    columns = min(max(_GROUP, 4 * count), logits.size)
    maxima = logits[: logits.size // columns * columns].reshape(-1, columns).max(axis=0)
    near = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    return np.sort(near[logits[near].argpartition(-count)[-count:]])


def _weights(logits: Array, top: float, temperature: float) -> Array:
    """Return the softmax, without dividing by its sum."""
    weights: Array = np.subtract(logits, top, dtype=np.float32)
    with np.errstate(over="ignore"):
        weights /= min(max(temperature, _COLDEST), _HOTTEST)
    np.exp(weights, out=weights)
    return weights


def _nucleus(weights: Array, share: float) -> Array:
    """Return the positions of the largest weights that make up this share, and of their equals."""
    total = float(weights.sum())
    # The weights below this add up to less than the share that is cut off, and need no sorting.
    likely = np.flatnonzero(weights >= (1 - share) * total / weights.size)
    ranked = np.sort(weights := weights[likely])[::-1]
    last = ranked[:-1].cumsum(dtype=np.float64).searchsorted(share * total)
    kept: Array = likely[weights >= ranked[last]]
    return kept


def _draw(weights: Array, random: np.random.Generator) -> int:
    """Draw a position in proportion to its weight. A running sum is slow, so groups come first."""
    start = 0
    if weights.size > _GROUP:
        start = _GROUP * _draw(np.add.reduceat(weights, np.arange(0, weights.size, _GROUP)), random)
    totals = weights[start : start + _GROUP].cumsum(dtype=np.float64)
    return start + int(totals.searchsorted(random.random() * totals[-1], "right"))
