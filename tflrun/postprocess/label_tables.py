"""Reads class names from CSV with commas, semicolons, tabs or bars, with or without a header."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tflrun.errors import InputError
from tflrun.log import note

Row = list[str]

# Column titles in lower case without punctuation, in order of preference.
NAME_TITLES = (
    "displayname classname categoryname name names labelname label labels class classes category"
).split()
INDEX_TITLES = "index idx classindex labelindex classid labelid categoryid id number no".split()
_NUMBER = re.compile(r"\d{1,9}(\.\d+)?([eE]\+?0\d)?")  # NumPy's savetxt writes 3 as 3.000e+00
_IDENTIFIER = re.compile(r"n\d{8}|/[a-z]/\w+")  # of WordNet (ImageNet) or Freebase (AudioSet)
_THOUSANDS = re.compile(r"\d{3} ")  # the rest of a name such as "1,000 dollars"
_HEADER_WITHIN = 10  # rows, since a title may stand above it


def read_table(text: str) -> list[tuple[int | None, str]] | None:
    """Return each row's class number, if it has one, and name. None means that it is no table.

    A delimiter alone does not make a table, because names such as "tench, Tinca tinca" hold commas.
    It takes a header, a column of class numbers, or a column of identifiers.
    """
    for delimiter in "\t;,|":
        if delimiter not in text:
            continue
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error:
            continue
        rows = _without_empty_columns([row for row in rows if any(row)])
        if rows and len(rows[0]) > 1:
            header, body = _split_header(rows)
            if found := _entries(header, body, prose=delimiter in ",;" and f"{delimiter} " in text):
                if text.count('"') % 2 and "\n" in "".join(rows[-1]):
                    raise InputError(f"a quote is never closed, in the row of {rows[-1][0]!r}")
                return found
    return None


def class_number(cell: str) -> int | None:
    return int(float(cell)) if _NUMBER.fullmatch(cell) and float(cell).is_integer() else None


def title(cell: str) -> str:
    """Reduce a cell to the form in which column titles are listed."""
    return re.sub(r"[\W_]", "", cell.lower())


def _without_empty_columns(rows: Sequence[Row]) -> list[Row]:
    used = sorted({column for row in rows for column, cell in enumerate(row) if cell})
    if len(used) * len(rows) > 16 * sum(map(len, rows)):
        return []  # far too ragged for a table, and padding it could exhaust memory
    return [[row[column] if column < len(row) else "" for column in used] for row in rows]


def _split_header(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """Find the header by its titles, or else as the row above a column that counts from 0 or 1."""
    for at, row in enumerate(rows[:_HEADER_WITHIN]):
        body = rows[at + 1 :]
        if not body or any(class_number(cell) is not None for cell in row):
            break
        titles = [title(cell) for cell in row if cell]
        known = sum(word in NAME_TITLES or word in INDEX_TITLES for word in titles)
        full = len(titles) > 1 and all(sum(map(bool, below)) > 1 for below in body)
        if known > 1 or (known and full):
            return row, body
        if len(body) > 1 and any(map(_counts, zip(*body, strict=True))):
            note(f"taking {', '.join(filter(None, row))!r} for the header of the labels")
            return (row if row[-1] else None), body  # a row that stops short is only a title
    if rows[0] == ["", "0"]:  # how pandas heads a series with no name
        return ["", ""], rows[1:]
    return None, rows


def _entries(
    header: Row | None, body: list[Row], prose: bool
) -> list[tuple[int | None, str]] | None:
    """Pick the columns of numbers and names. With `prose`, a delimiter may be part of a name."""
    columns = list(zip(*body, strict=True))
    titles = [title(cell) for cell in header or ()]
    numeric = [at for at, column in enumerate(columns) if _mostly(map(class_number, column))]
    opaque = [
        at for at, column in enumerate(columns) if _mostly(map(_IDENTIFIER.fullmatch, column))
    ]
    indices = [at for at in _titled(INDEX_TITLES, titles) if at in numeric]
    indices += [at for at in numeric if _counts(columns[at])]
    if 0 in numeric and not header and not _mostly(map(_THOUSANDS.match, columns[1])):
        indices.insert(0, 0)
    if not (header or indices or opaque) or not body:
        return None
    others = [at for at in range(len(columns)) if at not in indices[:1] and at not in opaque]
    texts = [at for at in others if at not in numeric] or others
    names = [at for at in _titled(NAME_TITLES, titles) if at in texts][:1] or texts
    if len(names) != 1:
        if not header and (prose or not names or not all(all(columns[at]) for at in names)):
            return None  # lines such as `0,tench, Tinca tinca`
        raise InputError(
            f"cannot tell which column of {', '.join(body[0])!r} holds the names. "
            'Give the table a header that calls it "name"'
        )
    if header and any(header) and not header[-1]:
        longest = ", ".join(next(row for row in body if row[-1]))
        raise InputError(
            f"the row {longest!r} has more fields than the header. Put its name in double quotes"
        )
    return [(_number(row, indices[0]) if indices else None, row[names[0]]) for row in body]


def _number(row: Row, column: int) -> int:
    if (number := class_number(row[column])) is not None:
        return number
    raise InputError(f"the row {', '.join(filter(None, row))!r} has no class number")


def _titled(wanted: Sequence[str], titles: Sequence[str]) -> list[int]:
    return [titles.index(word) for word in wanted if word in titles]


def _mostly(parsed: Iterable[object]) -> bool:
    """Say whether more than half of a column's cells could be parsed."""
    return sum(-1 if cell is None else 1 for cell in parsed) > 0


def _counts(column: Sequence[str]) -> bool:
    """Say whether the cells are the numbers from 0 or from 1, in any order."""
    numbers = sorted(number for number in map(class_number, column) if number is not None)
    return any(numbers == list(range(first, first + len(column))) for first in (0, 1))
