"""Writes drawn pictures."""

from __future__ import annotations

from PIL import Image

from tflrun.atomic import StrPath
from tflrun.io.write.files import replacing, suffix_of


def write_picture(path: StrPath, picture: Image.Image) -> None:
    with replacing(path) as file:
        picture.save(file, "PNG" if suffix_of(path) == ".png" else "JPEG", quality=92)
