"""Draws detections, keypoints and masks over the picture that they were found in."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tflrun.errors import InputError
from tflrun.io.fit.pictures import on_white
from tflrun.postprocess.boxes import BODY_PARTS, Detection, Keypoint, Pose
from tflrun.postprocess.masks import Mask
from tflrun.postprocess.postprocessor import Results

Colour = tuple[int, int, int]
_OPACITY = 140  # of a mask, out of 255
_SMALLEST_CANVAS = 384  # pixels on the longer side: captions need room
_LONGEST_CAPTION = 40
_MOST_IN_LEGEND = 8
_FAINTEST_KEYPOINT = 0.2  # a model places every keypoint, even one that is out of sight
# Chains of BODY_PARTS: the face, the arms, the legs, and the two sides.
_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))

_font = cache(ImageFont.load_default)


def drawn(picture: Image.Image | None, results: Results) -> Image.Image:
    """Return a copy of the picture with the results on it."""
    if picture is None:
        raise InputError("--draw needs a picture or a video as the input, to draw over")
    if results.detections is None and not (results.masks or results.keypoints):
        raise InputError("there is nothing for --draw: no output is a detection, a pose or a mask")
    canvas = on_white(picture) if picture.mode == "RGBA" else picture.convert("RGB")
    if (zoom := -(-_SMALLEST_CANVAS // max(canvas.size))) > 1:
        canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom))
    pen = _Pen(canvas)
    for mask in list(results.masks.values())[:1]:
        pen.mask(mask)
    pen.keypoints(results.keypoints or (), _colour(0))
    for detection in reversed(results.detections or []):  # the best on top
        pen.box(detection)
    return canvas


class _Pen:
    def __init__(self, canvas: Image.Image) -> None:
        self._canvas, self._draw = canvas, ImageDraw.Draw(canvas)
        self._line = max(2, max(canvas.size) // 200)
        self._font = _font(7 * self._line)
        self._caption_height = 9 * self._line

    def box(self, detection: Detection) -> None:
        corners = np.clip(detection.box, 0, 1).reshape(2, 2) * (np.array(self._canvas.size) - 1)
        left, top, right, bottom = np.sort(corners, axis=0).ravel().tolist()
        colour = _colour(detection.index)
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._line)
        if isinstance(detection, Pose):
            self.keypoints(detection.keypoints, colour)
        text = f"{_name(detection.label, detection.index)}: {detection.score:.2f}"
        self._caption(text, left, max(top - self._caption_height, 0), colour)

    def keypoints(self, keypoints: Sequence[Keypoint], colour: Colour) -> None:
        """Mark the keypoints that are in sight, and join those of a body."""
        seen = {
            number: (x * self._canvas.width, y * self._canvas.height)
            for number, (x, y, score) in enumerate(keypoints)
            if score >= _FAINTEST_KEYPOINT and 0 <= x <= 1 and 0 <= y <= 1
        }
        for chain in _LIMBS if len(keypoints) == len(BODY_PARTS) else ():
            for first, second in pairwise(chain):
                if first in seen and second in seen:
                    self._draw.line([seen[first], seen[second]], colour, self._line)
        radius = 1.5 * self._line
        for x, y in seen.values():
            self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), "white", "black")

    def mask(self, mask: Mask) -> None:
        """Tint each class, except class 0, which is the background."""
        layer = np.zeros((*mask.classes.shape, 4), np.uint8)
        regions = [region for region in mask.regions if region.index]
        for region in regions:
            layer[mask.classes == region.index] = (*_colour(region.index), _OPACITY)
        edges = np.multiply(mask.window or (0, 0, 1, 1), self._canvas.size * 2)
        left, top, right, bottom = map(round, edges.tolist())
        size = max(right - left, 1), max(bottom - top, 1)
        overlay = Image.fromarray(layer).resize(size, Image.Resampling.BILINEAR)
        self._canvas.paste(overlay, (left, top), overlay)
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
