"""Each form of array gives the clean file's values, or a message with the remedy."""

import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tflrun
from tflrun import InputError
from tflrun.backends.values import storage_order

SHAPE = (1, 4, 5, 3)
CLEAN = np.arange(60, dtype="float32").reshape(SHAPE) / 8


def save_as(name, array):
    with open(name, "wb") as file:
        np.save(file, array)


FORMS = {
    "big-endian.npy": lambda name: np.save(name, CLEAN.astype(">f4")),
    "fortran.npy": lambda name: np.save(name, np.asfortranarray(CLEAN)),
    "float64.npy": lambda name: np.save(name, CLEAN.astype("float64")),
    "float16.npy": lambda name: np.save(name, CLEAN.astype("float16")),
    "no-batch.npy": lambda name: np.save(name, CLEAN[0]),
    "one-step.npy": lambda name: np.save(name, CLEAN[None]),
    "Café au lait [1].NPY": lambda name: save_as(name, CLEAN),
    "lr=0.1.npy": lambda name: np.save(name, CLEAN),
    "npy-inside.bin": lambda name: save_as(name, CLEAN),
    "named.npz": lambda name: np.savez(name, x=CLEAN),
    "misnamed.npz": lambda name: np.savez(name, image=CLEAN),
    "unnamed.npz": lambda name: np.savez_compressed(name, CLEAN),
    "with-extras.npz": lambda name: np.savez(name, label=3, x=CLEAN),
    "raw.bin": CLEAN.tofile,
    "RAW.BIN": CLEAN.tofile,
    "input.0": CLEAN.tofile,
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_gives_the_clean_values(name, taking, read):
    FORMS[name](name)
    assert_array_equal(read(taking(SHAPE), name), CLEAN, strict=True)


def test_a_conversion_is_noted_and_a_clean_file_is_not(taking, read, caplog):
    read(taking(SHAPE), CLEAN)
    assert not caplog.text
    read(taking(SHAPE), CLEAN[0].astype("float64"))
    assert "added the batch axis" in caplog.text
    assert "converted float64 to float32" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nchw_is_read_in_place(dtype, taking, read):
    stored = np.ascontiguousarray(CLEAN.transpose(0, 3, 1, 2), dtype)
    for given in (stored, stored[0]):
        array = read(taking(SHAPE), given, layout="nchw")
        assert_array_equal(array, CLEAN)
        assert [axis for axis in storage_order(array) if axis] == [3, 1, 2]


def test_raw_nchw(taking, read):
    CLEAN.transpose(0, 3, 1, 2).tofile("x.bin")
    assert_array_equal(read(taking(SHAPE), "x.bin", layout="nchw"), CLEAN)


def test_a_model_that_takes_nchw_itself_gets_it_unchanged(taking, read):
    stored = CLEAN.transpose(0, 3, 1, 2)
    assert_array_equal(read(taking(stored.shape), stored, layout="nchw"), stored)


@pytest.mark.parametrize(
    ("shape", "layout", "remedy"),
    [
        ((1, 3, 4, 5), "nhwc", "add --layout nchw"),
        ((3, 4, 5), "nhwc", "add --layout nchw"),
        (SHAPE, "nchw", "leave out --layout nchw"),
        ((7, 4, 5, 3), "nhwc", "7 samples, add --stream"),
        ((7, 3, 4, 5), "nhwc", "--stream --layout nchw"),
        ((60,), "nhwc", "Only the count"),
        ((1, 5, 4, 3), "nhwc", "Only the count"),
        ((1, 8, 8, 3), "nhwc", "Resize"),
    ],
)
def test_a_wrong_shape_is_refused(shape, layout, remedy, taking, read):
    with pytest.raises(InputError, match=remedy) as refusal:
        read(taking(SHAPE), np.zeros(shape, "float32"), layout=layout)
    assert "given.npy" in str(refusal.value)
    assert "float32[1, 4, 5, 3]" in str(refusal.value)


def test_grey_pictures_may_lack_their_channel_axis(taking, read):
    assert read(taking((1, 4, 5, 1)), CLEAN[0, ..., 0]).shape == (1, 4, 5, 1)


@pytest.mark.parametrize("value", [np.float32(2), np.zeros((0, 3), "float32")])
def test_scalars_and_empty_arrays(value, taking, read):
    assert_array_equal(read(taking(value.shape), value), value, strict=True)


def test_strings(taking, read):
    assert read(taking((2,), "S"), np.array(["a", "é"])).tolist() == [b"a", "é".encode()]


@pytest.mark.parametrize("code", [0xD800, 0x110000])
def test_strings_that_are_not_unicode(code, taking, read):
    with pytest.raises(InputError, match="not valid Unicode"):
        read(taking((1,), "S"), np.uint32([code]).view("U1"))


def test_a_raw_file_decides_one_free_axis(taking, read):
    CLEAN.tofile("x.bin")
    assert read(taking((1, 6), free_axes=(0,)), "x.bin").shape == (10, 6)


def test_raw_bytes_that_begin_like_a_picture_stay_raw(taking, read):
    Path("x.bin").write_bytes(b"\xff\xd8\xff\x00")
    assert read(taking((4,), "uint8"), "x.bin").tolist() == [255, 216, 255, 0]


def test_raw_booleans_are_any_byte_but_zero(taking, read):
    Path("x.bin").write_bytes(b"\0\1\xff")
    assert read(taking((3,), "bool"), "x.bin").view("uint8").tolist() == [0, 1, 1]


def cut(name):
    np.save(name, CLEAN)
    Path(name).write_bytes(Path(name).read_bytes()[:-9])


def damaged_archive(name):
    np.savez(name, x=CLEAN)
    content = bytearray(Path(name).read_bytes())
    content[250] ^= 1
    Path(name).write_bytes(content)


def with_header(name, shape):
    with open(name, "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)


def archived(name, content, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(name, "w", compression) as archive:
        archive.writestr("x.npy", content)


BAD_FILES = {
    "objects.npy": (lambda name: np.save(name, np.array([{}])), "pickled"),
    "objects.npz": (lambda name: np.savez(name, x=np.array([{}])), "pickled"),
    "x.pkl": (lambda name: Path(name).write_bytes(pickle.dumps(CLEAN)), "pickle"),
    "cut.npy": (cut, "cut short"),
    "header.npy": (lambda name: Path(name).write_bytes(b"\x93NUMPY\1\0\4\0{'(\n"), "not a whole"),
    "true.npy": (lambda name: with_header(name, (True, 4, 5, 3)), "not a valid"),
    "bzip2.npz": (lambda name: archived(name, b"", zipfile.ZIP_BZIP2), "as NumPy does"),
    "empty.npy": (lambda name: Path(name).touch(), "empty"),
    "text.npy": (lambda name: Path(name).write_text("1 2 3"), "not a .npy file"),
    "damaged.npz": (damaged_archive, "CRC"),
    "nothing.npz": (lambda name: zipfile.ZipFile(name, "w").close(), "no .npy arrays"),
    "x.xlsx": (lambda name: Path(name).write_text("1,2"), "kind is not known"),
    "short.bin": (CLEAN.ravel()[:59].tofile, "takes 240 bytes, but the file has 236"),
    "float64.bin": (CLEAN.astype("float64").tofile, "another type"),
    "folder": (lambda name: Path(name).mkdir(), "add --stream"),
    "missing.npy": (lambda name: None, "No such file"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(name, taking, read):
    write, cause = BAD_FILES[name]
    write(name)
    with pytest.raises(InputError, match=cause) as refusal:
        read(taking(SHAPE), name)
    assert name in str(refusal.value)


@pytest.mark.parametrize(("name", "cause"), [("x.npz", "not a whole"), ("x.bin", "add --stream")])
def test_a_large_file_that_cannot_fit_is_not_read(name, cause, taking, read):
    archived("x.npz", b"\x93NUMPY\2\0\xff\xff\xff\x7f" + bytes(8 << 20))  # all one header
    with open("x.bin", "wb") as file:
        file.truncate(CLEAN.nbytes << 16)
    model = taking(SHAPE)
    tracemalloc.start()
    with pytest.raises(InputError, match=cause):
        read(model, name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_an_input_over_the_limit_is_refused_before_it_is_unpacked(taking, read):
    np.savez_compressed("x.npz", np.zeros((1000, 6), "float32"))
    tflrun.set_limits(input_bytes=1000)
    try:
        with pytest.raises(InputError, match="TFLRUN_MAX_INPUT_BYTES"):
            read(taking((1, 6), free_axes=(0,)), "x.npz")
    finally:
        tflrun.set_limits(input_bytes=None)
