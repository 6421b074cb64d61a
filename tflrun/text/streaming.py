"""Turns tokens into text as they come, and finds where an answer ends."""

from collections.abc import Sequence

from tflrun.text.metadata import Phrase
from tflrun.text.tokenizer import Tokenizer


class Stops:
    """What ends an answer. If the model names nothing, any special token does."""

    def __init__(self, phrases: Sequence[Phrase], tokenizer: Tokenizer | None) -> None:
        self._tokenizer = None if phrases else tokenizer
        self._sequences = [list(p) for p in phrases if not isinstance(p, str) and len(p) > 1]
        self._tokens = {p[0] for p in phrases if not isinstance(p, str) and len(p) == 1}
        texts = {phrase for phrase in phrases if isinstance(phrase, str)}
        if tokenizer:
            texts |= set(filter(None, map(tokenizer.decode, self._sequences)))
            named = (tokenizer.id_of(text.strip() or text) for text in texts)
            self._tokens |= {t for t in named if t is not None and tokenizer.is_special(t)}
        # The exporter also lists each text after punctuation, which belongs to the answer.
        self.texts = [t for t in texts if not any(t != end and t.endswith(end) for end in texts)]

    def is_stop(self, token: int) -> bool:
        return self._tokenizer.is_special(token) if self._tokenizer else token in self._tokens

    def end_of(self, tokens: list[int]) -> bool:
        """Whether the tokens end with one of the sequences."""
        return any(tokens[-len(sequence) :] == sequence for sequence in self._sequences)


class TextStream:
    """Holds back an incomplete character, and text that may be the beginning of a stop text.

    A token's text can depend on the token before it, as a leading space does. So new tokens are
    decoded after the previous ones, whose own text is then taken off. `context` precedes them all.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], context: Sequence[int]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._beginnings = {stop[:end] for stop in stops for end in range(1, len(stop))}
        self._longest = max(map(len, self._beginnings), default=0)
        self._previous, self._new = list(context), list[int]()
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Return the text that is now certain, which may be none."""
        self._new.append(token)
        text = self._new_text()
        if text.endswith("\ufffd"):
            return ""
        # A control token has no text, and would make the next one look like the first.
        self._previous, self._new = self._new if text else self._previous, []
        text = self._until_stop(self._held + text)
        starts = () if self.stopped else range(max(len(text) - self._longest, 0), len(text))
        cut = next((at for at in starts if text[at:] in self._beginnings), len(text))
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Return what is still held back."""
        return self._until_stop(self._held + self._new_text())

    def _new_text(self) -> str:
        return self._decode(self._previous + self._new)[len(self._decode(self._previous)) :]

    def _until_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = self.stopped or bool(found)
        return text[: min(found, default=len(text))]
