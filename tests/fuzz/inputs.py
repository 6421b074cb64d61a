"""Fuzzes the readers of arrays, pictures, sounds and labels, with atheris.

    python -m tests.fuzz.inputs CORPUS -max_total_time=1200

An empty CORPUS folder is first filled with small files of every kind. A mutant's first two bytes
choose the model's input and the way to read it; the rest is the file. It must give arrays that the
input takes or a `tflrun.Error`, and no RuntimeWarning. Further arguments are libFuzzer's.
"""

import contextlib
import io
import random
import resource
import warnings
import wave
import zipfile
from itertools import islice, product
from pathlib import Path

import atheris
import numpy as np

from tests.fuzz import campaign

with atheris.instrument_imports(include=["tflrun.io", "PIL", "zipfile"]):
    from PIL import Image

    import tflrun
    from tflrun.io.fit import pictures, raw, sounds  # noqa: F401  (the product imports them late)
    from tflrun.io.fit.target import FitOptions
    from tflrun.io.inputs import read_inputs, targets_of
    from tflrun.io.samples import open_samples
    from tflrun.postprocess.labels import parse_labels

    Image.init()

from test_models.metadata import feature, picture, sound, with_metadata
from tests.models import Net

MOST_INPUT_BYTES = 1 << 22
MOST_BYTES = 2 << 30  # of address space, so that an allocation far past that limit fails
MOST_BLOCKS = 20
PICTURE = (1, 4, 5, 3)
OPTIONS = [
    FitOptions(),
    FitOptions("nchw"),
    FitOptions(mean=(1, 2, 3), std=(2,)),
    FitOptions(rate=8000),
]
EXTENTS = [0, 1, 2, 3, -1, True, 2**16, 2**31, 2**62, 2**63, 2**70]
KINDS = ["?", "u1", "i1", ">i2", "i4", "i8", "u8", "f2", "f4", ">f8", "g", "c8", "c16", "G", "S2"]
KINDS += ["U1", ">U2", "U0", "S999999999", "V4", "M8[s]", "m8", "O", "T", "2f4", [("a", "f4")], []]
VALUES = [b"\0" * 4, b"\xff" * 4, b"\x7f" * 4, b"\1\0\0\0", b"\0\0\x80\x7f", b"\0\xd8\0\0"]


def taking(shape, dtype="float32", about=None, **fields):
    net = Net()
    content = net.model(net.input(shape, dtype, name="x", **fields))
    return tflrun.load(with_metadata(content, [about or feature("x")], [feature("y")]), "reference")


MODELS = [
    taking(PICTURE, about=picture("x", [127], [127])),
    taking(PICTURE, "uint8", scale=0.1, free_axes=(0, 1, 2)),
    taking((1, 4, 4, 4), "int8", scale=1 / 255, zero_point=-128),
    taking((1, 6), about=sound("x", 8000)),
    taking((1, 6, 2), "int16", about=sound("x", 8000), free_axes=(1,)),
    taking((1, 6), "int8", about=sound("x", 8000), scale=0.01),
    taking((6,), "int32", free_axes=(0,)),
    taking((), "bool"),
    taking((2,), "complex64"),
    taking((2,), "S1", free_axes=(0,)),
]


def read(model, way, content):
    if way & 32:  # a mutant of a whole archive seldom gets past its checksums
        content = saved(lambda file: zipped(file, content))
    path = FOLDER / ("x.bin" if way & 16 else "x.npy")
    path.write_bytes(content)
    options = OPTIONS[way & 3]
    if not way & 4:
        return read_inputs(targets_of(model, options), [str(path)])[0]
    with contextlib.ExitStack() as closing:
        samples = open_samples(
            targets_of(model, options), [str(path)], 3 if way & 8 else 1, closing
        )
        return [block.columns[0][0, ...] for block in islice(samples.blocks, MOST_BLOCKS)]


