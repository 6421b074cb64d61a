"""Reads the pictures, categories and boxes of an annotation file in COCO's format."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tflrun.devtools.evaluation.datasets import locate
from tflrun.errors import InputError
from tflrun.io.decode.documents import as_text, parse_literal
from tflrun.io.decode.reading import naming_errors, read_whole
from tflrun.log import warn


class Annotated(NamedTuple):
    """One picture. `id` is the annotation file's, which may be a number or a string."""

    id: int | str
    file: str
    width: float
    height: float


class Annotations(NamedTuple):
    """`categories` maps ids to names. `boxes` are as pycocotools takes them.

    A box's `image_id` is its picture's position in `pictures`, which are sorted by id.
    """

    pictures: Sequence[Annotated]
    categories: Mapping[int, str]
    boxes: Sequence[dict[str, Any]]

    @property
    def files(self) -> list[str]:
        return [picture.file for picture in self.pictures]


def read_annotations(path: str, root: str | None) -> Annotations:
    """`root` is the folder of the pictures. Without it, the usual places are searched."""
    with naming_errors(path), open(path, "rb") as file:
        content = parse_literal(as_text(read_whole(file)))
        keys = ("images", "annotations", "categories")
        if not (isinstance(content, dict) and all(isinstance(content.get(k), list) for k in keys)):
            raise InputError("COCO's annotations must have lists of " + ", ".join(keys))
        with _reading("categories"):
            categories = {int(each["id"]): str(each["name"]) for each in content["categories"]}
        with _reading("images"):
            pictures = _pictures(content["images"], [root] if root else _usual_folders(path))
        with _reading("annotations"):
            boxes = _boxes(content["annotations"], pictures, categories)
    return Annotations(pictures, dict(sorted(categories.items())), boxes)


def _usual_folders(path: str) -> list[str]:
    """List where labelling tools put the pictures, and COCO those of instances_val2017.json."""
    folder, name = os.path.split(os.path.splitext(path)[0])
    split = name.rpartition("_")[2]
    places = ("", "images", "data", split, f"../{split}", f"../images/{split}", "../images")
    return list(filter(os.path.isdir, (os.path.join(folder or ".", place) for place in places)))


def _pictures(entries: Sequence[Any], folders: Sequence[str]) -> list[Annotated]:
    pictures = []
    for entry in entries:
        width, height = float(entry["width"]), float(entry["height"])
        if not (0 < width < math.inf and 0 < height < math.inf):
            raise InputError(f"the width and height of {entry['file_name']} must be above 0")
        pictures.append(Annotated(entry["id"], locate(entry["file_name"], folders), width, height))
    if min(len({p.id for p in pictures}), len({p.file for p in pictures})) < len(pictures):
        raise InputError("two of its images have the same id or file")
    return sorted(pictures, key=lambda picture: picture.id)


def _boxes(
    entries: Sequence[Any], pictures: Sequence[Annotated], categories: Mapping[int, str]
) -> list[dict[str, Any]]:
    positions, boxes = {picture.id: at for at, picture in enumerate(pictures)}, []
    for number, entry in enumerate(entries, 1):
        left, top, width, height = box = list(map(float, entry["bbox"]))
        if entry["image_id"] not in positions or int(entry["category_id"]) not in categories:
            raise InputError(f"annotation {number} has an image or a category that is not listed")
        if not (math.isfinite(left + top + width + height) and min(width, height) >= 0):
            raise InputError(f"annotation {number}: {box} is not a left, top, width and height")
        boxes.append(
            {
                "id": number,
                "image_id": positions[entry["image_id"]],
                "category_id": int(entry["category_id"]),
                "bbox": box,
                "area": float(entry.get("area") or width * height),
                "iscrowd": int(entry.get("iscrowd") or 0),
            }
        )
    if all(box["iscrowd"] for box in boxes):
        raise InputError("it has no boxes to find")
    if zeros := [box for box, entry in zip(boxes, entries, strict=True) if entry.get("id") == 0]:
        # The id stays 0, so that the figures are those which pycocotools gives for this file.
        zeros[0]["id"] = 0
        warn("pycocotools never counts the annotation with id 0 as found: number them from 1")
    return boxes


@contextmanager
def _reading(key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"one of its {key} has no {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"its {key} are not in COCO's format ({error})") from error
