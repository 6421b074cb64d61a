"""Every command in docs/recipes.md runs, and does its job.

Each `## Heading` there has one test here. The test makes the files that the commands name in the
current folder, calls `recipe("Heading")`, and checks what they printed or wrote.
"""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from test_models import demo, metadata
from tests import clips, heads
from tests.models import Net, tensor
from tflrun.cli import main

DEMO = Path(demo.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))


@pytest.fixture
def recipe(tmp_path, monkeypatch, capsys):
    """Run a recipe's `sh` blocks, and return each command's standard output.

    Each command must end with status 0, unless `statuses` lists one for each.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BACKENDS", "reference")

    def run(heading, statuses=None):
        script = "".join(re.findall(r"```sh\n(.*?)```", RECIPES[heading], re.S))
        commands = [shlex.split(line, True) for line in script.replace("\\\n", " ").splitlines()]
        printed = []
        statuses = statuses or [0] * len(commands)
        for (program, *words), wanted in zip(commands, statuses, strict=True):
            assert program == "tflrun"
            status, (out, err) = main(words), capsys.readouterr()
            assert status == wanted, err
            printed.append(out)
        return printed

    return run


def test_every_recipe_has_a_test():
    tested = re.findall(r' recipe\(\s*"(.+?)"', Path(__file__).read_text("utf-8"))
    assert set(tested) == RECIPES.keys()


def test_classifying_a_folder(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    Path("photos").mkdir()
    shutil.copy(DEMO / "seven.png", "photos")
    brief, _ = recipe("Classify a folder of pictures")
    assert brief.split()[:2] == [str(Path("photos/seven.png")), "seven"]
    assert json.loads(Path("results.jsonl").read_text())["outputs"][0]["top"][0]["index"] == 7


def test_checking_a_quantized_classifier(recipe):
    for name, scale in (("float.tflite", None), ("int8.tflite", 0.5)):
        net = Net()
        y = net.op("MEAN", net.input((1, 4, 4, 3)), [1, 2], out=(1, 3))
        y = net.op("QUANTIZE", y, out=tensor((1, 3), "int8", scale=scale)) if scale else y
        Path(name).write_bytes(net.model(y))
    for label, fill in {"one": (250, 0, 0), "seven": (110, 140, 0), "two": (0, 0, 250)}.items():
        Path("test", label).mkdir(parents=True)
        Image.new("RGB", (4, 4), fill).save(f"test/{label}/a.png")
    report, layers = recipe("Did quantizing hurt?", [1, 0])
    assert re.search(r"100.00% .* float.tflite\n +66.67% .* int8.tflite", report)
    assert str(Path("test/seven/a.png")) in report
    assert re.search(r"Output .*: \d+\.\d dB", layers)


def test_measuring_a_detector(recipe):
    save_detector()
    Path("val").mkdir()
    Image.new("RGB", (100, 100)).save("val/a.jpg")
    content = {
        "images": [{"id": "a", "file_name": "a.jpg", "width": 100, "height": 100}],
        "annotations": [{"image_id": "a", "category_id": 1, "bbox": [25, 37.5, 50, 16]}],
        "categories": [{"id": 1, "name": "dog"}],
    }
    Path("instances_val.json").write_text(json.dumps(content))
    (report,) = recipe("Measure a detector")
    assert "30.00%  100.00%  0.00%" in report  # an overlap of 0.64 passes three of the ten limits


def column(file, name):
    with open(file, encoding="utf-8-sig", newline="") as table:
        return [row[name] for row in csv.DictReader(table)]


def save_detector():
    head = heads.yolov8([(0.5, 0.5, 0.5, 0.25, 1, 0.9), (0.2, 0.5, 0.1, 0.1, 0, 0.3)])
    Path("yolov8n.tflite").write_bytes(heads.exported(heads.returning(head), "detect"))


def test_finding_objects_and_a_pose(recipe):
    save_detector()
    body, about = np.full((1, 1, 17, 3), 0.375, "float32"), metadata.picture("x", [0], [1])
    Path("movenet.tflite").write_bytes(metadata.with_metadata(heads.returning(body), [about], []))
    Image.new("RGB", (400, 200)).save("street.jpg")
    boxes, pose = recipe("Find objects, faces or a pose in a picture")
    assert [line.split()[-1] for line in boxes.splitlines()[2:]] == ["dog", "cat"]
    assert json.loads(pose)["keypoints"][0] == {"x": 0.375, "y": 0.25, "score": 0.375}
    assert all(Image.open(name).getbbox() for name in ("boxes.png", "pose.png"))


def test_detecting_in_a_video(recipe):
    save_detector()
    clips.write_clip("clip.mp4", np.zeros((3, 32, 48, 3), "uint8"))
    _, events = recipe("Run a detector on a video")
    assert column("boxes.csv", "time") == ["0.0", "0.1", "0.2"]
    assert clips.read_clip("boxes.mp4")[1] == [0, 0.1, 0.2]
    assert events.split() == "0.000 to 0.300 s dog 0.900".split()


def test_finding_events_in_a_recording(recipe):
    net = Net()
    peak = net.op("REDUCE_MAX", net.input((1, 8000)), [1], out=(1, 1), keep_dims=True)
    model = net.model(net.op("MUL", peak, [1.0, 0.0], out=(1, 2)))
    about = [metadata.sound("x", 16000)], [metadata.feature("y", "l.txt")], {"l.txt": b"Beep\nHum"}
    Path("yamnet.tflite").write_bytes(metadata.with_metadata(model, *about))
    time = np.arange(3 * 44100) / 44100
    beep = 0.8 * np.sin(3000 * time) * ((time > 1.1) & (time < 1.4))
    soundfile.write("recording.flac", np.stack([beep, beep], axis=1), 44100)
    events, _ = recipe("Find events in a recording")
    assert events.split()[:-1] == "0.750 to 1.750 s Beep".split()
    assert [float(score) > 0.5 for score in column("windows.csv", "score")] == [0, 0, 1, 0, 0, 0]


def test_scoring_a_table(recipe):
    net = Net()
    x = net.input((1, 3), "int8", scale=0.5, name="y")
    Path("sensor.tflite").write_bytes(net.model(x))
    Path("readings.csv").write_text("a,b,c\n1,2,3\n4,5.5,6\n")
    one, _ = recipe("Score a table, or try one value")
    assert "0.5 -1 2" in one
    assert column("scores.csv", "y[1]") == ["2.0", "5.5"]


def test_classifying_text(recipe):
    net, moods = Net(), np.float32([[0, 0], [1, 0], [0, 1]])
    words = net.op("GATHER", moods, net.input((1, 6), "int32"), out=tensor((1, 6, 2)))
    text = metadata.feature("x") | {4: [metadata.tokenizer("v.txt", r"\W+")]}
    files = {"v.txt": b"<PAD> 0\nbad 1\ngood 2", "l.txt": b"Negative\nPositive"}
    model = net.model(net.op("SUM", words, [1], out=(1, 2)))
    described = metadata.with_metadata(model, [text], [metadata.feature("y", "l.txt")], files)
    Path("reviews.tflite").write_bytes(described)
    Path("reviews.txt").write_text("Good, so good.\nA bad one\n")
    one, _ = recipe("Classify text")
    assert one.splitlines()[2].split() == ["1.0000", "1", "Positive"]
    assert column("verdicts.csv", "label") == ["Positive", "Negative"]


def test_checking_a_boards_raw_output(recipe):
    net = Net()
    Path("model.tflite").write_bytes(net.model(net.op("NEG", net.input((1, 2), "int32"))))
    np.int32([1, 2, 3, 4]).tofile("frames.bin")
    np.int32([-1, -2, -3, 4]).tofile("board.bin")
    _, verdict = recipe("Check a board's raw output", [0, 1])
    assert np.fromfile("expected.bin", "int32").tolist() == [-1, -2, -3, -4]
    assert "Differs from board.bin: sample 1," in verdict


def test_sizing_for_a_microcontroller(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    (report,) = recipe("Will it fit my microcontroller?")
    assert "12,288 bytes, peaking at CONV_2D 1" in report


def test_profiling(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    (report,) = recipe("Find where the time goes")
    assert re.search(r"% +2  CONV_2D\n", report)


def test_checking_a_devices_dump(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    shutil.copy(DEMO / "seven.npy", "sample.npy")
    main("compare classifier.tflite -i sample.npy --dump all.npz".split())
    Path("dump").mkdir()
    for name, array in np.load("all.npz").items():
        (array * 2 if name == "pooled" else array).tofile(f"dump/{name}.bin")
    (report,) = recipe("Where does my device go wrong?", [1])
    assert "First wrong: MAX_POOL_2D (operator 2)" in report


def test_checking_before_running_an_old_script(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    (report,) = recipe("Run an old script")
    assert "Operators: 5 cpu" in report


def test_keeping_cases(recipe):
    shutil.copy(DEMO / "digits.tflite", "classifier.tflite")
    for name in ("first.png", "second.png"):
        shutil.copy(DEMO / "seven.png", name)
    *_, tested, updated = recipe("Keep cases for a model")
    assert tested.splitlines()[-1] == updated.splitlines()[-1] == "2 passed, 0 failed"
    assert not list(Path("cases").rglob("*.tflite"))
