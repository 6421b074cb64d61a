"""Bundles: .litertlm and .task files, which hold models beside their tokenizers and metadata."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tflrun.errors import InputError
from tflrun.model_file import ModelFile, Source

if TYPE_CHECKING:
    from tflrun.bundles.bundle import Bundle


def open_model(source: Source) -> ModelFile:
    """Open a .tflite file, a bundle's main model, or the model that `FILE:MEMBER` names."""
    file, bundle, member = open_source(source)
    return bundle.open(bundle.model(member)) if bundle else file


def open_source(source: Source) -> tuple[ModelFile, Bundle | None, str | None]:
    """Return a source's whole file, its bundle if it is one, and the member that it names."""
    path, member = _split(source)
    file, bundle = ModelFile(path), None
    if bytes(file.content[4:8]) != b"TFL3":  # a plain model imports no reader of bundles
        from tflrun.bundles.bundle import read_bundle

        bundle = read_bundle(file, os.fspath(path) if isinstance(path, str | os.PathLike) else "")
    if member is not None and not bundle:
        raise InputError(f"{path!s} is not a bundle of models, so it has no member {member!r}")
    return file, bundle, member


def _split(source: Source) -> tuple[Source, str | None]:
    """Split `FILE:MEMBER`. The file's own name may have colons, as a drive on Windows does."""
    if isinstance(source, str | os.PathLike) and not os.path.isfile(source):
        path = os.fsdecode(source)
        for colon in reversed([at for at, letter in enumerate(path) if letter == ":"]):
            if os.path.isfile(path[:colon]):
                return path[:colon], path[colon + 1 :]
    return source, None
