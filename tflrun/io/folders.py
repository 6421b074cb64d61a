"""Lists the files that a folder or a wildcard stands for."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence

from tflrun.errors import InputError
from tflrun.io.decode import files
from tflrun.log import note


def expand(path: str) -> list[str]:
    """List a folder's input files, or those that a wildcard matches. Any other path stays."""
    if os.path.isdir(path):
        entries = [entry for entry in os.listdir(path) if not entry.startswith(".")]
        taken = _inputs_among(entries)
        if others := sorted(set(entries) - set(taken)):
            more = f" and {len(others) - 1} more" if others[1:] else ""
            note(f"skipping {others[0]}{more} in {path}: not of the kinds that are read there")
        paths = [os.path.join(path, entry) for entry in taken]
    elif not (os.path.exists(path) or files.is_literal(path)) and re.search(r"[*?[]", path):
        paths = [match for match in glob.glob(path, recursive=True) if not os.path.isdir(match)]
    else:
        return [path]
    if not paths:
        raise InputError(f"{path}: there are no input files ({', '.join(files.SUFFIXES)})")
    return sorted(paths, key=_natural_order)


def _inputs_among(names: Sequence[str]) -> list[str]:
    """Choose the inputs. Labels, notes and original recordings often lie beside them."""

    def ending(*suffixes: str) -> list[str]:
        return [name for name in names if name.lower().endswith(suffixes)]

    if found := ending(".npy", ".npz", *files.PICTURE_SUFFIXES, *files.RAW_SUFFIXES):
        return found + ending(".wav")
    return (
        ending(*files.SOUND_SUFFIXES)
        or ending(*files.VIDEO_SUFFIXES)
        or ending(*files.TABLE_SUFFIXES)
        or ending(*files.JSON_SUFFIXES)
        or ending(".txt")
    )


def _natural_order(path: str) -> tuple[list[int | str], str]:
    """Return a sort key by which frame2 comes before frame10."""
    parts = re.split(r"(\d+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
