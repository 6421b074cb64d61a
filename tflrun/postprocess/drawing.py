"""Draws detections and masks over the picture that they were found in."""

from __future__ import annotations

import colorsys

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tflrun.errors import InputError
from tflrun.io.fit.pictures import on_white
from tflrun.io.write.files import replacing, suffix_of
from tflrun.postprocess.detections import Detection
from tflrun.postprocess.masks import Mask
from tflrun.postprocess.postprocessor import Results

Colour = tuple[int, int, int]
_OPACITY = 140  # of a mask, out of 255
_SMALLEST_CANVAS = 384  # pixels on the longer side: captions need room
_LONGEST_CAPTION = 40
_MOST_IN_LEGEND = 8


def draw(path: str, picture: Image.Image, results: Results) -> None:
    if results.detections is None and not results.masks:
        raise InputError("there is nothing for --draw: no output is a detection or a mask")
    canvas = on_white(picture)
    if (zoom := -(-_SMALLEST_CANVAS // max(canvas.size))) > 1:
        canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom))
    pen = _Pen(canvas)
    for mask in list(results.masks.values())[:1]:
        pen.mask(mask)
    for detection in reversed(results.detections or []):  # the best on top
        pen.box(detection)
    with replacing(path) as file:
        canvas.save(file, "PNG" if suffix_of(path) == ".png" else "JPEG", quality=92)


class _Pen:
    def __init__(self, canvas: Image.Image) -> None:
        self._canvas, self._draw = canvas, ImageDraw.Draw(canvas)
        self._line = max(2, max(canvas.size) // 200)
        self._font = ImageFont.load_default(7 * self._line)
        self._caption_height = 9 * self._line

    def box(self, detection: Detection) -> None:
        corners = np.clip(detection.box, 0, 1).reshape(2, 2) * (np.array(self._canvas.size) - 1)
        left, top, right, bottom = np.sort(corners, axis=0).ravel().tolist()
        colour = _colour(detection.index)
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._line)
        text = f"{_name(detection.label, detection.index)} {detection.score:.2f}"
        self._caption(text, left, max(top - self._caption_height, 0), colour)

    def mask(self, mask: Mask) -> None:
        """Tint each class, except class 0, which is the background."""
        layer = np.zeros((*mask.classes.shape, 4), np.uint8)
        regions = [region for region in mask.regions if region.index]
        for region in regions:
            layer[mask.classes == region.index] = (*_colour(region.index), _OPACITY)
        overlay = Image.fromarray(layer).resize(self._canvas.size, Image.Resampling.BILINEAR)
        self._canvas.paste(overlay, mask=overlay)
        for row, region in enumerate(regions[:_MOST_IN_LEGEND]):
            text = f"{_name(region.label, region.index)} {region.share:.1%}"
            self._caption(text, 0, row * self._caption_height, _colour(region.index))

    def _caption(self, text: str, left: float, top: float, colour: Colour) -> None:
        width = self._draw.textlength(text, self._font) + 2 * self._line
        left = max(min(left, self._canvas.width - width), 0)
        self._draw.rectangle((left, top, left + width, top + self._caption_height), fill=colour)
        self._draw.text((left + self._line, top), text, "black", self._font)


def _name(label: str | None, index: int) -> str:
    return " ".join((label or f"class {index}").split())[:_LONGEST_CAPTION]


def _colour(index: int) -> Colour:
    """Choose a class's colour. Stepping the hue by the golden ratio keeps classes distinct."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + index * 0.618034) % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)
