"""Reads class names from JSON, YAML, a Python literal or a .pbtxt label map."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tflrun.errors import InputError
from tflrun.io.decode.documents import parse_literal, parse_yaml
from tflrun.log import note
from tflrun.postprocess.label_tables import INDEX_TITLES, NAME_TITLES, class_number, title

# Where Ultralytics, Hugging Face, Teachable Machine, COCO and others keep the names.
_KEYS = ("names", "id2label", "labels", "categories", "classes", "class_names", "class_indices")
# A bracket alone proves nothing: a vocabulary may begin with "[PAD]".
_LITERAL = re.compile(r"""\s*(\{\s*["'\d]|\[\s*(["'{\[]|\d+\s*,)|(\{\s*\}|\[\s*\])\s*\Z)""")
_YAML = re.compile(rf"^({'|'.join(_KEYS)}):(\s*$|\s+[\[{{#])", re.MULTILINE)
_BARE_YAML = re.compile(r"(---\n)?((- .*\n+){2}|.+: 0\n.+: 1$)", re.MULTILINE)  # `- cat`, `cat: 0`
_BACKGROUND = ("background", "none_of_the_above")
_ITEM = re.compile(r"(?:^|(?<=\}))[ \t]*item *:?\s*\{", re.MULTILINE)
_FIELD = re.compile(r"""\b(\w+) *: *("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\d{1,9}\b)""")


class NoLabels(InputError):
    """A well-formed file that has no class names in it."""


def read_document(text: str) -> list[tuple[int | None, str]] | None:
    """Return each class's number, if it has one, and name. None means that it is plain text."""
    if _LITERAL.match(text):
        return _entries(parse_literal(text))
    if _YAML.search(text) or _BARE_YAML.match(text):
        return _entries(parse_yaml(text))
    return _label_map(text) if _ITEM.search(text) else None


def _label_map(text: str) -> list[tuple[int | None, str]]:
    """Read a .pbtxt label map of TensorFlow's object detection API.

    Its ids start at 1, since 0 is the background. The converted model's classes start at 0.
    """
    entries: list[tuple[int, str]] = []
    for item in _ITEM.split(re.sub(r"(?m)^\s*#.*", "", text))[1:]:
        fields: dict[str, str] = {}
        for key, value in _FIELD.findall(item):
            fields.setdefault(key, value)  # an item's keypoints have ids too
        name = fields.get("display_name") or fields.get("name", "")
        if not (fields.get("id", "").isdecimal() and name.startswith(("'", '"'))):
            raise InputError(f"item {len(entries) + 1} of the label map needs an id and a name")
        entries.append((int(fields["id"]), str(parse_literal(name))))
    if dict(entries).get(0, "background").strip("_").lower() not in _BACKGROUND:
        return list(entries)  # this map numbers its classes from 0
    note("class 0 is the label map's id 1, as in TensorFlow's object detection API")
    return [(number - 1, name) for number, name in entries if number]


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
