"""`tflrun eval` of detectors, against pycocotools used in the plain way."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests import heads

# Each picture gets the same detections: a dog in the middle, and a cat at the left.
DOG, CAT = (0.5, 0.5, 0.5, 0.25, 1, 0.9), (0.2, 0.5, 0.2, 0.2, 0, 0.6)
EXACT = [(18, [50, 25, 100, 50]), (17, [20, 30, 40, 40])]  # in a letterboxed 200 by 100 picture


def detector(*boxes):
    return heads.exported(heads.returning(heads.yolov8(boxes)), "detect")


def annotations(*pictures):
    """Save COCO's layout. Each picture is a list of categories and boxes."""
    for folder in ("annotations", "val"):
        Path(folder).mkdir(exist_ok=True)
    content = {
        "info": {},
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": n} for i, n in {0: "pets", 18: "Dog", 17: "Cat"}.items()],
    }
    for number, boxes in enumerate(pictures):
        Image.new("RGB", (200, 100)).save(f"val/{number}.png")
        picture = {"id": 900 - number, "file_name": f"{number}.png", "width": 200, "height": 100}
        content["images"].append(picture)
        for category, box, *crowd in boxes:
            entry = {"image_id": picture["id"], "category_id": category, "bbox": box}
            entry |= {"id": len(content["annotations"]) + 1, "area": box[2] * box[3]}
            content["annotations"].append(entry | {"iscrowd": sum(crowd)})
    return content


def evaluate(shell, content, arguments="", model=None):
    Path("annotations/instances_val.json").write_text(json.dumps(content))
    line = f"eval m.tflite {arguments} --data annotations/instances_val.json"
    return shell(line, model or detector(DOG, CAT))


def test_boxes_are_mapped_back_to_the_picture(shell):
    ending = evaluate(shell, annotations(EXACT), "--min-accuracy 0.99")
    assert (ending.status, ending.rows[2]) == (0, "100.00% 100.00% 100.00% m.tflite")


@pytest.mark.parametrize("first_id", [0, 1])
def test_the_figures_are_those_of_pycocotools(shell, rng, first_id):
    def moved(category, box):
        return category, (box + rng.normal(0, 4, 4)).tolist(), int(rng.random() < 0.1)

    content = annotations(EXACT, [], *([moved(*each) for each in EXACT] for _ in range(20)))
    for number, entry in enumerate(content["annotations"], first_id):
        entry["id"] = number
    weak = [(*rng.uniform(0.2, 0.6, 4), at % 2, rng.random() ** 4) for at in range(30)]
    ending = evaluate(shell, content, "--output found.json --json", detector(DOG, CAT, *weak))
    truth = COCO("annotations/instances_val.json")
    oracle = COCOeval(truth, truth.loadRes("found.json"), "bbox")
    for step in (oracle.evaluate, oracle.accumulate, oracle.summarize):
        step()
    (found,) = ending.json["models"]
    assert 0.05 < found["accuracy"] < 0.9
    assert [found[key] for key in ("accuracy", "map50", "map75")] == oracle.stats[:3].tolist()
    assert np.mean([each["accuracy"] for each in found["classes"]]) == pytest.approx(
        oracle.stats[0]
    )
    assert ("id 0" in ending.err) == (first_id == 0)


@pytest.mark.parametrize(
    ("boxes", "accuracy", "agreement"),
    [([DOG, (*CAT[:5], 0.3)], 1, 1), ([DOG], 0.5, 0), ([], 0, 0)],
)
def test_two_detectors(shell, boxes, accuracy, agreement):
    Path("other.tflite").write_bytes(detector(*boxes))
    found = evaluate(shell, annotations(EXACT), "other.tflite --json").json
    assert [each["accuracy"] for each in found["models"]] == pytest.approx([1, accuracy])
    assert (found["agreement"], len(found["disagreements"])) == (agreement, 1 - agreement)
    report = evaluate(shell, annotations(EXACT), "other.tflite")
    assert report.rows[-1].startswith("1 Dog, 1 Cat") == (not agreement)


def test_a_detector_without_names(shell):
    content, model = annotations(EXACT), heads.returning(heads.yolov8([DOG, CAT]))
    shifted = evaluate(shell, content, "--label-offset -17 --json", model)
    del content["categories"][0]
    ordered = evaluate(shell, content, "--json", model)
    assert "in order of id" in ordered.err
    assert [e.json["models"][0]["accuracy"] for e in (shifted, ordered)] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("key", "changes", "complaint"),
    [
        ("images", {"file_name": "lost.png"}, "there is no file 'lost.png'"),
        ("images", {"width": 0}, "must be above 0"),
        ("images", {"width": None}, "its images are not in COCO's format"),
        ("annotations", {"bbox": [1, 2, 3]}, "its annotations are not in COCO's format"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "is not a left, top, width and height"),
        ("annotations", {"image_id": 5}, "an image or a category that is not listed"),
        ("categories", {"name": "kitten"}, "no class matches 'kitten'"),
    ],
)
def test_bad_annotations(shell, key, changes, complaint):
    content = annotations(EXACT)
    content[key][-1] |= changes
    ending = evaluate(shell, content)
    assert (ending.status, complaint in ending.err) == (2, True), ending.err


def test_the_data_must_suit_the_model(shell):
    assert "must have lists of images" in evaluate(shell, annotations() and []).err
    classifier = Path("digits.tflite").read_bytes()
    assert "need a detector" in evaluate(shell, annotations(EXACT), model=classifier).err
    np.savez("test.npz", x=[0], y=[0])
    assert "it is a detector" in shell("eval m.tflite --data test.npz", detector()).err


def test_a_missing_extra_is_named(shell, monkeypatch):
    monkeypatch.delitem(sys.modules, "tflrun.devtools.evaluation.detection", raising=False)
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    ending = evaluate(shell, annotations(EXACT))
    assert (ending.status, "pip install 'tflrun[coco]'" in ending.err) == (2, True)
