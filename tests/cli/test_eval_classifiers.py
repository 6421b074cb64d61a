"""`tflrun eval` of classifiers, on data whose right answers can be counted by hand."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from test_models import metadata
from tests import programs
from tests.models import Net, litert, tensor

RED, GREEN, BLUE = (200, 0, 0), (0, 200, 0), (0, 0, 200)
NAMES = b"Fire Red\nsea-green, emerald\nblue"
# The first model is right on 5 of these 7, and one that doubles green on 4.
PICTURES = {
    "fire_red": [RED, RED, (200, 150, 0)],
    "SeaGreen": [GREEN, BLUE],
    "BLUE": [BLUE, RED],
}


def colours(gains=(1, 1, 1), names=NAMES, side=8, free_axes=()):
    """A picture's class is its strongest channel."""
    net = Net()
    x = net.input((1, side, side, 3), free_axes=free_axes)
    model = net.model(net.op("MUL", net.op("MEAN", x, [1, 2], out=(1, 3)), np.float32(gains)))
    scores = metadata.feature("y", "l.txt" if names else None)
    files = {"l.txt": names} if names else {}
    return metadata.with_metadata(model, [metadata.picture("x", [0], [255])], [scores], files)


def identity(width, dtype="float32", **fields):
    net = Net()
    return net.model(net.input((1, width), dtype, **fields))


@pytest.fixture
def photos(workspace):
    for label, fills in PICTURES.items():
        Path("photos", label).mkdir(parents=True)
        for number, fill in enumerate(fills):
            Image.new("RGB", (20, 10), fill).save(f"photos/{label}/{number}.png")
    Path("m.tflite").write_bytes(colours())
    Path("green.tflite").write_bytes(colours((1, 2, 1), names=None, side=4))


def accuracies(ending):
    return [each["accuracy"] for each in ending.json["models"]]


def test_two_models_side_by_side(shell, photos):
    ending = shell("eval m.tflite green.tflite --data photos --json --output each.csv")
    found = ending.json
    assert (found["samples"], accuracies(ending), found["agreement"]) == (7, [5 / 7, 4 / 7], 6 / 7)
    assert found["models"][0]["classes"][1] == {
        "label": "SeaGreen",
        "samples": 2,
        "accuracy": 0.5,
        "confusions": [{"predicted": "BLUE", "samples": 1}],
    }
    file, predicted = str(Path("photos/fire_red/2.png")), ["fire_red", "SeaGreen"]
    assert found["disagreements"] == [
        {"sample": 6, "file": file, "label": "fire_red", "predicted": predicted}
    ]
    assert "green.tflite does not name its classes, so it takes those of m.tflite" in ending.err
    with open("each.csv", encoding="utf-8-sig", newline="") as table:
        header, *rows = csv.reader(table)
    assert header == ["file", "label", "predicted 1", "predicted 2"]
    assert (len(rows), rows[-1]) == (7, [file, "fire_red", *predicted])


def test_the_report(shell, photos):
    ending = shell("eval m.tflite green.tflite --data photos")
    assert max(map(len, ending.out.splitlines())) <= 80
    for row in (
        "7 samples, 3 classes",
        "71.43% 100.00% #1 m.tflite",
        "3 100.0% 66.7% fire_red",
        "0 1 fire_red SeaGreen",
        "The models agree on 6 of 7 (85.71%), but not on",
        f"fire_red fire_red SeaGreen {Path('photos/fire_red/2.png')}",
    ):
        assert row in ending.rows


@pytest.mark.parametrize(
    ("gate", "status", "verdict"),
    [
        ("--min-accuracy 0.57", 0, "Passed"),
        ("--min-accuracy 0.6", 1, "Failed: green.tflite has 0.571429, below --min-accuracy 0.6"),
        ("--max-drop 0.15", 0, "Passed"),
        ("--max-drop 0.14", 1, "over --max-drop 0.14"),
        ("--min-accuracy 90", 2, "is a fraction from 0 to 1"),
    ],
)
def test_gates(shell, photos, gate, status, verdict):
    ending = shell(f"eval m.tflite green.tflite --data photos {gate}")
    assert (ending.status, verdict in ending.out + ending.err) == (status, True)


