"""Turns text into the ids of a vocabulary that the model's metadata carries."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping

import numpy as np

from tflrun.errors import ModelError
from tflrun.io.fit.target import Target
from tflrun.ir.types import Array

# BERT takes each mark of punctuation and each Chinese character as a word.
_CHINESE = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_BERT_WORD = re.compile(rf"[^\W_{_CHINESE}]+|\S")
_LONGEST_WORD = 100  # characters; BERT splits no longer one


def read_vocabulary(text: str, numbered: bool) -> dict[str, int]:
    """Read a token on each line. With `numbered`, its id may follow it."""
    lines = text.removesuffix("\n").split("\n")
    pairs = [line.rpartition(" ") for line in lines if line]
    if numbered and all(token and re.fullmatch("[0-9]{1,9}", id) for token, _, id in pairs):
        return {token: int(id) for token, _, id in pairs}
    return {token: number for number, token in enumerate(lines)}


def tokenized(texts: Array, target: Target) -> Array:
    """Replace each text by a row of the input's length, cut or padded."""
    assert target.vocabulary and target.metadata and target.metadata.tokenizer
    ids, delimiter = target.vocabulary(), target.metadata.tokenizer.delimiter
    if delimiter is None:
        rows = [[*_word_pieces(text, ids), ids.get("[SEP]", 0)] for text in texts.flat]
    else:
        rows = [list(_words(text, delimiter, ids)) for text in texts.flat]
    length = (target.port.shape_signature or (-1,))[-1]
    length = max(map(len, rows)) if length < 0 else length
    array = np.full((len(rows), length), 0 if delimiter is None else ids.get("<PAD>", 0))
    # BERT's other two inputs mark the tokens that count, and the sentence that each belongs to.
    role = target.metadata.name.lower() if delimiter is None else ""
    for padded, row in zip(array, rows, strict=True):
        if len(row) > length:
            target.note(f"cut a longer text to its first {length} tokens", "warning")
            row = row[:length] if delimiter is not None else [*row[: length - 1], row[-1]]
        padded[: len(row)] = 1 if "mask" in role else 0 if re.search("segment|type", role) else row
    return array.reshape(*texts.shape, length)


def _words(text: str, delimiter: str, ids: Mapping[str, int]) -> Iterator[int]:
    """Look up each word as written, and else in lower case, which most vocabularies are in."""
    text = unicodedata.normalize("NFC", text)  # a separate accent would split its word
    try:
        gaps = [match.span() for match in re.finditer(delimiter, text)]
    except re.error as error:
        raise ModelError(f"the model's tokenizer has a bad pattern: {error}") from error
    if "<START>" in ids:
        yield ids["<START>"]
    start = 0
    for end, following in [*gaps, (len(text), 0)]:
        if word := text[start:end]:
            yield ids.get(word, ids.get(word.lower(), ids.get("<UNKNOWN>", 0)))
        start = following


def _word_pieces(text: str, ids: Mapping[str, int]) -> Iterator[int]:
    """Split each word into the longest pieces that the vocabulary has, as uncased BERT does."""
    letters = unicodedata.normalize("NFD", text.lower())
    plain = "".join(c for c in letters if unicodedata.category(c) not in ("Mn", "Cf"))
    yield ids.get("[CLS]", 0)
    for word in _BERT_WORD.findall(plain):
        pieces, prefix = [], ""
        while 0 < len(word) <= _LONGEST_WORD:
            end = next((n for n in range(len(word), 0, -1) if prefix + word[:n] in ids), 0)
            if not end:
                break
            pieces.append(ids[prefix + word[:end]])
            word, prefix = word[end:], "##"
        yield from [ids.get("[UNK]", 0)] if word else pieces
