"""Text from a model stays text, wherever it is shown or stored."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from test_models import metadata
from tests.models import Net, tensor

HOSTILE = '../../[/red][link=a]\x1b]0;title\x07\x9b\u202e\r\nforged"]; <b>&amp;\\N\\'


@pytest.fixture(autouse=True)
def hostile_model(workspace):
    """Every name, label and description is HOSTILE. It gives scores and a mask."""
    net = Net()
    x = net.input((1, 8, 8, 3), name=f"{HOSTILE}x")
    mask = net.op("NEG", x, out=tensor(x.shape, name=HOSTILE))
    scores = net.op("MEAN", x, [1, 2], out=tensor((1, 3), name=f"/{HOSTILE}"))
    signature = net.signature({HOSTILE: x}, {f"{HOSTILE}m": mask, f"/{HOSTILE}": scores})
    content = net.model(mask, scores, signatures={HOSTILE: signature})
    described = [metadata.picture(HOSTILE, [0], [1])], [metadata.feature(HOSTILE, HOSTILE)] * 2
    labels = {HOSTILE: json.dumps([HOSTILE, f"\ud800{HOSTILE}", "\0"]).encode()}
    Path("m.tflite").write_bytes(
        metadata.with_metadata(content, *described, labels, *[HOSTILE] * 3)
    )
    Image.new("RGB", (8, 8), (9, 1, 5)).save("p.png")


@pytest.mark.parametrize(
    "line",
    [
        "m.tflite",
        "m.tflite --debug",
        "m.tflite -i p.png --draw d.png",
        "m.tflite -i p.png --json",
        "m.tflite -i p.png --stream",
        "m.tflite -i p.png --stream -o -",
        "m.tflite -i seven.npy",
        "m.tflite -i p.png --signature other",
        "m.tflite -i p.png --expect seven.npy",
        "inspect m.tflite --long",
        "inspect m.tflite --dot -",
        "compare m.tflite m.tflite",
    ],
)
def test_on_the_terminal(line, shell):
    ending = shell(line)
    text = ending.out + ending.err
    assert "forged" in text
    assert "unexpected" not in text
    assert "\nforged" not in text
    assert text.replace("\n", "").isprintable()


def test_in_the_error_of_an_unknown_operator(shell):
    net = Net()
    ending = shell("m.tflite --random --debug", net.model(net.op(HOSTILE, net.input((1,)))))
    assert (ending.status, "forged" in ending.err, "\nforged" in ending.err) == (3, True, False)
    assert ending.err.replace("\n", "").isprintable()


def test_in_graphviz(shell):
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    source = shell("inspect m.tflite --dot -").out.encode()
    drawn = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, check=True)
    svg = ElementTree.fromstring(drawn.stdout)
    assert len(svg.findall(".//*[@class='node']")) == 5  # three ends and two operators
    texts = [element.text for element in svg.iterfind(".//{*}text")]
    assert sum('forged"]; <b>&amp;\\N\\' in text for text in texts) == 3


@pytest.mark.parametrize(
    "line",
    [
        "m.tflite -i p.png -o out/y.npz",
        "m.tflite -i p.png --stream -o out/y.npz",
        "compare m.tflite --dump out/y.npz",
        "record m.tflite --to out",
    ],
)
def test_in_the_names_of_files(line, shell):
    os.mkdir("out")
    before = os.listdir(), os.listdir("..")
    assert shell(line).status == 0
    assert (os.listdir(), os.listdir("..")) == before
    archives = list(Path("out").glob("*.npz"))
    assert archives
    for archive in archives:
        with zipfile.ZipFile(archive) as members, np.load(archive) as arrays:
            for name in members.namelist():
                assert Path("out", name).resolve().is_relative_to(Path("out").resolve())
                assert name.isprintable()
                assert arrays[name.removesuffix(".npy")].size
