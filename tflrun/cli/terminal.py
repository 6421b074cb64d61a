"""Prints results on standard output, and everything else on standard error.

Text may come from a downloaded model, so it is never markup, and control characters are escaped.
"""

from __future__ import annotations

import math
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TextIO

import numpy as np

from tflrun.log import Level, listening, warn

_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
_GAP = "  "
_LONGEST_WORD = 20  # a longer word may be broken to make a table fit


def printable(text: object) -> str:
    """Escape control characters, and those that change the direction of text."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: object = "", style: str | None = None) -> None:
    """Print one line of results. `style` is bold, dim, red, green, yellow or cyan."""
    _write(_styled(printable(text), style, sys.stdout), sys.stdout)


def stream_text(text: str) -> None:
    """Print part of a generated text at once. A terminal gets its control characters as escapes."""
    if sys.stdout.isatty():
        text = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: printable(found[0]), text)
    _write(text, sys.stdout, end="")
    sys.stdout.flush()


def complain(message: str, kind: str = "error") -> None:
    """Print an error, warning or note.

    Further lines are indented, so that a name with a line break cannot pose as another message.
    """
    lines = "\n  ".join(map(printable, message.split("\n")))
    style = {"note": "cyan", "warning": "yellow", "debug": "dim"}.get(kind, "red")
    _write(f"{_styled(kind + ':', style, sys.stderr)} {lines}", sys.stderr)


def table(
    rows: Sequence[Sequence[object]],
    header: Sequence[str] = (),
    right: Sequence[int] = (),
    indent: int = 0,
    summary: bool = False,
) -> None:
    """Print aligned columns. Those in `right` align right; the others wrap to fit a terminal.

    A `summary` is for people wherever it goes, so it wraps in a pipe too, and only between words.
    """
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    if summary or sys.stdout.isatty():
        room = _terminal_width() - indent
        if not _shrink(widths, cells, right, room, room if summary else _LONGEST_WORD):
            _unaligned(cells, bool(header), indent, room)
            return
    for number, row in enumerate(cells):
        wrapped = [_wrap(cell, width) for cell, width in zip(row, widths, strict=True)]
        for line in range(max(map(len, wrapped))):
            parts = [
                _pad(lines[line] if line < len(lines) else "", widths[column], column in right)
                for column, lines in enumerate(wrapped)
            ]
            say(
                (" " * indent + _GAP.join(parts)).rstrip(), "dim" if header and not number else None
            )


def paragraph(text: str, style: str | None = None, indent: int = 0) -> None:
    """Print a sentence of a summary, wrapped as its tables are."""
    for line in _wrap(printable(text), _terminal_width() - indent):
        say(" " * indent + line, style)


def emit_json(value: Any) -> None:
    """Print one line of strict JSON. The value may hold records, arrays and paths."""
    print(to_json(value))


def to_json(value: Any) -> str:
    import json

    return json.dumps(_plain(value), allow_nan=False)


@contextmanager
def showing_notes() -> Iterator[None]:
    """Print notes and warnings, Python's too, on standard error, each distinct message once."""
    shown: set[str] = set()

    def show(message: str, level: Level) -> None:
        if message not in shown:
            shown.add(message)
            complain(message, level)

    with listening(show), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield


def _write(line: str, stream: TextIO, end: str = "\n") -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # One write, so that two threads' lines cannot mix.
    stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + end)


def _styled(text: str, style: str | None, stream: TextIO) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not stream.isatty()
    return text if plain or style is None else f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def _terminal_width() -> int:
    import shutil

    return shutil.get_terminal_size().columns


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    import unicodedata

    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _pad(text: str, width: int, right: bool) -> str:
    space = " " * (width - _width(text))
    return space + text if right else text + space


def _shrink(
    widths: list[int],
    cells: Sequence[Sequence[str]],
    fixed: Sequence[int],
    room: int,
    unbroken: int,
) -> bool:
    """Narrow `widths` in place, widest first. Return whether the columns now fit."""
    words = [" ".join(column).split() for column in zip(*cells, strict=True)]
    least = [min(max(map(_width, column), default=0), unbroken) for column in words]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room:
        flexible = [c for c, width in enumerate(widths) if c not in fixed and width > least[c]]
        if not flexible:
            return False
        widths[max(flexible, key=widths.__getitem__)] -= 1
    return True


def _unaligned(cells: Sequence[Sequence[str]], has_header: bool, indent: int, room: int) -> None:
    """Print each row as a paragraph, for a terminal with no room for columns."""
    for number, row in enumerate(cells):
        lines = _wrap(_GAP.join(filter(None, row)), max(room - len(_GAP), 1))
        for later, line in enumerate(lines):
            say(
                " " * indent + _GAP * bool(later) + line,
                "dim" if has_header and not number else None,
            )


def _wrap(text: str, width: int) -> list[str]:
    if _width(text) <= width:
        return [text]
    import textwrap

    columns = max(width * len(text) // _width(text), 1)
    return textwrap.wrap(text, columns, break_on_hyphens=False) or [""]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        listed = value.tolist()
        ready = value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(value).all())
        return listed if ready else _plain(listed)
    if isinstance(value, float) and not math.isfinite(value):
        return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, "NaN")  # JSON has none
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, os.PathLike | np.dtype):
        return str(value)
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "_asdict"):  # a NamedTuple
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
