"""Times a decoder's prefill and decode."""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

import numpy as np

from tflrun.errors import InputError
from tflrun.text.decoder import Decoder


class Rates(NamedTuple):
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


def random_prompt(decoder: Decoder, length: int, new_tokens: int, seed: int) -> list[int]:
    if length + new_tokens > decoder.capacity:
        raise InputError(
            f"{length:,} prompt tokens and {new_tokens:,} new ones do not fit the model's cache "
            f"of {decoder.capacity:,}"
        )
    prompt: list[int] = (
        np.random.default_rng(seed).integers(decoder.vocabulary, size=length).tolist()
    )
    return prompt


def time_answer(decoder: Decoder, prompt: list[int], new_tokens: int) -> Rates:
    """Time a prompt from an empty cache to its logits, and then as many greedy steps."""
    decoder.reset()
    decoder.rewind_for(prompt)
    began = perf_counter()
    logits = decoder.prefill(prompt)
    prefilled = perf_counter()
    for _ in range(new_tokens):
        logits = decoder.decode(int(logits.argmax()))
    return Rates(len(prompt) / (prefilled - began), new_tokens / (perf_counter() - prefilled))
