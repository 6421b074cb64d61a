"""Pictures, decoded by Pillow, turned upright and resized to an input."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tflrun.errors import InputError
from tflrun.io.conversion import from_pixels
from tflrun.io.source import Origin, Source, check_size
from tflrun.io.target import Target
from tflrun.ir.types import Array

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")


class Picture(Source):
    """A still picture, an animation or a TIFF's pages. As a stream, each frame is a sample.

    `image` is the first frame, upright and with 8 bits a channel.
    """

    def __init__(self, file: IO[bytes]) -> None:
        with _decoding():
            self._opened = opened = Image.open(file, formats=_FORMATS)
            # A JPEG's further images are previews and gain maps, which cameras add.
            count = 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1)
            # An animated PNG may begin with a still that is not part of the animation.
            self._frames = range(count > 1 and bool(opened.info.get("default_image")), count)
        self.is_series = len(self._frames) > 1
        self.image = self._decode(0)

    def read(self, target: Target) -> Array:
        if self.is_series:
            message = f"took the first of {len(self._frames)} frames; --stream runs on every frame"
            target.note(message, logging.WARNING, once_for="frames")
        return _fitted(self.image, target)

    def count(self, target: Target) -> int:
        return len(self._frames)

    def sample_bytes(self, target: Target) -> int:
        """With free sides, the input's declared size is far below the picture's."""
        return max(target.nbytes, 4 * self.image.width * self.image.height)

    def origin(self, target: Target, sample: int) -> Origin:
        return Origin(frame=sample if self.is_series else None)

    def stacks(self, target: Target, size: int) -> Iterator[list[Array]]:
        """Stacks are lists, since pages may differ in size."""
        stack: list[Array] = []
        try:
            for frame in range(len(self._frames)):
                stack.append(_fitted(self._decode(frame) if frame else self.image, target))
                if len(stack) == size:
                    yield stack
                    stack = []
        except InputError:
            if stack:
                yield stack
            raise
        if stack:
            yield stack

    def _decode(self, frame: int) -> Image.Image:
        with _decoding():
            self._opened.seek(self._frames[frame])
            check_size(4 * self._opened.width * self._opened.height)
            if self._opened.format == "TIFF" and self._opened.mode in ("F", "I"):
                raise InputError("its values are not 8- or 16-bit pixels: save them as .npy")
            return _eight_bit(ImageOps.exif_transpose(self._opened))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is not a picture in one of: {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders have no common error
        raise InputError(f"the picture cannot be decoded ({error})") from error


def _fitted(image: Image.Image, target: Target) -> Array:
    """One frame in the input's shape and type."""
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
    # A free side keeps the picture's own.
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
    """The grey or colour image, and then the alpha channel if the input takes one."""
    alpha = target.reading.alpha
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
            target.note(message, logging.WARNING)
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


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
        return Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
