"""Reads test lists, which name the cases that a backend must run: a folder or glob per line."""

from __future__ import annotations

import codecs
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import filter as glob_filter
from pathlib import Path

from tflrun.errors import InputError

_LINE = re.compile(
    r"""(?P<pattern>.*?)
    (?: \s+\#.*                                     # a comment
      | \s+(?P<mark>xfail|skip|fallback(?=\s*:))    # a folder's name may end in " fallback"
        (?:\s*:|\s|$) \s*(?P<reason>.*)
    )?""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Line:
    """One line of a list. `place` is FILE:NUMBER, and `mark` is "fallback", "xfail" or "skip"."""

    place: str
    pattern: str
    mark: str | None = None
    reason: str = ""


def read_list(path: Path) -> list[Line]:
    lines = []
    for number, text in enumerate(map(str.strip, _read_text(path).splitlines()), 1):
        if text and not text.startswith("#"):
            parts = _LINE.fullmatch(text)
            assert parts is not None
            place, mark = f"{path}:{number}", parts["mark"] and parts["mark"].lower()
            if mark and not parts["reason"]:
                raise InputError(f"{place}: give a reason, as in `{parts['pattern']} {mark}: why`")
            lines.append(Line(place, parts["pattern"], mark, parts["reason"] or ""))
    if not lines:
        raise InputError(f"the list {path} names no case")
    return lines


def select(names: Sequence[str], lines: Sequence[Line]) -> tuple[dict[str, Line], list[Line]]:
    """Return the line that applies to each listed case, and the lines that match nothing.

    A marked line beats a plain one wherever it stands, and a later mark beats an earlier one.
    """
    beneath: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for folder in {name, *(parent.as_posix() for parent in Path(name).parents)}:
            beneath[folder].append(name)
    applying: dict[str, Line] = {}
    unmatched = []
    for line in lines:
        pattern = posixpath.normpath(line.pattern.replace("\\", "/"))
        folders = [pattern] if pattern in beneath else glob_filter(beneath, pattern)
        if not folders:
            unmatched.append(line)
        for name in (name for folder in folders for name in beneath[folder]):
            if line.mark or name not in applying:
                applying[name] = line
    return {name: applying[name] for name in names if name in applying}, unmatched


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the list {path}: {error.strerror}") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment in a legacy encoding is harmless, and a folder in one is reported as unmatched.
    return content.decode("utf-16" if wide else "utf-8-sig", "replace")
