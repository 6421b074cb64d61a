"""Matches the labels in the data to a model's classes."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from tflrun.errors import InputError
from tflrun.log import note, warn

_WORDNET_ID = re.compile(r"n\d{8}")
_ID = re.compile(r"\An?\d+[-_. ]+(?=\D)")  # as in 001.Albatross or n02085620-Chihuahua
_SEPARATORS = r"[-\s_.,:/'\N{RIGHT SINGLE QUOTATION MARK}()]+"
_NUMBER = re.compile(r"-?\d{1,9}(\.0*)?", re.ASCII)
_MOST_NAMED = 10


class Classes(NamedTuple):
    """A model's classes. `total` is None if its outputs do not tell, and `names` may be empty."""

    total: int | None
    names: Mapping[int, str]


class Matching(NamedTuple):
    """`offset` is added to labels that are class numbers. `skip` allows labels with no class."""

    offset: int | None = None
    skip: bool = False


class Named(Protocol):
    name: str
    classes: Classes


def share_names(models: Sequence[Named]) -> None:
    """Give a model without names those of another with as many classes: converting drops them."""
    for one in (each for each in models if not each.classes.names):
        for other in models:
            if other.classes.names and other.classes.total == one.classes.total:
                note(f"{one.name} does not name its classes, so it takes those of {other.name}")
                one.classes = other.classes
                break


def folded(name: str) -> str:
    """Drop case, separators and the differences between Unicode's ways to write one letter."""
    name = unicodedata.normalize("NFKC", name).casefold()
    parts = re.split(rf"(?<=\d){_SEPARATORS}(?=\d)", name)  # 1.5 is not 15
    return ".".join(re.sub(_SEPARATORS, "", part) for part in parts) or name


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label))


def match_labels(
    labels: Sequence[str], classes: Classes, matching: Matching, numbered: bool = False
) -> dict[str, int]:
    """Map each label to its class: by name, as a class number, or by its alphabetical position."""
    # If the classes are named with digits, such as "5" for a banknote, so are the labels.
    digits_are_names = any(map(is_number, classes.names.values()))
    numbered = numbered or matching.offset is not None or not digits_are_names
    numbers = [label for label in labels if numbered and is_number(label)]
    found = by_name(set(labels) - set(numbers), classes.names)
    for label in numbers:
        index = int(float(label)) + (matching.offset or 0)
        if 0 <= index < (classes.total or index + 1):
            found[label] = index
    if not found and not numbers:
        found = _by_order(labels, classes)
    elif len(numbers) == len(labels) == classes.total and matching.offset is None:
        in_keras_order = sorted(labels) == sorted(labels, key=float)
        if not (in_keras_order or classes.names):
            note("the labels are taken as class numbers, though Keras would put 10 before 2")
    check_matched([label for label in labels if label not in found], classes, matching, found)
    return found


def by_name(labels: Iterable[str], names: Mapping[int, str]) -> dict[str, int]:
    """Match exactly, else whatever the case and separators, else by a synonym or without an id."""
    exact, spelled, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for index, name in names.items():
        exact[name].add(index)
        spelled[folded(name)].add(index)
        plain = _WORDNET_ID.sub("", name)
        for synonym in (plain, *plain.split(","), *_WORDNET_ID.findall(name)):
            synonyms[folded(synonym)].add(index)
    found: dict[str, int] = {}
    for label in sorted(labels):
        whole, bare = folded(label), folded(_ID.sub("", label))
        matches = sorted(exact[label] or spelled[whole] or synonyms[whole] or synonyms[bare])
        if matches[1:]:
            listed = " and ".join(f"{at} ({names[at]!r})" for at in matches[:_MOST_NAMED])
            raise InputError(
                f"the label {label!r} matches classes {listed}. Rename it to the class's whole"
                " name or number"
            )
        if matches:
            found[label] = matches[0]
    return found


def check_matched(
    unmatched: Sequence[str], classes: Classes, matching: Matching, found: Mapping[str, int]
) -> None:
    """Refuse labels that match no class, or warn of them if they may be skipped."""
    if not unmatched:
        return
    listed = ", ".join(_with_suggestion(label, classes) for label in unmatched[:_MOST_NAMED])
    if unmatched[_MOST_NAMED:]:
        listed += f" and {len(unmatched) - _MOST_NAMED} more"
    if matching.skip and found:
        warn(f"leaving out the labels that match no class: {listed}")
        return
    if all(map(is_number, unmatched)) and classes.total:
        advice = f"The classes are 0 to {classes.total - 1}: shift the labels with --label-offset"
    elif classes.names:
        advice = "Rename it, or give the model's classes other names with --labels"
    else:
        count = f" {classes.total}" if classes.total else ""
        advice = f"The model does not name its{count} classes: list them in order with --labels"
    skipping = ". --skip-unmatched leaves such labels out" if found else ""
    raise InputError(f"no class matches {listed}.\n{advice}{skipping}")


def _by_order(labels: Sequence[str], classes: Classes) -> dict[str, int]:
    """Number the labels as training does. ImageNet models may have a background class first."""
    spare = (classes.total or 0) - len(labels)
    is_imagenet = all(map(_WORDNET_ID.fullmatch, labels))
    if not (spare in (0, 1) if is_imagenet else spare == 0 and not classes.names):
        return {}
    note(
        f"the labels are taken in alphabetical order as classes {spare} to"
        f" {len(labels) - 1 + spare}, as Keras and torchvision number them. --labels sets the order"
    )
    return {label: index for index, label in enumerate(sorted(labels), spare)}


def _with_suggestion(label: str, classes: Classes) -> str:
    from difflib import get_close_matches

    names = {folded(name): name for name in classes.names.values()}
    close = get_close_matches(folded(label), names, 1, 0.7)
    return f"{label!r} (is it {names[close[0]]!r}?)" if close else repr(label)