def test_a_folder_that_matches_no_class_is_named(shell, photos):
    shutil.move("photos/BLUE", "photos/blues")
    refused = shell("eval m.tflite --data photos")
    assert (refused.status, "no class matches 'blues' (is it 'blue'?)" in refused.err) == (2, True)
    skipped = shell("eval m.tflite --data photos --skip-unmatched --json")
    assert (skipped.json["samples"], accuracies(skipped)) == (5, [0.8])
    assert "warning: leaving out the labels that match no class: 'blues'" in skipped.err


def test_without_names_the_folders_are_in_alphabetical_order(shell, photos):
    for old, new in zip(PICTURES, "abc", strict=True):
        shutil.move(f"photos/{old}", f"photos/{new}")
    for litter in ("photos/.git/x.png", "photos/__MACOSX/._a", "photos/a/Thumbs.db"):
        Path(litter).parent.mkdir(exist_ok=True)
        Path(litter).write_bytes(b"\0")
    ending = shell("eval green.tflite --data photos --json")
    assert (accuracies(ending), "alphabetical order" in ending.err) == ([4 / 7], True)


def test_labels_for_each_model_with_a_background_class(shell, photos):
    net = Net()
    means = net.op("MEAN", net.input((1, 8, 8, 3)), [1, 2], out=(1, 3))
    Path("wide.tflite").write_bytes(net.model(net.op("PAD", means, [[0, 0], [1, 0]], out=(1, 4))))
    Path("3.txt").write_bytes(NAMES)
    Path("4.txt").write_bytes(b"background\n" + NAMES)
    line = "eval m.tflite wide.tflite --data photos --labels 3.txt --labels 4.txt --std 255 --json"
    ending = shell(line)
    assert (accuracies(ending), ending.json["agreement"]) == ([5 / 7, 5 / 7], 1)


def test_a_model_of_plain_bytes_beside_a_float_one(shell, photos):
    net = Net()
    x = net.op("CAST", net.input((1, 8, 8, 3), "uint8"), out=tensor((1, 8, 8, 3)))
    Path("bytes.tflite").write_bytes(net.model(net.op("MEAN", x, [1, 2], out=(1, 3))))
    ending = shell("eval m.tflite bytes.tflite --data photos --mean 127 --std 127 --json")
    assert accuracies(ending) == [5 / 7, 5 / 7]
    assert "--mean and --std do not apply to bytes.tflite" in ending.err


@pytest.mark.parametrize("free_axes", [(0,), (1, 2)])
def test_batches_and_free_sizes(shell, photos, free_axes):
    Image.new("RGB", (5, 9), RED).save("photos/fire_red/0.png")
    ending = shell("eval m.tflite --data photos --batch 3 --json", colours(free_axes=free_axes))
    assert accuracies(ending) == [5 / 7]


