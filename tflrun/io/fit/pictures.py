"""Fits pictures to an input: their channels, then their size, then their pixel values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image

from tflrun.errors import InputError
from tflrun.io.decode.pictures import Picture
from tflrun.io.fit.source import Origin, Source
from tflrun.io.fit.target import Target
from tflrun.io.fit.values import from_pixels
from tflrun.ir.types import Array


class PictureSource(Source):
    """As a stream, each frame is a sample."""

    def __init__(self, name: str, target: Target, picture: Picture) -> None:
        super().__init__(name, target)
        self.picture, self.is_series = picture, picture.frame_count > 1

    def read(self) -> Array:
        if self.is_series:
            message = f"took the first of {self.count()} frames; --stream runs on every frame"
            self.target.note(message, "warning", key="frames")
        return _fit_frame(self.picture.first, self.target)

    def chunks(self, size: int) -> Iterator[list[Array]]:
        chunk: list[Array] = []
        try:
            for frame in self.picture.frames():
                chunk.append(_fit_frame(frame, self.target))
                if len(chunk) == size:
                    yield chunk
                    chunk = []
        except InputError:
            if chunk:  # the frames before a damaged one still run
                yield chunk
            raise
        if chunk:
            yield chunk

    def count(self) -> int:
        return self.picture.frame_count

    def sample_bytes(self) -> int:
        # An input with free sides declares a size far below the picture's.
        return max(self.target.nbytes, 4 * self.picture.first.width * self.picture.first.height)

    def origin(self, sample: int) -> Origin:
        return Origin(frame=sample if self.is_series else None)


def _fit_frame(image: Image.Image, target: Target) -> Array:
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
    # Along a free axis, the picture keeps its own size.
    width, height = (
        n if n > 0 else own for n, own in zip((extents["w"], extents["h"]), image.size, strict=True)
    )
    # Resizing an RGBA image as a whole would blacken its colours wherever alpha is 0.
    layers = _layers(image, extents.get("c", 1), target)
    resized = [layer.resize((width, height), Image.Resampling.BILINEAR) for layer in layers]
    pixels = np.dstack([np.asarray(layer) for layer in resized])[None]
    if "ch" in axes:
        pixels = pixels.transpose(0, 3, 1, 2)
    pixels = pixels if "c" in axes else pixels[..., 0]
    return from_pixels(pixels if "n" in axes else pixels[0], target)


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
    colour = image.convert("L" if channels == 1 else "RGB")
    if channels == 4:
        return [colour, Image.new("L", image.size, alpha)]
    if alpha is not None:
        target.note("--alpha does not apply, since it has no fourth channel")
    return [colour]


def on_white(image: Image.Image) -> Image.Image:
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
