"""Fits pictures to an input: their channels, then their size, then their pixel values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from tflrun.errors import InputError
from tflrun.io.decode.pictures import Frame, Picture
from tflrun.io.fit.resizing import resized, window_of
from tflrun.io.fit.source import Origin, Source, Window, in_groups
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_pixels
from tflrun.ir.types import Array

if TYPE_CHECKING:
    from tflrun.io.decode.videos import Video


class PictureSource(Source):
    """As a stream, each frame is a sample."""

    def __init__(self, name: str, target: Target, picture: Picture | Video) -> None:
        super().__init__(name, target)
        self._picture, self.is_series = picture, picture.frame_count != 1

    def read(self) -> Array:
        if self.is_series:
            message = f"took the first of {self.count() or 'its'} frames; --stream runs on each one"
            self.target.note(message, "warning", key="frames")
        return next(self.chunks(1))[0]

    def chunks(self, size: int) -> Iterator[list[Array]]:
        for group in in_groups(fitted_frames(self._picture, self.target), size):
            self.origins = [origin for origin, _ in group]
            yield [from_pixels(pixels, self.target) for _, pixels in group]

    def count(self) -> int | None:
        return self._picture.frame_count

    def sample_bytes(self) -> int:
        # An input with free sides declares a size far below the picture's.
        return max(self.target.nbytes, 4 * math.prod(self._picture.size))


def fitted_frames(
    picture: Picture | Video, target: Target, file: str | None = None
) -> Iterator[tuple[Origin, Array]]:
    """Yield each frame's pixels as bytes, in the input's shape."""
    width, height = _sides(target)
    least = (width, height) if min(width, height) > 0 else None
    for number, frame in enumerate(picture.frames(least)):
        pixels, window = _fit_frame(frame, width, height, target)
        place = None if picture.frame_count == 1 else number
        kept = _at_full_size(picture, frame) if target.options.keep_pictures else None
        yield Origin(file, place, frame.time, frame.end, window, kept), pixels


def _at_full_size(picture: Picture | Video, frame: Frame) -> Image.Image:
    reduced = frame.image.size != frame.size
    return picture.unreduced() if reduced and isinstance(picture, Picture) else frame.image


def _sides(target: Target) -> tuple[int, int]:
    """Return the input's width and height, with -1 for a free one. Raise if it is no picture."""
    axes = target.picture_axes
    if not target.port.has_rank:
        raise InputError(f"{target}, of unknown rank. Give its shape, such as --shape 1,224,224,3")
    if axes is None:
        raise InputError(f"{target}, which is not the shape of a picture. Give it an array")
    extents = dict(zip(axes, target.port.shape_signature, strict=True))
    if extents.get("n", 1) > 1:
        raise InputError(
            f"{target}, which takes {extents['n']} pictures at once."
            f" Add --stream --batch {extents['n']}"
        )
    return extents["w"], extents["h"]


def _fit_frame(
    frame: Frame, width: int, height: int, target: Target
) -> tuple[Array, Window | None]:
    axes, options, preset = target.picture_axes or "", target.options, target.preset
    # Along a free axis, the picture keeps its own size.
    size = width if width > 0 else frame.size[0], height if height > 0 else frame.size[1]
    how = options.resize or (preset.resize if preset else "stretch")
    if (window := window_of(frame.size, size, how)) and preset and not options.resize:
        target.note(f"using --resize {how}, as for {preset.family}")
    # Resizing an RGBA image as a whole would blacken its colours wherever alpha is 0.
    channels = target.port.shape[axes.index("c")] if "c" in axes else 1
    colour, *alpha = (
        resized(layer, size, window) for layer in _layers(frame.image, channels, target)
    )
    colour = np.ascontiguousarray(colour[..., ::-1]) if options.bgr else colour
    pixels = (np.dstack([colour, *alpha]) if alpha else colour)[None]
    if "ch" in axes:
        pixels = pixels.transpose(0, 3, 1, 2)
    pixels = pixels if "c" in axes else pixels[..., 0]
    return pixels if "n" in axes else pixels[0], window


def _layers(image: Image.Image, channels: int, target: Target) -> list[Image.Image]:
    """Return the grey or colour image, and then the alpha channel if the input takes one."""
    alpha = target.options.alpha
    transparent = image.mode == "RGBA" and np.asarray(image.getchannel("A")).min() < 255
    if channels == 4 and alpha is None:
        remedy = "--alpha 255 if it means opacity, or --alpha 0 if it is an earlier mask"
        if image.mode != "RGBA":
            raise InputError(
                f"{target}, with four channels, but the picture has no alpha channel to fill the"
                f" fourth. Give its value: {remedy}"
            )
        if not transparent:
            message = f"the fourth channel is the picture's alpha, 255 everywhere. Give {remedy}"
            target.note(message, "warning")
        return [image.convert("RGB"), image.getchannel("A")]
    if transparent:
        target.note("put white behind the picture's transparent parts")
        image = on_white(image)
    mode = "L" if channels == 1 else "RGB"
    colour = image if image.mode == mode else image.convert(mode)
    if channels == 4:
        return [colour, Image.new("L", image.size, alpha)]
    if alpha is not None:
        target.note("--alpha does not apply, since it has no fourth channel")
    return [colour]


def on_white(image: Image.Image) -> Image.Image:
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
