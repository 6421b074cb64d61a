"""Lists of class names, as editors, spreadsheets and model zoos save them."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import dataclass
from pathlib import Path

from tflrun.data.source import blaming, read_up_to
from tflrun.errors import InputError
from tflrun.limits import check_limit, limit

_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|[.)]\s+|\s+)(.+)", re.DOTALL)


@dataclass(frozen=True)
class Labels:
    """One name a line. `numbers` are there if every line begins with one of its own."""

    origin: str
    lines: tuple[str, ...]
    numbers: dict[int, str] | None = None

    def by_class(self, classes: int | None = None) -> dict[int, str]:
        """With `classes`, the list must be for just that many: one off would misname them all."""
        if self.numbers:
            if classes is None or max(self.numbers) < classes:
                return self.numbers
            if sorted(self.numbers) == list(range(1, classes + 1)):
                return {number - 1: name for number, name in self.numbers.items()}
        # Names such as "5 dollars" only looked numbered.
        if classes in (None, len(self.lines)):
            return dict(enumerate(self.lines))
        # Some lists end in a remark, after an empty line.
        if classes and self.lines[classes : classes + 1] == ("",) and all(self.lines[:classes]):
            return dict(enumerate(self.lines[:classes]))
        count = max(self.numbers) + 1 if self.numbers else len(self.lines)
        advice = {
            -1: 'If the model has a class such as "background", add a line for it',
            1: 'If the list begins with a title or with "background", remove that line',
        }.get(count - (classes or 0), "Give the list that this model was trained with")
        raise InputError(f"{self.origin} names {count} classes, but there are {classes}. {advice}")


def read_labels(path: Path) -> Labels:
    with blaming(str(path)), open(path, "rb") as file:
        content = read_up_to(file, limit("attachment_bytes") + 1)
        check_limit("attachment_bytes", len(content), "it has {} bytes or more", InputError)
        return parse_labels(content, str(path))


def parse_labels(content: bytes, origin: str) -> Labels:
    text = _decode(content)
    lines = _from_json(text) or [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    if not any(lines):
        raise InputError("it holds no labels")
    if "\0" in text:
        raise InputError("it is not a text file")
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    numbers = {int(match[1]): _unquoted(match[2]) for match in matches if match}
    numbered = len(numbers) == len(matches)
    return Labels(origin, tuple(map(_unquoted, lines)), numbers if numbered else None)


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _from_json(text: str) -> list[str] | None:
    """A list of names, or an object from numbers to names."""
    try:
        value = json.loads(text) if text.lstrip()[:1] in "[{" else None
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict) and all(key.isdecimal() for key in value):
        return [f"{key} {name}" for key, name in value.items()]
    return list(map(str, value)) if isinstance(value, list) else None


def _unquoted(name: str) -> str:
    """Spreadsheets quote a name that holds a comma."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', name)
    return quoted[1].replace('""', '"') if quoted else name
