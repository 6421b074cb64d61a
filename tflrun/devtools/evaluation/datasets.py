"""Reads labelled data for classifiers: a folder for each class, a table of files, or an .npz."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tflrun.errors import InputError
from tflrun.io.decode.arrays import Npy
from tflrun.io.decode.files import SUFFIXES, TABLE_SUFFIXES, decode
from tflrun.io.decode.reading import naming_errors
from tflrun.io.folders import expand
from tflrun.io.write.files import suffix_of
from tflrun.ir.types import Array
from tflrun.log import note

# An archive's names for its labels and its samples, in lower case and in order of preference.
_ARRAY_PAIRS = {"y": "x", "y_test": "x_test", "labels": "images", "arr_1": "arr_0"}


class Dataset(NamedTuple):
    """Labelled samples. They are `files`, or else the rows of the `arrays` in the archive `path`.

    `classes` lists each label once, with those of empty folders. With `numbered`, the labels are
    certainly class numbers, and not names made of digits.
    """

    path: str
    labels: Sequence[str]
    classes: Sequence[str]
    files: Sequence[str] = ()
    arrays: Sequence[str] = ()
    numbered: bool = False


def read_dataset(path: str, root: str | None = None) -> Dataset:
    """`root` is the folder in which a table's files are."""
    if not os.path.exists(path):
        raise InputError(f"there is no file or folder {path}")
    if not os.path.isdir(path) and suffix_of(path) in (*TABLE_SUFFIXES, ".txt"):
        from tflrun.devtools.evaluation.tables import read_file_table

        labels = read_file_table(path, root)
        return Dataset(path, list(labels.values()), sorted(set(labels.values())), list(labels))
    if root is not None:
        raise InputError("--root is for the files that a table or COCO's JSON names")
    if os.path.isdir(path):
        return _from_folders(path)
    if suffix_of(path) == ".npz":
        return _from_archive(path)
    raise InputError(
        f"{path} is not labelled data. Give a folder with a folder for each class, a .csv of files"
        " and labels, an .npz of x and y, or COCO's .json"
    )


def locate(name: str, folders: Sequence[str]) -> str:
    """Return the path of a listed file, in the first of the folders that has it."""
    for folder in folders:
        for spelling in (name, name.replace("\\", "/")):
            if os.path.isfile(path := os.path.normpath(os.path.join(folder, spelling))):
                return path
    searched = " or ".join(dict.fromkeys(os.path.normpath(folder) for folder in folders))
    raise InputError(f"there is no file {name!r} in {searched}. Give its folder with --root")


def _from_folders(path: str) -> Dataset:
    classes, loose = _entries(path)
    if not classes:
        lists = [name for name in loose if suffix_of(name) in (".csv", ".json")]
        advice = f". If {lists[0]} has the labels, give that file" if lists else ""
        raise InputError(f"{path} must hold a folder for each class{advice}")
    if samples := [name for name in loose if suffix_of(name) in SUFFIXES]:
        more = f" and {len(samples) - 1} more" if samples[1:] else ""
        note(f"skipping {samples[0]}{more} in {path}: not in the folder of a class")
    files, labels = list[str](), list[str]()
    for name in classes:
        inner, entries = _entries(folder := os.path.join(path, name))
        if any(suffix_of(entry) in SUFFIXES for entry in entries):
            files += expand(folder)
            labels += [name] * (len(files) - len(labels))
        elif inner:
            raise InputError(
                f"{folder} holds folders and no samples. Give --data the folder that has a folder"
                " for each class"
            )
        else:
            note(f"{folder} holds no samples")
    if not files:
        raise InputError(f"the folders in {path} hold no samples")
    return Dataset(path, labels, classes, files)


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """Return the names of the subfolders and of the files, without those that systems add."""
    with naming_errors(folder), os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries)
    found = [entry for entry in found if not entry[0].startswith((".", "__MACOSX", "@eaDir"))]
    return [name for name, nested in found if nested], [name for name, sub in found if not sub]


def _from_archive(path: str) -> Dataset:
    with ExitStack() as closing:
        members = decode(path, closing)
        arrays = {name: each for name, each in members.items() if name and isinstance(each, Npy)}
        with naming_errors(path):
            key, samples = _choose_arrays(arrays)
            values = _as_labels(arrays[key].read(), key)
            for name in samples:
                if arrays[name].shape[:1] != values.shape:
                    shape = list(arrays[name].shape)
                    raise InputError(
                        f"{key} has {len(values)} labels, but {name} has shape {shape}"
                    )
    labels, classes = (list(map(str, each.tolist())) for each in (values, np.unique(values)))
    return Dataset(path, labels, classes, (), samples, numbered=values.dtype.kind == "i")


def _choose_arrays(arrays: Mapping[str, Npy]) -> tuple[str, list[str]]:
    """Return the name of the labels, and those of the samples: one for each input."""
    names = {name.lower(): name for name in arrays}
    for labels, samples in _ARRAY_PAIRS.items():
        if labels in names and len(names) > 1:
            others = [name for name in arrays if name != names[labels]]
            return names[labels], [names[samples]] if samples in names else others
    found = f", but it holds {', '.join(arrays)}" if arrays else ""
    raise InputError(f"it must hold the samples as x and their labels as y{found}")


def _as_labels(array: Array, key: str) -> Array:
    """Return a class number or a name for each sample. Rows may be one-hot."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if not array.size:
        raise InputError(f"{key} is empty")
    if array.ndim == 1 and array.dtype.kind in "SU":
        return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    if array.dtype.kind in "biuf":
        if array.ndim == 2 and ((array != 0).sum(axis=1) == 1).all() and array.min() == 0:
            return np.asarray(array.argmax(axis=1), np.int64)
        if array.ndim == 1 and np.isfinite(array).all() and not (array % 1).any():
            return array.astype(np.int64)
    raise InputError(
        f"{key} is {array.dtype}{list(array.shape)}. It must hold one class for each sample: a"
        " whole number, a name or a one-hot row"
    )
