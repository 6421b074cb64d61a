"""On OpenCL, a list of pictures is sent as bytes, and gives what it gives on the host."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests.heads import exported
from tests.models import Net
from tflrun.runtime.ports import Port

pytestmark = pytest.mark.opencl

IMAGENET = "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375"


def negating(shape, **fields):
    net = Net()
    x = net.input(shape, **fields)
    return net.model(signatures={"main": net.signature({"x": x}, {"y": net.op("NEG", x), "x": x})})


@pytest.fixture(autouse=True)
def pictures(workspace, rng):
    os.makedirs("data/0")
    for number in range(5):
        pixels = rng.permuted(np.arange(256, dtype="uint8").repeat(3).reshape(256, 3), axis=0)
        Image.fromarray(pixels.reshape(16, 16, 3)).save(f"data/0/{number}.png")


@pytest.fixture
def given(monkeypatch):
    """The types of the arrays that models are given."""
    types, accept = set(), Port.accept
    monkeypatch.setattr(Port, "accept", lambda p, x: types.add(x.dtype.name) or accept(p, x))
    return types


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (negating((1, 16, 16, 3)), IMAGENET),
        (negating((1, 3, 16, 16)), f"{IMAGENET} --bgr --signature main"),
        (negating((2, 16, 16, 3)), "--mean 127.5 --std 127.5 --batch 2"),
        (negating((1, 1, 1, 3), free_axes=(0, 1, 2)), "--std 255 --batch 3"),
        (negating((1, 16, 16)), "--mean 7"),
        (exported(negating((1, 16, 16, 3)), "classify"), ""),
    ],
    ids=["channels", "nchw", "fixed batch", "free axes", "grey", "preset"],
)
def test_the_values_and_the_notes_are_the_same(model, flags, shell, given):
    on_device = shell(f"m.tflite -i data/0 --stream {flags} -o a.npz -b acl_cl --strict", model)
    assert (on_device.status, given) == (0, {"uint8"})
    on_host = shell(f"m.tflite -i data/0 --stream {flags} -o b.npz")
    assert on_device.err.splitlines()[:-1] == on_host.err.splitlines()[:-1]
    for name, expected in np.load("b.npz").items():
        assert_array_equal(np.load("a.npz")[name], expected, strict=True)


@pytest.mark.parametrize("flags", ["", "--mean 1,2", "--std 1e-38"])
def test_the_errors_are_the_same(flags, shell):
    on_device = shell(f"m.tflite -i data/0 --stream {flags} -b acl_cl", negating((1, 16, 16, 3)))
    assert on_device.status == 2
    assert on_device == shell(f"m.tflite -i data/0 --stream {flags}")


def test_a_second_stream_does_not_parse_the_model(shell, monkeypatch):
    line = "m.tflite -i data/0 --stream --std 2 -b acl_cl"
    first = shell(line, negating((1, 16, 16, 3)))
    monkeypatch.setattr("tflrun.loader.module.read_module", pytest.fail)
    assert shell(line).rows == first.rows != []


def test_eval_sends_bytes_too(shell, given):
    line = "eval digits.tflite --data data --std 255 --skip-unmatched --label-offset 0 --json"
    on_device = shell(f"{line} -b acl_cl").json
    assert given == {"uint8"}
    assert on_device == shell(line).json