@pytest.mark.parametrize(
    ("header", "line", "encoding"),
    [
        ("", "{file},{label}\n", "utf-8"),
        ("Test set;\r\n\r\nLabel;File\r\n", "{label};{windows}\r\n;\r\n", "utf-8-sig"),
        (",path,split,class\n", '{number},"{file}",test,{label}\n', "utf-8"),
        (",0,1\n", "{number},{file},{index}.0\n", "utf-8"),
        ("sep=\t\n", "{file}\t{label}\n{file}\t{label}\n", "utf-16"),
        ("", "{file} {index}\n", "utf-8"),
    ],
)
def test_tables_as_people_save_them(shell, photos, header, line, encoding):
    for index, (label, fills) in enumerate(PICTURES.items()):
        for number in range(len(fills)):
            file = f"{label}/{number}.png"
            names = {"file": file, "windows": file.replace("/", "\\"), "label": label}
            header += line.format(**names, index=index, number=number)
    Path("photos/test.csv").write_bytes(header.encode(encoding))
    assert accuracies(shell("eval m.tflite --data photos/test.csv --json")) == [5 / 7]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("BLUE/0.png,blue\nBLUE/9.png,blue", "line 2: there is no file 'BLUE/9.png' in photos"),
        ("BLUE/0.png,blue\nBLUE/1.png,", "line 2: it needs both a file and a label"),
        ("BLUE/0.png,blue\nBLUE/0.png,red", "already has the label 'blue'"),
        ("BLUE/0.png,blue,1", "cannot tell which column holds the labels"),
        ("BLUE/0.png,3", "The classes are 0 to 2"),
        ("1,2,3", "must each have a file and a label"),
        ("", "must each have a file and a label"),
    ],
)
def test_bad_tables(shell, photos, content, complaint):
    Path("test.csv").write_text(content)
    ending = shell("eval m.tflite --data test.csv --root photos")
    assert (ending.status, complaint in ending.err) == (2, True), ending.err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--data nowhere", "there is no file or folder nowhere"),
        ("--data photos/BLUE", "must hold a folder for each class"),
        ("--data .", "photos holds folders and no samples"),
        ("--data seven.png", "is not labelled data"),
        ("--data photos --input seven.png", "No such option"),
        ("--data photos --max-drop 0", "is for several models"),
        ("--data photos --scores z", "it has no output 'z'"),
        ("--data photos --labels a.csv --output a.csv", "a.csv is an input"),
    ],
)
def test_wrong_usage(shell, photos, arguments, complaint):
    Path("a.csv").write_bytes(NAMES)
    ending = shell(f"eval m.tflite {arguments}")
    assert (ending.status, complaint in ending.err) == (2, True), ending.err


def test_a_damaged_picture_is_named(shell, photos):
    (damaged := Path("photos/BLUE/1.png")).write_bytes(b"\x89PNG\r\n")
    ending = shell("eval m.tflite --data photos --json")
    assert (ending.status, ending.out, str(damaged) in ending.err) == (2, "", True)


def test_many_rows_give_what_litert_does(shell, rng):
    x = np.load("seven.npy").reshape(1, 8, 8, 1) * rng.random((150, 8, 8, 1), "float32") ** 8
    y = rng.integers(0, 10, len(x))
    np.savez("test.npz", x_train=x[:1], y_train=y[:1], x_test=x, y_test=y)
    (scores,) = litert(Path("digits.tflite").read_bytes(), x)
    hits = np.argsort(-scores)[:, :5] == y[:, None]
    (found,) = shell("eval digits.tflite --data test.npz --batch 16 --json").json["models"]
    assert (found["accuracy"], found["top5_accuracy"]) == (hits[:, 0].mean(), hits.any(1).mean())


@pytest.mark.parametrize(
    "y",
    [[0, 1, 1], [[0.0], [1.0], [1.0]], np.eye(3)[[0, 1, 1]], ["a", "B", "B"], [b"a", b"b", b"b"]],
)
def test_the_forms_of_an_archives_labels(shell, y):
    np.savez("test.npz", x=np.eye(3, dtype="float32"), y=y)
    Path("l.txt").write_text("a\nb\nc")
    ending = shell(
        "eval m.tflite --data test.npz --labels l.txt --json", identity(3, "int8", scale=1)
    )
    assert accuracies(ending) == [2 / 3]


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"x": np.eye(3)}, "their labels as y, but it holds x"),
        ({"x": np.eye(3), "y": [0, 1]}, "y has 2 labels, but x has shape [3, 3]"),
        ({"x": np.eye(3), "y": [0, 0.5, 1]}, "It must hold one class for each sample"),
        ({"x": np.eye(3), "y": np.ones((3, 3))}, "It must hold one class for each sample"),
        ({"x": np.eye(3), "y": [1, 2, 3]}, "shift the labels with --label-offset"),
        ({"x": np.eye(2), "y": [0, 1]}, "each sample along the first axis has shape [2]"),
    ],
)
def test_bad_archives(shell, arrays, complaint):
    np.savez("test.npz", **arrays)
    ending = shell("eval m.tflite --data test.npz", identity(3))
    assert (ending.status, complaint in ending.err) == (2, True), ending.err


