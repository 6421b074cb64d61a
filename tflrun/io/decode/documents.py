"""Turns bytes into text, and parses JSON, Python literals and YAML."""

from __future__ import annotations

import ast
import codecs
import json
import re
from typing import Any

from tflrun.errors import InputError


def as_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Lines then end in \\n."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError("it is not a text file")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")  # DOS ends a file with Ctrl-Z


def parse_literal(text: str) -> Any:
    """Parse JSON, or a value as Python prints it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise InputError(f"it is not valid JSON: {error}") from error


def parse_yaml(text: str) -> Any:
    import yaml

    try:
        # This loader builds only strings, lists and dicts, so a class called "no" stays text.
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML: {' '.join(str(error).split())}") from error
