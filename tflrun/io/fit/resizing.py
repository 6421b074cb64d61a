"""Resizes a picture to an input by stretching, letterboxing or cropping."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from tflrun.errors import BackendError
from tflrun.io.fit.pixel_address import pixel_address
from tflrun.io.fit.source import Window
from tflrun.ir.types import Array
from tflrun.log import note

if TYPE_CHECKING:
    from tflrun.backends.cpu.runtime.resampling import Box, Resampler

_PADDING = 114  # the grey that YOLO models are trained with
_LEAST_NATIVE_PIXELS = 1 << 15  # Pillow is as quick on a smaller picture


def window_of(picture: tuple[int, int], size: tuple[int, int], how: str) -> Window | None:
    """Return the part of a picture that an input of this size sees, or None for exactly all."""
    (width, height), (wanted_width, wanted_height) = picture, size
    if how == "stretch" or width * wanted_height == height * wanted_width:
        return None
    scale = (min if how == "letterbox" else max)(wanted_width / width, wanted_height / height)
    scaled_width, scaled_height = (max(round(side * scale), 1) for side in picture)
    # The margins are whole pixels of the input, so the picture's edges stay sharp.
    left, top = -((wanted_width - scaled_width) // 2), -((wanted_height - scaled_height) // 2)
    right, bottom = left + wanted_width, top + wanted_height
    return Window(
        left / scaled_width, top / scaled_height, right / scaled_width, bottom / scaled_height
    )


def resized(image: Image.Image, size: tuple[int, int], window: Window | None) -> Array:
    """Resample a window of the image bilinearly, to bytes by row, column and channel.

    What lies outside the image becomes grey.
    """
    if window is None:
        whole = (0, 0, *image.size)
        return _bytes_of(image) if image.size == size else _bilinear(image, size, whole)
    seen = window.clipped()
    box = (
        seen.left * image.width,
        seen.top * image.height,
        seen.right * image.width,
        seen.bottom * image.height,
    )
    left, top, right, bottom = window.picture_in(size)
    canvas = np.full((size[1], size[0], len(image.mode)), _PADDING, np.uint8)
    canvas[top:bottom, left:right] = _bilinear(image, (right - left, bottom - top), box)
    return canvas


def _bilinear(image: Image.Image, size: tuple[int, int], box: Box) -> Array:
    if _suits_resampler(image, size) and (resampler := _resampler()):
        with pixel_address(image) as address:
            pixels = resampler.resized(address, image.size, box, size) if address else None
        if pixels is not None:
            return pixels
    return _bytes_of(image.resize(size, Image.Resampling.BILINEAR, box))


def _bytes_of(image: Image.Image) -> Array:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def _suits_resampler(image: Image.Image, size: tuple[int, int]) -> bool:
    """Return whether the native resampler is faster than Pillow, and gives the same bytes.

    It filters along the rows first. Some versions of Pillow start with the columns where the height
    shrinks far more than the width, and that rounds differently.
    """
    width, height = image.size
    rows_first = height - size[1] <= 2 * max(width - size[0], 0) and height <= 100 * width
    is_large = width * height >= max(size[0] * size[1], _LEAST_NATIVE_PIXELS)
    return image.mode == "RGB" and rows_first and is_large


@cache
def _resampler() -> Resampler | None:
    from tflrun.backends.cpu.runtime.resampling import Resampler

    try:
        return Resampler()
    except BackendError as error:
        note(f"pictures are resized more slowly, since {error}")
        return None
