"""Reads class names from JSON, YAML or a Python literal, as training tools export them."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from tflrun.errors import InputError
from tflrun.postprocess.label_tables import INDEX_TITLES, NAME_TITLES, class_number, title

# Where Ultralytics, Hugging Face, Teachable Machine, COCO and others keep the names.
_KEYS = ("names", "id2label", "labels", "categories", "classes", "class_names", "class_indices")
# A bracket alone proves nothing: a vocabulary may begin with "[PAD]".
_LITERAL = re.compile(r"""\s*(\{\s*["'\d]|\[\s*(["'{\[]|\d+\s*,)|(\{\s*\}|\[\s*\])\s*\Z)""")
_YAML = re.compile(rf"^({'|'.join(_KEYS)}):(\s*$|\s+[\[{{#])", re.MULTILINE)
_BARE_YAML = re.compile(r"(---\n)?((- .*\n+){2}|.+: 0\n.+: 1$)", re.MULTILINE)  # `- cat`, `cat: 0`


class NoLabels(InputError):
    """A well-formed file that has no class names in it."""


def read_document(text: str) -> list[tuple[int | None, str]] | None:
    """Return each class's number, if it has one, and name. None means that it is plain text."""
    if _LITERAL.match(text):
        return _entries(_literal(text))
    if _YAML.search(text) or _BARE_YAML.match(text):
        return _entries(_yaml(text))
    if re.search(r"^item\s*\{", text, re.MULTILINE):
        raise InputError("it is a .pbtxt label map. Give its names one a line, from class 0")
    return None


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise InputError(f"it is not valid JSON: {error}") from error


def _yaml(text: str) -> Any:
    import yaml

    try:
        # This loader builds only strings, lists and dicts, so a class called "no" stays text.
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML: {' '.join(str(error).split())}") from error


def _entries(value: Any) -> list[tuple[int | None, str]]:
    if isinstance(value, dict):
        value = next((value[k] for k in _KEYS if isinstance(value.get(k), dict | list)), value)
    if isinstance(value, list):
        return [(_own_number(item), _name(item)) for item in value]
    if isinstance(value, dict):
        keys, values = _numbers(list(value)), _numbers(list(value.values()))
        # Keras maps names to numbers, in the order of the numbers. Its names may be digits too.
        in_order = list(range(len(value)))
        if values and (not keys or values == in_order):
            return list(zip(values, map(_name, value), strict=True))
        if keys:
            return list(zip(keys, map(_name, value.values()), strict=True))
    raise NoLabels('it holds no labels: expected a list, a map of class numbers, or a key "names"')


def _numbers(items: Sequence[Any]) -> list[int] | None:
    """Return the items as class numbers, if all of them are."""
    parsed = (class_number(str(item)) for item in items if isinstance(item, int | float | str))
    numbers = [number for number in parsed if number is not None]
    return numbers if len(numbers) == len(items) else None


def _own_number(item: Any) -> int | None:
    if isinstance(item, dict):
        item = [_field(item, INDEX_TITLES)]
    numbers = _numbers(item[:1]) if isinstance(item, list | tuple) else None
    return numbers[0] if numbers else None


def _name(item: Any) -> str:
    if isinstance(item, dict):
        item = _field(item, NAME_TITLES)
    elif isinstance(item, list | tuple) and len(item) in (1, 2):
        item = item[-1]  # ["n01440764", "tench"]
    if not isinstance(item, str | int | float):
        raise InputError('one of its entries is neither a name nor an object with a "name"')
    return str(item).strip()


def _field(record: dict[Any, Any], wanted: Sequence[str]) -> Any:
    fields = {title(str(key)): value for key, value in record.items()}
    return next((fields[word] for word in wanted if word in fields), None)
