"""Picks the next token from a decoder's logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from tflrun.errors import Error, InputError, ModelError
from tflrun.ir.types import Array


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
        tokens, weights = self._candidates(logits, top)
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], "right")])

    def _candidates(self, logits: Array, top: float) -> tuple[Array, Array]:
        """Return the tokens that top-k and then top-p keep, and weights in proportion to theirs."""
        temperature, top_k, top_p, _ = self._sampling
        if 0 < top_k < logits.size:
            tokens = np.sort(logits.argpartition(-top_k)[-top_k:])
            logits = logits[tokens]
        else:
            tokens = np.arange(logits.size)
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - top) / temperature)
        if top_p == 1:
            return tokens, weights
        # Sorting a whole vocabulary takes milliseconds. The tokens below this weight add up to
        # less than the share that is cut off, so they need not be sorted.
        total = weights.sum()
        likely = np.flatnonzero(weights >= (1 - top_p) * total / weights.size)
        ranked = likely[np.argsort(-weights[likely], kind="stable")]
        kept = ranked[: weights[ranked].cumsum().searchsorted(top_p * total) + 1]
        return tokens[kept], weights[kept]
