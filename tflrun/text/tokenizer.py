"""One interface to SentencePiece's and Hugging Face's tokenizers."""

from __future__ import annotations

import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tflrun.errors import InputError, ModelError
from tflrun.limits import check_limit
from tflrun.model_file import ModelFile
from tflrun.text.extra import importing_extra

if TYPE_CHECKING:
    from tflrun.bundles.bundle import Bundle

# What special tokens look like: <s>, <|im_end|>, [INST].
SPECIAL_FORM = re.compile(r"(<[^<>\s]+>|\[[^\[\]<>\s]+\])")


class Tokenizer(ABC):
    start: list[int]  # what it would put before a text, for a model with no metadata to say

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return the ids of exactly this text. The name of a special token gives that token."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of tokens. An incomplete character gives U+FFFD."""

    @abstractmethod
    def id_of(self, name: str) -> int | None:
        """Return the id of the token with this name, if there is one."""

    @abstractmethod
    def name_of(self, token: int) -> str:
        """Return a token's name, which is empty if there is no such token."""

    @abstractmethod
    def is_special(self, token: int) -> bool: ...


class _HuggingFace(Tokenizer):
    def __init__(self, content: bytes) -> None:
        with importing_extra():
            import tokenizers
        loaded: Any = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        if hasattr(loaded, "compile"):  # from version 1 on
            loaded.truncation = loaded.padding = None
            loaded = loaded.compile()
            added = loaded.added_tokens
        else:
            loaded.no_truncation()
            loaded.no_padding()
            added = loaded.get_added_tokens_decoder()
        self._library = loaded
        self._special = {token for token, about in added.items() if about.special}
        self.start = [token for token in loaded.encode("a").ids[:1] if token in self._special]

    def encode(self, text: str) -> list[int]:
        return list(self._library.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._library.decode(tokens, skip_special_tokens=False))

    def id_of(self, name: str) -> int | None:
        token: int | None = self._library.token_to_id(name)
        return token

    def name_of(self, token: int) -> str:
        return self._library.id_to_token(token) or ""

    def is_special(self, token: int) -> bool:
        return token in self._special


class _SentencePiece(Tokenizer):
    def __init__(self, content: bytes) -> None:
        with importing_extra():
            import sentencepiece
        self._library: Any = sentencepiece.SentencePieceProcessor()
        self._library.load_from_serialized_proto(content)
        self._size = self._library.get_piece_size()
        self.start = [token for token in [self._library.bos_id()] if token >= 0]

    def encode(self, text: str) -> list[int]:
        """The library would spell a control token such as </s> out, so the text is cut at each."""
        tokens, done = [], 0
        for match in SPECIAL_FORM.finditer(text):
            if (token := self.id_of(match[0])) is not None and self.is_special(token):
                tokens += [*self._library.encode(text[done : match.start()]), token]
                done = match.end()
        return [*tokens, *self._library.encode(text[done:])]

    def decode(self, tokens: Sequence[int]) -> str:
        # A model's vocabulary is often padded beyond its tokenizer's.
        return str(self._library.decode([token for token in tokens if token < self._size]))

    def id_of(self, name: str) -> int | None:
        token: int = self._library.piece_to_id(name)
        return None if self._library.is_unknown(token) else token

    def name_of(self, token: int) -> str:
        return str(self._library.id_to_piece(token)) if token < self._size else ""

    def is_special(self, token: int) -> bool:
        return token < self._size and bool(self._library.is_control(token))


def tokenizer_in_file(path: str | os.PathLike[str]) -> Tokenizer:
    content = bytes(ModelFile(os.fspath(path)).content)
    is_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', content)
    problem = InputError(f"{os.fspath(path)} is not a tokenizer.json or a SentencePiece model")
    return _opened(_HuggingFace if is_json else _SentencePiece, content, problem)


def tokenizer_in_bundle(bundle: Bundle | None) -> Tokenizer | None:
    problem = ModelError("the bundle's tokenizer cannot be read")
    if bundle and (member := bundle.find("SentencePiece tokenizer")):
        return _opened(_SentencePiece, bundle.read(member), problem)
    if bundle and (member := bundle.find("Hugging Face tokenizer")):
        return _opened(_HuggingFace, _unpacked(member.content), problem)
    return None


def _unpacked(section: memoryview) -> bytes:
    size = int.from_bytes(section[:8], "little")
    check_limit("attachment_bytes", size, "the bundle's tokenizer unpacks to {} bytes")
    try:
        return zlib.decompressobj().decompress(section[8:], size + 1)
    except zlib.error as error:
        raise ModelError("the bundle is damaged: its tokenizer cannot be unpacked") from error


def _opened(
    kind: type[_HuggingFace | _SentencePiece], content: bytes, problem: InputError | ModelError
) -> Tokenizer:
    try:
        return kind(content)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries have no exception of their own
        raise type(problem)(f"{problem}: {str(error)[:200]}") from error
