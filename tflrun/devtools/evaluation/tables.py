"""Reads a table of files and their labels, with or without a header."""

from __future__ import annotations

import csv
import io
import os
from collections import Counter
from collections.abc import Sequence

from tflrun.devtools.evaluation.datasets import locate
from tflrun.errors import InputError
from tflrun.io.decode.documents import as_text
from tflrun.io.decode.files import SUFFIXES
from tflrun.io.decode.reading import naming_errors, read_whole
from tflrun.log import note
from tflrun.postprocess.label_tables import title

# Titles of the column of labels, in order of preference.
_TITLES = "label labels class classes category classname labelname target y classid labelid".split()
_Row = tuple[int, list[str]]  # a line's number, and its cells


def read_file_table(path: str, root: str | None) -> dict[str, str]:
    """Map each file's path to its label. Without `root`, files are beside the table, or here."""
    folders = [root] if root is not None else [os.path.dirname(path), os.curdir]
    labels: dict[str, str] = {}
    with naming_errors(path), open(path, "rb") as file:
        above, rows = _split(as_text(read_whole(file)))
        files, column = _columns(above, [cells for _, cells in rows])
        for line, cells in rows:
            with naming_errors(f"line {line}"):
                if not (cells[files] and cells[column]):
                    raise InputError("it needs both a file and a label")
                earlier = labels.setdefault(locate(cells[files], folders), cells[column])
                if earlier != cells[column]:
                    raise InputError(f"{cells[files]} already has the label {earlier!r}")
    if repeats := len(rows) - len(labels):
        note(f"{path}: each file counts once, though {repeats} of the lines repeat one")
    return labels


def _split(text: str) -> tuple[list[str], list[_Row]]:
    """Return the header, which may be empty, and the rows from the first that names a file."""
    for delimiter in "\t;,| ":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"line {reader.line_num} is not a row of a table ({error})") from error
        rows = [row for row in rows if any(row[1])]
        listing = [at for at, (_, cells) in enumerate(rows) if _names_a_file(cells)]
        if listing and 2 * len(listing) >= len(rows) - listing[0]:
            first, width = listing[0], max(len(cells) for _, cells in rows)
            rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
            return rows[first - 1][1] if first else [], rows[first:]
    raise InputError("its rows must each have a file and a label, such as cats/1.jpg,cat")


def _names_a_file(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(map(_is_file, cells))


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Return the positions of the files and of the labels."""
    counts = Counter(at for cells in rows for at, cell in enumerate(cells) if _is_file(cell))
    ((files, _),) = counts.most_common(1)
    others = [at for at in range(len(rows[0])) if at != files and any(row[at] for row in rows)]
    titled = [at for word in _TITLES for at in others if header and title(header[at]) == word]
    if not titled and header and others[1:] and not header[others[0]]:
        others = others[1:]  # pandas numbers its rows in a column with no title
    if not titled and others[1:]:
        raise InputError(
            'cannot tell which column holds the labels: give it the header "label". A label with a'
            " comma in it needs double quotes"
        )
    return files, (titled or others)[0]
