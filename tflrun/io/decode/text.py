"""Reads values from text: tables of numbers, lines of prose, and JSON."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.documents import parse_literal
from tflrun.ir.types import Array
from tflrun.log import note, warn

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_COMMENT = re.compile(r"^#( .*)?$", re.MULTILINE)  # without the space it may be a cell: #DIV/0!
_BOOLEANS = {"true": "1", "false": "0"}
_Row = tuple[int, list[str]]  # a line's number, and its cells


class Values:
    """Numbers or strings that were written as text. Numbers are int64 if all are whole."""

    def __init__(self, array: Array) -> None:
        self.array = array


class Text:
    """A text file. The input decides whether it is prose or a table."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_json(text: str, lines: bool = False) -> dict[str, Values]:
    """Read an object's members by name, or else one value under the empty name.

    With `lines`, each line is an element of a list. A list of objects gives a list for each key.
    """
    value = _json_lines(text) if lines else parse_literal(text)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        if any(item.keys() != value[0].keys() for item in value):
            raise InputError("its objects do not all have the same keys")
        value = {key: [item[key] for item in value] for key in value[0]}
    members = value if isinstance(value, dict) and value else {"": value}
    return {str(key): Values(_array(member)) for key, member in members.items()}


def read_table(text: str) -> Array:
    """Read rows of numbers. Skip titles and a header above them, and columns with no number."""
    rows = _rows(text)
    numeric = {at for _, cells in rows for at, cell in enumerate(cells) if _NUMBER.fullmatch(cell)}
    first = next((at for at, (_, cells) in enumerate(rows) if _is_data(cells, numeric)), None)
    if first is None:
        raise InputError("it holds no row of numbers")
    above, rows = rows[:first], rows[first:]
    header = above[-1][1] if above else []
    if above:
        note(f"the numbers begin on line {rows[0][0]}, under {', '.join(filter(None, header))!r}")
    columns = sorted({at for _, cells in rows for at, cell in enumerate(cells) if cell})
    if prose := [_column_name(at, header) for at in columns if at not in numeric]:
        note(f"leaving out what holds no numbers: {', '.join(prose)}")
        columns = [at for at in columns if at in numeric]
    if header[:1] == [""] and columns[0] == 0 and columns[1:]:
        note("leaving out the first column: with no name, it numbers the rows")
        columns = columns[1:]
    cells = [[_cell(row, column, header) for column in columns] for row in rows]
    if not above and rows[1:] and columns[2:] and cells[0] == list(map(str, range(len(columns)))):
        warn("the first row is 0, 1, 2 and so on: if that is a header, remove it")
    return _numbers([cell for row in cells for cell in row]).reshape(len(rows), -1)


def _rows(text: str) -> list[_Row]:
    """Split the lines into cells, at the delimiter of the last line that has a digit."""
    text = _COMMENT.sub("", text)
    last = next((line.strip() for line in reversed(text.split("\n")) if re.search(r"\d", line)), "")
    delimiter = next((each for each in "\t;|," if each in last), " ")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_cleaned(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not a row of a table ({error})") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _cleaned(cell: str) -> str:
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    return _BOOLEANS.get(cell.lower(), cell)


def _is_data(cells: Sequence[str], numeric: Container[int]) -> bool:
    """Say whether a row has numbers in half its `numeric` columns. pandas' `,0,1,2` is a header."""
    if cells == ["", *map(str, range(len(cells) - 1))]:
        return False
    found = [_NUMBER.fullmatch(cell) for at, cell in enumerate(cells) if cell and at in numeric]
    return any(found) and 2 * found.count(None) <= len(found)


def _cell(row: _Row, column: int, header: Sequence[str]) -> str:
    line, cells = row
    cell = cells[column] if column < len(cells) else ""
    if not _NUMBER.fullmatch(cell):
        found = f"holds {cell[:40]!r}, which is not a plain number" if cell else "is empty"
        raise InputError(f"line {line}, {_column_name(column, header)} {found}")
    return cell


def _column_name(column: int, header: Sequence[str]) -> str:
    name = f" ({header[column]})" if any(header[column : column + 1]) else ""
    return f"column {column + 1}{name}"


def _numbers(cells: list[str]) -> Array:
    if commas := [cell for cell in cells if "," in cell]:
        if all(map(_MAYBE_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells):
            raise InputError(
                f"the comma in {commas[0]!r} may mark decimals or thousands: save the numbers"
                " with decimal points and no other marks"
            )
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        return np.array(list(map(int, cells)), np.int64)
    except (ValueError, OverflowError):
        return np.array(list(map(float, cells)))


def _json_lines(text: str) -> list[Any]:
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            values += [parse_literal(line)] if line.strip() else []
        except InputError as error:
            raise InputError(f"line {number}: {error}") from error
    return values


def _array(value: Any) -> Array:
    """Convert nested lists. Strings stay Python's, so that none is padded to the longest."""
    try:
        array = np.array(value, object)
    except ValueError as error:
        raise InputError("its lists are not nested evenly") from error
    kinds = set(map(type, array.reshape(-1)))
    if kinds == {str}:
        return array
    if kinds & {list, tuple}:
        raise InputError("its lists differ in length or depth, so they are not an array")
    for item in array.reshape(-1):
        if not isinstance(item, int | float):
            raise InputError(f"it holds {repr(item)[:40]} where a number should be")
    try:
        return array.astype(np.float64 if float in kinds else np.int64)
    except OverflowError as error:
        raise InputError("it holds an integer that needs over 64 bits") from error
