"""Turns text, or the messages of a conversation, into the tokens of a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from tflrun.errors import InputError
from tflrun.text.jinja import JinjaTemplate
from tflrun.text.metadata import Metadata, Phrase
from tflrun.text.tokenizer import SPECIAL_FORM, Tokenizer

# A noncharacter. Text is encoded in separate pieces on either side of it.
_CUT = "\ufdd0"


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, metadata: Metadata, template: JinjaTemplate | None
    ) -> None:
        self._tokenizer, self._metadata, self._template = tokenizer, metadata, template
        described = metadata.start or metadata.stops
        self._start = ids_of(metadata.start, tokenizer) if described else tokenizer.start
        affixes = (affix for pair in metadata.roles.values() for affix in pair)
        self._markup = " ".join([metadata.template, *affixes])

    @property
    def has_template(self) -> bool:
        return bool(self._template or self._metadata.roles)

    def raw(self, text: str) -> list[int]:
        """Encode text after the start token, unless it begins with that, as templates may."""
        tokens = [token for piece in text.split(_CUT) for token in self._tokenizer.encode(piece)]
        return tokens if tokens[: len(self._start)] == self._start else self._start + tokens

    def conversation(self, messages: Sequence[Message]) -> list[int]:
        """Encode messages, of which the last is the user's, and the opening of an answer."""
        messages = [
            Message(role, content if role == "assistant" else self._escaped(content))
            for role, content in messages
        ]
        if not self._template:
            return self.raw(self._with_affixes(messages))
        stop = min(self._metadata.stops, key=len, default="")
        variables = {
            "messages": [message._asdict() for message in messages],
            "add_generation_prompt": True,
            "tools": None,  # templates test these with `is none`, which an undefined name fails
            "documents": None,
            "bos_token": self._name(self._metadata.start),
            "eos_token": self._name(stop),
        }
        return self.raw(self._template.render(variables))

    def _with_affixes(self, messages: list[Message]) -> str:
        roles = self._metadata.roles
        if messages[0].role == "system" and "system" not in roles:
            system, first, *rest = messages
            messages = [Message("user", f"{system.content}\n\n{first.content}"), *rest]
        turns = [content.join(roles.get(role, ("", ""))) for role, content in messages]
        return "".join(turns) + roles.get("assistant", ("", ""))[0]

    def _escaped(self, text: str) -> str:
        """Cut the names of special tokens in two, so that quoting one does not end the turn."""

        def is_reserved(name: str) -> bool:
            token = self._tokenizer.id_of(name)
            return token is not None and (self._tokenizer.is_special(token) or name in self._markup)

        return SPECIAL_FORM.sub(
            lambda name: name[0][0] + _CUT + name[0][1:] if is_reserved(name[0]) else name[0], text
        )

    def _name(self, phrase: Phrase) -> str:
        return phrase if isinstance(phrase, str) else "".join(map(self._tokenizer.name_of, phrase))


def ids_of(phrase: Phrase, tokenizer: Tokenizer | None) -> list[int]:
    if not isinstance(phrase, str):
        return list(phrase)
    if not (phrase and tokenizer):
        return []
    token = tokenizer.id_of(phrase)
    return tokenizer.encode(phrase) if token is None else [token]


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError:  # Python keeps undecodable bytes as lone surrogates
        raise InputError(f"{what} is not valid UTF-8") from None
