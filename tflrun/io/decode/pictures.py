"""Decodes pictures with Pillow, upright and with 8 bits a channel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tflrun.errors import InputError
from tflrun.io.decode.reading import check_size

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")


class Picture:
    """A still picture, an animation or the pages of a TIFF. `first` is its first frame."""

    def __init__(self, file: IO[bytes]) -> None:
        with _decoding():
            self._opened = opened = Image.open(file, formats=_FORMATS)
            # A JPEG's further images are previews and gain maps, which cameras add.
            count = 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1)
            # An animated PNG may begin with a still that is not part of the animation.
            self._frames = range(count > 1 and bool(opened.info.get("default_image")), count)
        self.frame_count = len(self._frames)
        self.first = self._decode(0)

    def frames(self) -> Iterator[Image.Image]:
        yield self.first
        yield from map(self._decode, range(1, self.frame_count))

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
    except Exception as error:  # Pillow's decoders have no common exception
        raise InputError(f"the picture cannot be decoded ({error})") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
        return Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
