"""The Python interface to language models."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral

from tflrun.backends.base import Precision
from tflrun.backends.pages import trim_heap
from tflrun.errors import InputError
from tflrun.log import warn
from tflrun.model_file import Source
from tflrun.runtime.options import Options
from tflrun.text.answer import Answer
from tflrun.text.decoder import Decoder, open_decoder
from tflrun.text.jinja import JinjaTemplate
from tflrun.text.metadata import read_metadata
from tflrun.text.prompts import Message, Prompter, check_text, ids_of
from tflrun.text.sampling import Sampler, Sampling
from tflrun.text.streaming import Stops, TextStream
from tflrun.text.tokenizer import tokenizer_in_bundle, tokenizer_in_file


class LanguageModel:
    """A decoder from a .litertlm, .task or .tflite file. One thread at a time may use it.

        for text in tflrun.LanguageModel("model.litertlm").generate("Why is the sky blue?"):
            print(text, end="")

    `tokenizer` is a tokenizer.json or a SentencePiece model, in place of the bundle's. `signature`
    picks among several decode signatures. The other options are those of `tflrun.load`.
    """

    def __init__(
        self,
        path: Source,
        *,
        system: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        op_backends: Mapping[str | int, str] | None = None,
        strict: bool = False,
        device: int | str | None = None,
        threads: int | None = None,
        precision: Precision = "float32",
        signature: str | None = None,
        winograd: bool = True,
    ) -> None:
        overrides = dict(op_backends or {})
        options = Options(
            backend, overrides, strict, device, threads, precision, signature, winograd
        )
        options.check()
        if system is not None:
            check_text(system, "the system message")
        file, bundle = open_decoder(path)
        # Reading a tokenizer is the longest part of a warm start, and needs no GIL.
        with ThreadPoolExecutor(1) as pool:
            reading = (
                pool.submit(tokenizer_in_bundle, bundle)
                if tokenizer is None
                else pool.submit(tokenizer_in_file, tokenizer)
            )
            self._metadata = metadata = read_metadata(bundle)
            template = JinjaTemplate(metadata.template) if metadata.template else None
            self._decoder = Decoder(file, bundle, metadata, options)
            self._tokenizer = words = reading.result()
        trim_heap()  # parsing takes more memory than the tokenizer keeps
        self._prompter = Prompter(words, metadata, template) if words else None
        self._stops = Stops(metadata.stops, words)
        known = range(self._decoder.vocabulary)
        self._suppressed = [token for token in metadata.suppressed if token in known]
        self._decoder.pad = next((t for t in ids_of(metadata.pad, words) if t in known), 0)
        self._system = [] if system is None else [Message("system", system)]
        self._turns: list[tuple[str, Answer]] = []
        self._last: Answer | None = None

    @property
    def capacity(self) -> int:
        """The most tokens that a prompt, or a whole conversation, may have."""
        return self._decoder.capacity

    @property
    def has_tokenizer(self) -> bool:
        """Without one, a prompt must be ids, and an answer has `tokens` but no text."""
        return self._tokenizer is not None

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Answer:
        """Answer one message. With `raw`, or a prompt of token ids, continue the prompt instead.

        Sampling is the bundle's, or else greedy, where the arguments do not say otherwise.
        """
        sampling = self._metadata.sampling.overridden(temperature, top_k, top_p, seed)
        if isinstance(prompt, str):
            raw = raw or not self._has_template()
            tokens = self._raw(prompt) if raw else self._conversation([], prompt)
        else:
            raw, tokens = True, _as_ids(prompt)
        if raw and self._system:
            raise InputError("a system message needs a chat template, and this prompt has none")
        return self._answer(tokens, raw, sampling, max_tokens)

    def chat(
        self,
        message: str,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Answer:
        """Answer the next message of a conversation. Earlier turns stay in the cache."""
        sampling = self._metadata.sampling.overridden(temperature, top_k, top_p, seed)
        if not self._required_prompter().has_template:
            raise InputError("a chat needs a chat template, and this model has none; give a prompt")
        tokens = self._conversation(self._turns, message)
        if self._turns and len(tokens) > self.capacity:
            raise InputError(
                f"the conversation would have {len(tokens):,} tokens, but the model's cache holds "
                f"{self.capacity:,}. Reset it to start another"
            )
        answer = self._answer(tokens, False, sampling, max_tokens)
        self._turns.append((message, answer))
        return answer

    def reset(self) -> None:
        """Start a new conversation."""
        self._turns.clear()

    def _answer(
        self, prompt: list[int], raw: bool, sampling: Sampling, max_tokens: int | None
    ) -> Answer:
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 1):
            raise InputError(f"max_tokens must be at least 1, not {max_tokens!r}")
        self._decoder.check(prompt)
        if self._last:
            self._last.close()  # it would go on from a cache that is no longer its own
        self._decoder.rewind_for(prompt)
        stream = None
        if self._tokenizer:
            stream = TextStream(self._tokenizer, self._stops.texts, prompt if raw else [])
        sampler = Sampler(sampling, self._suppressed)
        self._last = Answer(self._decoder, prompt, sampler, self._stops, stream, max_tokens)
        return self._last

    def _raw(self, text: str) -> list[int]:
        check_text(text, "the prompt")
        return self._required_prompter().raw(text)

    def _conversation(self, turns: Sequence[tuple[str, Answer]], message: str) -> list[int]:
        check_text(message, "the prompt")
        messages = list(self._system)
        for question, answer in turns:
            messages += [Message("user", question), Message("assistant", answer.text)]
        return self._required_prompter().conversation([*messages, Message("user", message)])

    def _has_template(self) -> bool:
        if not (found := self._required_prompter().has_template):
            warn("the model has no chat template, so it continues the prompt, as with --raw")
        return found

    def _required_prompter(self) -> Prompter:
        if self._prompter is None:
            remedy = "Give one with --tokenizer, or give the prompt as ids with --tokens"
            raise InputError(f"the model has no tokenizer. {remedy}")
        return self._prompter


def _as_ids(prompt: Sequence[int]) -> list[int]:
    try:
        if not isinstance(prompt, bytes):
            return [operator.index(token) for token in prompt]
    except TypeError:
        pass
    raise InputError("a prompt is text, or a sequence of token ids")
