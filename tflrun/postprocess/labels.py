"""Reads lists of class names, as editors, spreadsheets and model zoos save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tflrun.atomic import StrPath
from tflrun.errors import InputError
from tflrun.io.decode.documents import as_text
from tflrun.io.decode.reading import naming_errors, read_up_to
from tflrun.limits import check_limit, limit
from tflrun.postprocess.label_documents import NoLabels, read_document
from tflrun.postprocess.label_tables import INDEX_TITLES, NAME_TITLES, read_table, title

_NUMBERED = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|[.)]\s+|\s+- |\s+)(.+)", re.DOTALL)
_HEADER = re.compile(f"({'|'.join(INDEX_TITLES)})?({'|'.join(NAME_TITLES)})")
_EMPTY_FIELDS = re.compile(r'(?<=")[,;\t]""(?=[,;\t]|$)')  # after a quoted name
_PREAMBLE = re.compile(r"\A(((#|//) +\S.*|sep=.)\n+)+")  # comments, or Excel's choice of delimiter
_FENCED = re.compile(r"\A```\w*\n(.*\n)```\s*\Z", re.DOTALL)  # pasted from Markdown


@dataclass(frozen=True)
class Labels:
    """The names in a file, in order, and by class number if the file numbers them.

    `alternative` is a second way to read the file, used if the model has exactly that many classes:
    a first line such as "label" is usually a header, but may be a class.
    """

    origin: str
    lines: tuple[str, ...]
    numbers: dict[int, str] | None = None
    alternative: tuple[str, ...] = ()

    def by_class(self, classes: int | None = None) -> dict[int, str]:
        """Map class numbers to names. Raise if the list is not for `classes` classes.

        A list that is one line short or long would misname every class.
        """
        if self.numbers:
            if classes is None or max(self.numbers) < classes:
                return self.numbers
            if sorted(self.numbers) == list(range(1, classes + 1)):
                return {number - 1: name for number, name in self.numbers.items()}
        # The lines are used whole, since names such as "5 dollars" only look numbered.
        if classes in (None, len(self.lines)):
            return dict(enumerate(self.lines))
        if self.alternative and not self.numbers and classes == len(self.alternative):
            return dict(enumerate(self.alternative))
        # Some lists end in a remark, after an empty line.
        if classes and self.lines[classes : classes + 1] == ("",) and all(self.lines[:classes]):
            return dict(enumerate(self.lines[:classes]))
        count = max(self.numbers) + 1 if self.numbers else len(self.lines)
        advice = {
            -1: 'If the model has a class such as "background", add a line for it',
            1: 'If the list begins with a title or with "background", remove that line',
        }.get(count - (classes or 0), "Give the list that this model was trained with")
        raise InputError(f"{self.origin} names {count} classes, but there are {classes}. {advice}")

    def fits(self, classes: int) -> bool:
        try:
            return bool(self.by_class(classes))
        except InputError:
            return False


def read_labels(path: StrPath) -> Labels:
    with naming_errors(str(path)), open(path, "rb") as file:
        content = read_up_to(file, limit("attachment_bytes") + 1)
        check_limit("attachment_bytes", len(content), "it has {} bytes or more", InputError)
        return parse_labels(content, str(path))


def parse_labels(content: bytes, origin: str, documents_only: bool = False) -> Labels:
    """Read a document, a table or plain lines, whichever the content is."""
    text = _PREAMBLE.sub("", _FENCED.sub(r"\1", as_text(content)))
    entries = read_document(text)
    if entries is None and not documents_only:
        entries = read_table(text)
        labels = _from_lines(text, origin) if entries is None else _from_entries(entries, origin)
    else:
        labels = _from_entries(entries or (), origin)
    if not any(labels.lines):
        raise NoLabels("it holds no labels")
    return labels


def _from_entries(entries: Sequence[tuple[int | None, str]], origin: str) -> Labels:
    numbers: dict[int, str] = {}
    for number, name in entries:
        if number is not None and numbers.setdefault(number, name) != name:
            raise InputError(f"class {number} is both {numbers[number]!r} and {name!r}")
    if numbers and (missing := [name for number, name in entries if number is None]):
        raise InputError(f"{missing[0]!r} has no class number")
    names = [numbers[n] for n in sorted(numbers)] or [name for _, name in entries]
    return Labels(origin, tuple(names), numbers or None)


def _from_lines(text: str, origin: str) -> Labels:
    lines = [_EMPTY_FIELDS.sub("", line.strip()) for line in text.rstrip().split("\n")]
    lines = _without_padding(lines)
    names = tuple(map(_unquoted, lines))
    if len(lines) == 1 and len(row := _fields(lines[0])) > 1:
        return Labels(origin, tuple(row), alternative=names)
    headed = len(lines) > 1 and bool(_HEADER.fullmatch(title(lines[0])))
    matches = [_NUMBERED.fullmatch(line) for line in lines[headed:] if line]
    numbers = {int(match[1]): _unquoted(match[2]) for match in matches if match}
    numbered = len(numbers) == len(matches)
    return Labels(origin, names[headed:], numbers if numbered else None, names if headed else ())


def _without_padding(lines: list[str]) -> list[str]:
    """Drop the delimiters that empty columns leave around each name, and stray trailing commas.

    A line of punctuation alone is kept, since it may be a class of a text recognizer.
    """
    for delimiter in ",;":
        if all(line.startswith(delimiter) for line in lines if line):
            lines = [line.lstrip(f"{delimiter} ") for line in lines]
        if len(lines) > 1 and all(line.endswith(delimiter) for line in lines[:-1] if line):
            lines = [line.rstrip(f"{delimiter} ") for line in lines]
    while len(lines) > 1 and not lines[-1]:
        lines.pop()
    return [line.rstrip(", ") if any(map(str.isalnum, line)) else line for line in lines]


def _fields(line: str) -> list[str]:
    try:
        return [field.strip() for field in next(csv.reader([line], skipinitialspace=True))]
    except csv.Error:
        return [line]


def _unquoted(name: str) -> str:
    """Remove the quotes that spreadsheets or Python put around a name."""
    if re.fullmatch(r"'[^']+'", name):
        return name[1:-1]
    quoted = len(name) > 1 and name[0] == name[-1] == '"' and len(fields := _fields(name)) == 1
    return fields[0] if quoted else name
