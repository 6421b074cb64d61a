"""Labels and score calibration that come with the model."""

import io
import json
import math
import zipfile

import numpy as np
import pytest

from test_models.metadata import boxes, calibrated, feature, with_metadata
from tests.models import Net

EXPORT = {"task": "classify", "imgsz": [8, 8], "names": {0: "cat", 1: "no", 2: "owl"}}


def giving(*outputs):
    """A model that returns these arrays, which are saved as 0.npy, 1.npy and so on."""
    net = Net()
    for position, output in enumerate(outputs):
        np.save(f"{position}.npy", np.float32(output))
    return net.model(*(net.op("ABS", net.input(np.shape(output))) for output in outputs))


def attach(model, name, text):
    content = io.BytesIO(model)
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr(name, text)
    return content.getvalue()


def ranked(shell, model):
    (output,) = shell("m.tflite -i 0.npy --json", model).json["outputs"]
    return output["top"]


def with_sigmoids(scores, text, *options):
    about = calibrated(feature("y"), "c.csv", *options)
    return with_metadata(giving([scores]), [feature("x")], [about], {"c.csv": text.encode()})


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_ultralytics_names_are_found_in_each_export_format(shell):
    model, literal = giving([[0.1, 0.7, 0.2]]), {"temp_meta.txt": str(EXPORT).encode()}
    for exported in (
        attach(model, "metadata.json", json.dumps(EXPORT)),
        attach(model, "metadata.yaml", "names:\n  0: cat\n  1: no\n  2: owl\n"),
        with_metadata(model, [feature("x")], [feature("y", "temp_meta.txt")], literal),
    ):
        assert [guess["label"] for guess in ranked(shell, exported)] == ["no", "owl", "cat"]


@pytest.mark.parametrize(("shape", "export"), [((1, 7, 3), EXPORT), ((1, 3), {"by": "me"})])
def test_an_export_file_ranks_only_scores_that_it_names(shell, shape, export):
    model = attach(giving(np.ones(shape)), "metadata.json", json.dumps(export))
    ending = shell("m.tflite -i 0.npy --json", model)
    assert ("top" in ending.json["outputs"][0], ending.err) == (False, "")


@pytest.mark.parametrize(
    ("transformation", "g"),
    list(enumerate([lambda x: x, math.log, lambda x: math.log(x / (1 - x))])),
)
def test_classes_are_ranked_by_calibrated_score(shell, transformation, g):
    text = "0.5,2,-1\r\n\r\n1,1,3,0.1\r\n1,1,3,0.25\r\n"
    top = ranked(shell, with_sigmoids([0.75, 0.5, 0.125, 0.25, 0.9], text, transformation, 0.0625))
    first, third = 0.5 * sigmoid(2 * g(0.75) - 1), sigmoid(g(0.125) + 3)
    assert [guess["index"] for guess in top] == [2, 0, 1, 3, 4]
    assert [guess["score"] for guess in top] == pytest.approx([third, first, *[0.0625] * 3])
    assert top[0]["stored"] == 0.125


def test_scores_of_zero_and_one_calibrate_to_the_ends(shell):
    top = ranked(shell, with_sigmoids([0, 1], "0.5,1,0\n0.5,1,0", 2))
    assert [guess["score"] for guess in top] == pytest.approx([0.5, 0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1,1,0\n1,1", "line 2"), ("-1,1,0\n", "line 1"), ("1,1,0", "each of 2 classes")],
)
def test_a_damaged_calibration_is_a_warning(shell, text, cause):
    ending = shell("m.tflite -i 0.npy --top 1 --json", with_sigmoids([0.25, 0.75], text))
    assert ending.json["outputs"][0]["top"][0]["score"] == 0.75
    assert cause in ending.err


def test_detections_are_calibrated_by_their_class_before_the_threshold(shell):
    model = giving([[[0, 0, 1, 1]] * 3], [[0.9, 0.25, 0.9]], [[0, 1, 7]])
    about = [
        boxes("location", [0, 1, 2, 3]),
        calibrated(feature("score"), "c"),
        feature("category"),
    ]
    model = with_metadata(model, [feature("x")] * 3, about, {"c": b"1,1,-5\n1,4,1"})
    (found,) = shell("m.tflite -i 0.npy 1.npy 2.npy --json", model).json["detections"]
    assert (found["index"], found["score"]) == (1, pytest.approx(sigmoid(2)))