def exercise(data):
    if len(data) < 2:
        return
    arrays, choice = [], data[0] % (len(MODELS) + 1)
    with contextlib.suppress(tflrun.Error):
        if choice == len(MODELS):
            parse_labels(data[2:], "labels").by_class(data[1] or None)
        else:
            arrays = read(MODELS[choice], data[1], data[2:])
    for array in arrays:
        MODELS[choice].inputs[0].accept(array)


def mutate(data, most_bytes, seed):
    """libFuzzer's own changes seldom leave an .npy header whole, or give a file another use."""
    draw = random.Random(seed)
    if (luck := draw.random()) < 0.1:
        return draw.randbytes(2) + data[2:]
    if luck < 0.3:
        shape = list(draw.choice([PICTURE, (1, 3, 4, 5), (1, 4, 4, 4), (1, 6), (6,), (2,), ()]))
        for _ in range(draw.randrange(3)):
            at = draw.randrange(len(shape) + 1)
            shape[at : at + draw.randrange(2)] = [draw.choice(EXTENTS)] * draw.choice([1, 1, 1, 30])
        kind = draw.choice(KINDS)
        header = {"descr": kind, "fortran_order": draw.random() < 0.3, "shape": tuple(shape)}
        values = b"".join(draw.choices(VALUES, k=draw.choice([1, 2]))) * 240
        header = saved(lambda file: np.lib.format.write_array_header_1_0(file, header))
        return (draw.randbytes(2) + header + values)[:most_bytes]
    return atheris.Mutate(data, most_bytes)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def zipped(file, content):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", content)


def array_files():
    pixels = np.arange(60).reshape(PICTURE)
    arrays = [pixels.astype(kind) for kind in ("u1", ">f8", "f2")]
    arrays += [np.asfortranarray(pixels), pixels.transpose(0, 3, 1, 2), np.ones((3, 6), "f4")]
    arrays += [np.arange(6), np.ones(2, "c16"), np.array(["a", "é"]), np.array(True)]
    for array in arrays:
        yield saved(lambda file: np.save(file, array))  # noqa: B023
    yield saved(lambda file: np.savez(file, x=pixels, y=pixels[0, 0]))
    yield saved(lambda file: np.savez_compressed(file, pixels))
    yield bytes(range(240))


def picture_files():
    image, exif = Image.fromarray(np.arange(60, dtype="u1").reshape(PICTURE[1:])), Image.Exif()
    exif[0x0112] = 6  # turned a quarter
    forms = [("PNG", mode) for mode in ("RGBA", "P", "1", "LA")]
    forms += [("JPEG", "RGB"), ("JPEG", "CMYK"), ("BMP", "P"), ("GIF", "P"), ("WEBP", "RGB")]
    for form, mode in forms:
        yield saved(lambda file: image.convert(mode).save(file, form, exif=exif))  # noqa: B023
    yield saved(lambda file: Image.fromarray(np.ones((4, 4), "u2")).save(file, "PNG"))


def sound_files():
    for channels, width in [(1, 1), (2, 2), (1, 3), (1, 4)]:
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((channels, width, 8000, 0, "NONE", ""))
            writer.writeframes(bytes(range(100, 148)))
        yield file.getvalue()
    yield file.getvalue()[:20] + b"\3" + file.getvalue()[21:]  # the same bytes as floats


def first_files():
    files = [*array_files(), *picture_files(), *sound_files()]
    seeds = [bytes([m, way]) + f for m, way, f in product(range(len(MODELS)), (0, 4), files)]
    lists = ["cat\r\ndog", '1: "a, b"\n2) c', '["a", "b"]', '{"0": "a", "1": ["b"]}']
    for text, encoding in product(lists, ("utf-8-sig", "utf-16")):
        seeds.append(bytes([len(MODELS), 2]) + text.encode(encoding))
    return seeds


if __name__ == "__main__":
    FOLDER = Path(f"{campaign.corpus()}-scratch")
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", category=RuntimeWarning, module="tflrun|numpy")
    tflrun.set_limits(input_bytes=MOST_INPUT_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    options = "-timeout=30", "-max_len=4096", "-rss_limit_mb=700"
    campaign.fuzz(exercise, mutate, first_files, *options)
