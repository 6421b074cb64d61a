from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from test_models.metadata import picture
from tflrun import InputError

GREY = (np.arange(48) * 5).astype("uint8").reshape(6, 8)
RGB = np.stack([GREY] * 3, axis=-1)
SHAPE = (1, 6, 8, 3)


def saved(image, name="x.png", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(name, **options)
    return name


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_every_mode_gives_the_same_pixels(mode, taking, read):
    image = GREY.astype("uint16") * 257 if mode == "I;16" else Image.fromarray(GREY).convert(mode)
    assert_array_equal(read(taking(SHAPE, "uint8"), saved(image, "Été 1.PNG")), RGB[None])


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_is_turned_upright(mode, taking, read):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    name = saved(Image.fromarray(np.rot90(RGB)).convert(mode), "x.JPG", exif=exif, quality=100)
    assert_allclose(read(taking(SHAPE, "uint8"), name), RGB[None], atol=3)


def test_transparent_parts_become_white(taking, read, caplog):
    clear = saved(np.zeros((6, 8, 4), "uint8"))
    assert (read(taking(SHAPE, "uint8"), clear) == 255).all()
    assert "white" in caplog.text
    assert not read(taking((1, 6, 8, 4), "uint8"), clear).any()


@pytest.mark.parametrize(
    "expected",
    [RGB, RGB.transpose(2, 0, 1)[None], GREY[None, ..., None], GREY[None], GREY],
    ids=["hwc", "nchw", "grey", "nhw", "hw"],
)
def test_the_input_decides_the_axes(expected, taking, read):
    assert_array_equal(read(taking(expected.shape, "uint8"), saved(RGB)), expected, strict=True)


def test_it_is_resized_unless_the_sides_are_free(taking, read):
    name = saved(np.full((30, 20, 3), (1, 2, 3), "uint8"))
    assert_array_equal(read(taking(SHAPE, "uint8"), name), np.full(SHAPE, (1, 2, 3)))
    assert read(taking((1, 1, 1, 3), "uint8", free_axes=(1, 2)), name).shape == (1, 30, 20, 3)


def test_normalization_comes_from_the_user_or_the_metadata(taking, read):
    model, name = taking(SHAPE, about=picture("x", [5], [10])), saved(RGB)
    assert_allclose(read(model, name)[0], (RGB - 5.0) / 10, rtol=1e-6)
    assert_allclose(read(model, name, std=(255,))[0], RGB / 255, rtol=1e-6)
    with pytest.raises(InputError, match="Give --mean and --std"):
        read(taking(SHAPE), name)


def test_an_int8_input_takes_pixels_only_if_its_range_is_plainly_theirs(taking, read):
    unit = taking(SHAPE, "int8", scale=1 / 255, zero_point=-128)
    assert_array_equal(read(unit, saved(RGB))[0], RGB.astype(int) - 128)
    with pytest.raises(InputError, match="Give --mean and --std"):
        read(taking(SHAPE, "int8", scale=0.0187, zero_point=-14), saved(RGB))


def test_refusals(taking, read):
    name = saved(RGB)
    with pytest.raises(InputError, match="not the shape of a picture"):
        read(taking((1, 144)), name)
    with pytest.raises(InputError, match="--stream --batch 2"):
        read(taking((2, 6, 8, 3), "uint8"), name)
    Path(name).write_bytes(Path(name).read_bytes()[:50])
    with pytest.raises(InputError, match=r"x\.png: the picture cannot be decoded"):
        read(taking(SHAPE, "uint8"), name)


def test_a_fourth_channel_is_never_guessed(taking, read, caplog):
    model = taking((1, 6, 8, 4), "uint8")
    with pytest.raises(InputError, match=r"no alpha channel.*--alpha"):
        read(model, saved(RGB))
    for alpha in (0, 255):
        expected = np.dstack([RGB, np.full_like(GREY, alpha)])
        assert_array_equal(read(model, saved(RGB), alpha=alpha)[0], expected)
    opaque = saved(expected)
    assert not read(model, opaque, alpha=0)[..., 3].any()
    assert not caplog.text
    assert_array_equal(read(model, opaque)[0], expected)
    assert "255 everywhere" in caplog.text
    with pytest.raises(InputError, match="from 0 to 255"):
        read(model, opaque, alpha=256)


def test_resizing_keeps_the_colours_where_alpha_is_zero(taking, read):
    name = saved(np.full((30, 20, 4), (10, 20, 30, 0), "uint8"))
    expected = np.full((1, 6, 8, 4), (10, 20, 30, 0))
    assert_array_equal(read(taking((1, 6, 8, 4), "uint8"), name), expected)


def test_one_run_on_an_animation_says_that_it_took_one_frame(taking, read, caplog):
    name = saved(GREY, "x.gif", save_all=True, append_images=[Image.fromarray(~GREY)])
    assert_array_equal(read(taking(SHAPE, "uint8"), name)[0], RGB)
    assert "first of 2 frames; --stream" in caplog.text


def test_a_tiff_of_floats_is_not_clipped_to_pixels(taking, read):
    with pytest.raises(InputError, match=r"save them as \.npy"):
        read(taking(SHAPE, "uint8"), saved(GREY / np.float32(255), "x.tif"))


def test_letterbox_crop_and_bgr(taking, read):
    wide = np.zeros((4, 16, 3), "uint8")
    wide[:, 4:12] = 1, 2, 3
    name, model = saved(wide), taking((1, 8, 16, 3), "uint8")
    padded = np.pad(wide, [(2, 2), (0, 0), (0, 0)], constant_values=114)
    assert_array_equal(read(model, name, resize="letterbox")[0], padded)
    assert_array_equal(read(model, name, resize="letterbox", bgr=True)[0], padded[..., ::-1])
    assert_array_equal(read(taking((4, 8, 3), "uint8"), name, resize="crop"), wide[:, 4:12])


@pytest.mark.parametrize("how", ["letterbox", "crop"])
@pytest.mark.parametrize("shape", [(1, 900, 3), (900, 1, 3), (333, 517, 3)])
def test_any_aspect_ratio_fits(shape, how, taking, read):
    assert (read(taking(SHAPE, "uint8"), saved(np.full(shape, 7, "uint8")), resize=how) == 7).any()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["nhwc", "nchw"])
@pytest.mark.parametrize("mean", [(120.0,), (123.7, 116.3, 103.5)])
@pytest.mark.parametrize(("scale", "clips"), [(0.02, False), (0.01, True)])
def test_pixels_are_quantized_as_their_real_values(order, mean, scale, clips, taking, read, caplog):
    pixels = (np.arange(16 * 16 * 3) * 7).astype("uint8").reshape(1, 16, 16, 3)
    real = ((pixels - np.float32(mean)) / np.float32([58, 57, 60])).transpose(order)
    model = taking(real.shape, "int8", scale=scale, zero_point=-3)
    found = read(model, saved(pixels[0]), mean=mean, std=(58, 57, 60))
    assert ("clipped" in caplog.text) == clips
    assert_array_equal(found, read(model, real), strict=True)
