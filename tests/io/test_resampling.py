"""The native resampler gives the bytes that Pillow gives."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tflrun.io.fit import resizing

SIZES = [
    ((500, 375), (224, 224)),
    ((1920, 1080), (96, 96)),
    ((32, 32), (224, 299)),
    ((640, 480), (640, 100)),
    ((300, 1), (7, 3)),
    ((4, 9), (3, 1)),
    ((12, 12), (1, 1)),
    ((20, 2500), (10, 10)),
    ((3000, 1500), (64, 64)),
    ((333, 500), (224, 224)),
]


def both_ways(monkeypatch, pixels, size, how):
    image = Image.fromarray(pixels)
    for threshold in (0, 1 << 60):
        monkeypatch.setattr(resizing, "_LEAST_NATIVE_PIXELS", threshold)
        yield resizing.resized(image, size, resizing.window_of(image.size, size, how))


@pytest.mark.parametrize("how", ["stretch", "letterbox", "crop"])
def test_any_sizes_give_the_same_bytes(how, monkeypatch):
    rng = np.random.default_rng(0)
    for (width, height), size in [*SIZES, *rng.integers(1, 200, (150, 2, 2)).tolist()]:
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        pixels[: height // 3] = 255
        assert_array_equal(*both_ways(monkeypatch, pixels, tuple(size), how))


def test_a_photo_is_not_left_to_pillow(monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", pytest.fail)
    made = resizing.resized(Image.new("RGB", (500, 375), (1, 2, 3)), (224, 224), None)
    assert made.tobytes() == b"\1\2\3" * 224 * 224
