"""One answer of a language model, as an iterator of text."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Literal

from tflrun.log import warn
from tflrun.text.decoder import Decoder
from tflrun.text.sampling import Sampler
from tflrun.text.streaming import Stops, TextStream


class Answer(Iterator[str]):
    """Yields the text of an answer as it is generated. The attributes describe it so far.

    `tokens` leaves out a stop token, but not the tokens of a stop text.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt: list[int],
        sampler: Sampler,
        stops: Stops,
        stream: TextStream | None,
        max_tokens: int | None,
    ) -> None:
        self.text = ""
        self.tokens: list[int] = []
        self.prompt_tokens = prompt
        self.stop_reason: Literal["stop", "max_tokens", "cache_full"] | None = None
        self.prefill_tokens_per_s = self.decode_tokens_per_s = 0.0
        self._decoder, self._stops, self._max_tokens = decoder, stops, max_tokens
        self._pieces = self._text(self._tokens(sampler), stream)

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece

    def close(self) -> None:
        """Give up the rest of the answer."""
        self._pieces.close()

    def _text(self, tokens: Iterator[int], stream: TextStream | None) -> Generator[str, None, None]:
        for token in tokens:
            if stream and (piece := stream.add(token)):
                yield piece
            if (stream and stream.stopped) or self._stops.end_of(self.tokens):
                self.stop_reason = "stop"
                break
        if stream and (piece := stream.finish()):
            yield piece
        if self.stop_reason == "cache_full":
            capacity = self._decoder.capacity
            warn(
                f"the answer is cut short, because the model's cache of {capacity:,} tokens is full"
            )

    def _tokens(self, sampler: Sampler) -> Iterator[int]:
        """Yield the tokens. The rates leave out the time that the caller takes between them."""
        decoder, unread = self._decoder, len(self.prompt_tokens) - len(self._decoder.tokens)
        began = perf_counter()
        token = sampler.pick(decoder.prefill(self.prompt_tokens))
        self.prefill_tokens_per_s, seconds = unread / (perf_counter() - began), 0.0
        while not self._stops.is_stop(token):
            self.tokens.append(token)
            yield token
            if len(self.tokens) == self._max_tokens:
                self.stop_reason = "max_tokens"
                return
            if len(decoder.tokens) == decoder.capacity:
                self.stop_reason = "cache_full"
                return
            began = perf_counter()
            token = sampler.pick(decoder.decode(token))
            seconds += perf_counter() - began
            self.decode_tokens_per_s = len(self.tokens) / seconds
        self.stop_reason = "stop"
