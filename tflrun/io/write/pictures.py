"""Writes drawn pictures: one alone, or a stream's into a folder."""

from __future__ import annotations

import os

from PIL import Image

from tflrun.atomic import StrPath
from tflrun.errors import InputError
from tflrun.io.fit.source import Origin
from tflrun.io.write.files import naming_write_errors, replacing, suffix_of


def write_picture(path: StrPath, picture: Image.Image) -> None:
    with replacing(path) as file:
        picture.save(file, "PNG" if suffix_of(path) == ".png" else "JPEG", quality=92)


class PictureFolder:
    """Holds a JPEG for each sample, named after its file and frame."""

    def __init__(self, path: str) -> None:
        self._path, self._stem, self._stems = path, "", set[str]()
        with naming_write_errors(path):
            os.makedirs(path, exist_ok=True)

    def add(self, picture: Image.Image, origin: Origin) -> None:
        folder, name = os.path.split(origin.file or "frame")
        if origin.file and os.path.samefile(folder or ".", self._path):
            raise InputError(f"--draw would write among the inputs in {self._path}: name another")
        stem = os.path.splitext(name)[0]
        if not origin.frame:  # a new file, whose name another may have had
            self._stem, number = stem, 1
            while self._stem.lower() in self._stems:
                self._stem = f"{stem} ({(number := number + 1)})"
            self._stems.add(self._stem.lower())
        frame = "" if origin.frame is None else f"-{origin.frame:06}"
        write_picture(os.path.join(self._path, f"{self._stem}{frame}.jpg"), picture)

    def close(self) -> None:
        """Each picture is complete as soon as it is added."""
