"""Resizes a picture to an input by stretching, letterboxing or cropping."""

from __future__ import annotations

from PIL import Image

from tflrun.io.fit.source import Window

_PADDING = 114  # the grey that YOLO models are trained with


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


def resized(image: Image.Image, size: tuple[int, int], window: Window | None) -> Image.Image:
    """Resample a window of the image bilinearly. What lies outside the image becomes grey."""
    if window is None:
        return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)
    seen = window.clipped()
    box = (
        seen.left * image.width,
        seen.top * image.height,
        seen.right * image.width,
        seen.bottom * image.height,
    )
    left, top, right, bottom = window.picture_in(size)
    inner = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, box)
    canvas = Image.new(image.mode, size, (_PADDING,) * len(image.mode))
    canvas.paste(inner, (left, top))
    return canvas