def test_labels_that_are_off_by_one(shell):
    np.savez("test.npz", x=np.eye(4, dtype="float32")[1:], y=[0, 1, 2])
    ending = shell("eval m.tflite --data test.npz --json", identity(4))
    assert (accuracies(ending), "with +1 added to each label, 100.0%" in ending.err) == ([0], True)
    assert accuracies(shell("eval m.tflite --data test.npz --label-offset 1 --json")) == [1]


def test_nan_is_never_right(shell):
    np.savez("test.npz", x=np.float32([[np.nan, np.nan], [1, 0]]), y=[0, 0])
    ending = shell("eval m.tflite --data test.npz --json", identity(2))
    assert (accuracies(ending), "hold NaN" in ending.err) == ([0.5], True)


def test_a_single_score_or_a_class_number(shell):
    np.savez("test.npz", x=np.float32([[0.2], [0.4], [0.9]]), y=[0, 1, 1])
    assert accuracies(shell("eval m.tflite --data test.npz --json", identity(1))) == [2 / 3]
    assert accuracies(shell("eval m.tflite --data test.npz --threshold 0.3 --json")) == [1]
    np.savez("test.npz", x=np.float32([[0], [7], [2]]), y=[0, 1, 1])
    assert "not a probability" in shell("eval m.tflite --data test.npz").err
    np.savez("test.npz", x=np.int32([[0], [7], [2]]), y=[0, 7, 1])
    (found,) = shell("eval m.tflite --data test.npz --json", identity(1, "int32")).json["models"]
    assert (found["accuracy"], found["top5_accuracy"]) == (2 / 3, None)


def test_several_inputs_and_outputs(shell):
    net = Net()
    a, b = net.input((1, 2), name="a"), net.input((1, 2), name="b")
    model = net.model(net.op("SUB", a, b), net.op("SOFTMAX", net.op("SUB", b, a), beta=1.0))
    np.savez("test.npz", b=np.float32([[1, 0]]), y=[0], a=np.float32([[0, 1]]))
    assert accuracies(shell("eval m.tflite --data test.npz --json", model)) == [1]
    assert accuracies(shell("eval m.tflite --data test.npz --scores 0 --json")) == [0]


def test_state_never_reaches_the_next_sample(shell):
    np.savez("test.npz", x=np.float32([[15, 0], [0, 1]]), y=[0, 1])
    ending = shell("eval m.tflite --data test.npz --json", programs.running_total())
    assert accuracies(ending) == [1]


def test_a_sound_gets_the_mean_of_its_windows(shell):
    """The scores are a window's level and 0.3, so neither end of a clip decides alone."""
    net = Net()
    level = net.op("REDUCE_MAX", net.input((1, 800)), [1], out=(1, 1), keep_dims=True)
    model = net.model(net.op("CONCATENATION", level, [[0.3]], axis=1, out=(1, 2)))
    for label, levels in {"loud": [0, 0.9, 0.9, 0], "quiet": [0.4, 0, 0, 0.4]}.items():
        Path("clips", label).mkdir(parents=True)
        soundfile.write(f"clips/{label}/a.flac", np.repeat(levels, 800), 8000)
    ending = shell("eval m.tflite --data clips --rate 8000 --json", model)
    assert (ending.json["samples"], accuracies(ending)) == (2, [1])


def test_a_terminal_gets_a_bar_that_counts_every_run(shell, photos, monkeypatch):
    from tflrun.cli import progress

    steps = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress.progress.Progress, "advance", lambda _, __, n: steps.append(n))
    assert json.loads(shell("eval m.tflite green.tflite --data photos --json").out)["samples"] == 7
    assert sum(steps) == 14
