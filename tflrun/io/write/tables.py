"""Formats rows as CSV that a spreadsheet opens correctly."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from tflrun.errors import InputError

# A spreadsheet would run the first as a formula, and turn the others into numbers, dates or truths.
_CHANGED = re.compile(
    r"[-=+@\t\r].*|\s+[-=+@].*|(?!(0|[1-9]\d{0,14})\Z)\d[-\d.,:/%e+ ]*|true|false", re.I | re.S
)


class CsvTable:
    """Its first lines begin with the header, and with the mark by which Excel knows UTF-8."""

    def __init__(self) -> None:
        self._header: list[str] | None = None

    def lines(self, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
        """Format the rows. The first call's `columns` become the header."""
        text = io.StringIO()
        writer = csv.writer(text)
        if self._header is None:
            self._header = list(columns)
            text.write(codecs.BOM_UTF8.decode())
            writer.writerow(map(_cell, columns))
        elif not set(columns) <= set(self._header):
            raise InputError("the outputs grow past the table's columns: write a .jsonl file")
        writer.writerows([_cell(row.get(name)) for name in self._header] for row in rows)
        return text.getvalue()


def _cell(value: object) -> object:
    """Keep text as text. A spreadsheet does not interpret a cell that starts with an apostrophe."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return f"'{value}" if isinstance(value, str) and _CHANGED.fullmatch(value) else value
