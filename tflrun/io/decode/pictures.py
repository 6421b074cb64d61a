"""Decodes pictures with Pillow, upright and with 8 bits a channel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tflrun.errors import InputError
from tflrun.io.decode.reading import check_size

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


class Frame(NamedTuple):
    """`size` is the frame's own, and `image` may be smaller. A video's frame has times too."""

    image: Image.Image
    size: tuple[int, int]
    time: float | None = None
    end: float | None = None


class Picture:
    """A still picture, an animation or the pages of a TIFF. `size` is that of the first."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        with _decoding():
            self._opened = opened = Image.open(file, formats=_FORMATS)
            # A JPEG's further images are previews and gain maps, which cameras add.
            count = 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1)
            # An animated PNG may begin with a still that is not part of the animation.
            self._frames = range(count > 1 and bool(opened.info.get("default_image")), count)
        self.frame_count, self.size = len(self._frames), opened.size

    def frames(self, least: tuple[int, int] | None = None) -> Iterator[Frame]:
        """Decode each frame. A JPEG is reduced by 2, 4 or 8 if it still has the size `least`."""
        for number in self._frames:
            with _decoding():
                frame = self._decode(number, least)
            yield frame

    def unreduced(self) -> Image.Image:
        """Decode the first frame again, at its full size."""
        return next(Picture(self._file).frames()).image

    def _decode(self, number: int, least: tuple[int, int] | None) -> Frame:
        image: Image.Image = self._opened
        if len(self._frames) > 1 or number:
            image.seek(number)
        check_size(4 * image.width * image.height)
        if image.format == "TIFF" and image.mode in ("F", "I"):
            raise InputError("its values are not 8- or 16-bit pixels: save them as .npy")
        if image.format not in ("JPEG", "MPO"):
            image = ImageOps.exif_transpose(image)  # a copy, which the next frame leaves alone
            return Frame(_eight_bit(image), image.size)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        order = -1 if orientation in _SIDEWAYS else 1
        width, height = image.size[::order]
        if least:
            image.draft(None, least if order == 1 else (least[1], least[0]))
        image.load()
        upright = image if orientation == 1 else ImageOps.exif_transpose(image)
        return Frame(_eight_bit(upright), (width, height))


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
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)
