"""Detectors and poses, on small models whose outputs are constants."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import tflrun
from test_models.metadata import feature, flatbuffer, picture, thresholded, with_metadata
from tests.heads import CELLS, SIDE, exported, returning, yolov8
from tflrun.postprocess.labels import parse_labels

# Centre, size, class and score. The second overlaps the first, and the third is of another class.
BOXES = [
    (0.5, 0.5, 0.5, 0.25, 1, 0.9),
    (0.51, 0.5, 0.5, 0.25, 1, 0.8),
    (0.5, 0.5, 0.5, 0.25, 0, 0.7),
    (0.1, 0.1, 0.1, 0.1, 1, 0.4),
]
EDGES = [0.25, 0.375, 0.75, 0.625]


@pytest.fixture
def run(shell):
    Image.new("RGB", (SIDE, SIDE), "red").save("square.png")
    Image.new("RGB", (4 * SIDE, 2 * SIDE), "red").save("wide.png")
    return lambda model, line="-i square.png": shell(f"m.tflite --json {line}", model)


def found(ending):
    return [(d["index"], round(d["score"], 3)) for d in ending.json["detections"]]


def yolov5(boxes):
    head = np.zeros((1, 3 * CELLS, 7), "float32")
    for row, (*box, index, score) in zip(head[0], boxes, strict=False):
        row[:5], row[5 + index] = (*box, 0.95), score / 0.95
    return head


def end_to_end(boxes):
    head = np.zeros((1, 300, 6), "float32")
    head[0, :2] = [(*EDGES, score, index) for *_, index, score in boxes[::2]]
    return head


@pytest.mark.parametrize("scale", [1, SIDE], ids=["fractions", "pixels"])
@pytest.mark.parametrize("build", [yolov5, yolov8, end_to_end])
def test_yolo_heads_are_known_by_their_shape(build, scale, run):
    head = build(BOXES)
    (head[0, :4] if build is yolov8 else head[0, :, :4])[...] *= scale
    ending = run(returning(head))
    assert found(ending) == [(1, 0.9), (0, 0.7)]
    assert_allclose([d["box"] for d in ending.json["detections"]], [EDGES] * 2, atol=1e-6)
    assert "by its shape" in ending.err
    assert "divided the pixels by 255" in ending.err


def test_the_flags_that_tune_a_head(run):
    model = returning(yolov8(BOXES))
    assert found(run(model, "-i square.png --threshold 0.3")) == [(1, 0.9), (0, 0.7), (1, 0.4)]
    assert found(run(model, "-i square.png --iou 0.99 --top 2")) == [(1, 0.9), (1, 0.8)]
    assert "detections" not in run(model, "-i square.png --head none").json
    for flag in ("--iou 50", "--head yolo", "--resize fill"):
        assert run(model, f"-i square.png {flag}").status == 2


def test_a_quantized_head_and_nan(run):
    head = yolov8(BOXES)
    stored = np.rint(head * 200).astype("uint8")
    assert found(run(returning(stored, scale=1 / 200))) == [(1, 0.9), (0, 0.7)]
    head[0, 0, 0] = head[0, 4, 2] = np.nan
    assert found(run(returning(head))) == [(1, 0.8)]


@pytest.mark.parametrize(
    ("flags", "box"),
    [
        ("", [0.25, 0.25, 0.75, 0.75]),
        ("--resize stretch", EDGES),
        ("--resize crop", [0.375, 0.375, 0.625, 0.625]),
    ],
)
@pytest.mark.parametrize("given", ["wide.png", "wide.png --stream", "'wide.*' --stream"])
def test_boxes_are_mapped_back_to_the_picture(given, flags, box, run):
    ending = run(exported(returning(yolov8(BOXES)), "detect"), f"-i {given} {flags}")
    result = ending.json[0] if "--stream" in given else ending.json
    assert [d["label"] for d in result["detections"]] == ["dog", "cat"]
    assert_allclose(result["detections"][0]["box"], box, atol=1e-6)
    assert "by its shape" not in ending.err


def test_a_pose_head_needs_its_task_or_a_flag(run):
    head = np.zeros((1, 56, CELLS), "float32")
    head[0, :, 3] = [0.5, 0.5, 0.5, 0.25, 0.9, *[SIDE / 4, SIDE / 4, 0.8] * 17]
    unknown = run(returning(head))
    assert ("detections" in unknown.json, "--head yolov8-pose" in unknown.err) == (False, True)
    told = exported(returning(head), "pose", names=["person"], kpt_shape=[17, 3])
    for ending in run(told, "-i wide.png"), run(returning(head), "-i wide.png --head yolov8-pose"):
        (body,) = ending.json["detections"]
        assert body["keypoints"] == [pytest.approx({"x": 0.25, "y": 0, "score": 0.8})] * 17


def test_mask_weights_are_not_scores(run):
    head = np.concatenate([yolov8(BOXES), np.full((1, 4, CELLS), 3, "float32")], axis=1)
    model = exported(returning(np.zeros((1, 16, 16, 4), "float32"), head), "segment")
    assert found(run(model)) == [(1, 0.9), (0, 0.7)]


@pytest.mark.parametrize(
    ("head", "kind"),
    [(yolov8(BOXES).transpose(0, 2, 1), "yolov8"), (end_to_end(BOXES)[:, :50], "end-to-end")],
)
def test_an_ambiguous_head_names_its_flag(head, kind, run):
    line = "-i square.png --std 255"
    ending = run(returning(head), line)
    assert ("detections" in ending.json, f"--head {kind}" in ending.err) == (False, True)
    assert found(run(returning(head), f"{line} --head {kind}")) == [(1, 0.9), (0, 0.7)]


def test_blazeface_blends_the_boxes_of_one_face(run):
    offsets, logits = np.zeros((1, 224, 6), "float32"), np.full((1, 224, 1), -200, "float32")
    # Two anchors of the cell in row 1 and column 2 of the finer grid, and one of the coarser.
    offsets[0, 20], offsets[0, 21] = [0, 0, 16, 8, 4, 4], [4, 0, 16, 8, 4, 4]
    offsets[0, -1] = [0, 0, 8, 8, 0, 0]
    logits[0, [20, 21, -1], 0] = 2, 2, 1
    first, second = run(returning(logits, offsets), "-i square.png --std 1").json["detections"]
    assert_allclose(np.multiply(first["box"], SIDE), [14, 8, 30, 16], atol=1e-4)
    assert first["keypoints"] == [pytest.approx({"x": 0.375, "y": 0.25, "score": 0.880797})]
    assert_allclose(np.multiply(second["box"], SIDE), [52, 52, 60, 60], atol=1e-4)


def anchored(anchors, classes):
    def bits(*numbers):
        return list(np.float32(numbers).view("uint32"))

    offsets, scores = np.zeros((1, 2, 4), "float32"), np.zeros((1, 2, classes), "float32")
    offsets[0, 1], scores[0, 1, 1] = [5, -10, 0, 4 * np.log(2)], 0.3  # y, x, height, width
    options = {0: np.uint32(classes), 1: np.uint32(2), 2: np.uint32(4), 10: np.uint8(1)}
    options |= dict(enumerate(bits(10, 5, 4, 2), 6))
    listed = [dict(enumerate(bits(*anchor))) for anchor in anchors]
    custom = {0: "DETECTOR_METADATA", 1: flatbuffer({1: {0: {0: listed}}, 2: options}, b"V001")}
    return with_metadata(
        returning(scores, offsets),
        [picture("x", [0], [255])],
        [thresholded(feature("score", "l.txt"), 0.25), feature("location")],
        {"l.txt": "\n".join("abcd"[:classes]).encode()},
        subgraph={9: [custom]},
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_anchors_and_the_threshold_come_from_the_metadata(classes, run):
    model = anchored([(0.1, 0.1, 0.1, 0.1), (0.5, 0.4, 0.1, 0.2)], classes)
    (only,) = run(model).json["detections"]
    assert (only["label"], only["box"]) == ("b", pytest.approx([0.3, 0.5, 0.5, 0.7]))
    assert found(run(model, "-i square.png --threshold 0.5")) == []


def test_anchors_that_do_not_match_are_a_warning(run):
    ending = run(anchored([(0.1, 0.1, 0.1, 0.1)], 2))
    assert ("detections" in ending.json, "do not match" in ending.err) == (False, True)


@pytest.mark.parametrize(("flag", "count"), [("", 1), ("--threshold 0.1", 2), ("--threshold 1", 0)])
def test_the_metadata_leaves_out_low_classes(flag, count, run, shell):
    about, scores = thresholded(feature("y", "l.txt"), 0.4), np.float32([[0.05, 0.7, 0.25]])
    model = with_metadata(returning(scores), [feature("x")], [about], {"l.txt": b"a\nb\nc"})
    assert len(run(model, f"--random {flag}").json["outputs"][0]["top"]) == count
    assert ("no class" in shell(f"m.tflite --random {flag}").out) == (not count)


def test_movenet_gives_keypoints_and_draws_them(run):
    body = np.tile(np.float32([0.375, 0.25, 0.9]), (17, 1))
    body[1] = 0.5, 0.75, 0.1
    line = "-i wide.png --std 1 --resize letterbox --draw out.png"
    keypoints = run(returning(body[None, None]), line).json["keypoints"]
    assert len(keypoints) == 17
    assert keypoints[0] == pytest.approx({"x": 0.25, "y": 0.25, "score": 0.9})
    with Image.open("out.png") as drawn:
        assert drawn.getpixel((drawn.width // 4, drawn.height // 4)) == (255, 255, 255)
        assert drawn.getpixel((3 * drawn.width // 4, drawn.height // 2)) == (255, 0, 0)
    bodies = np.zeros((1, 6, 56), "float32")
    bodies[0, 2] = [*body.ravel(), 0.375, 0.25, 0.625, 0.75, 0.8]
    (one,) = run(returning(bodies), line).json["detections"]
    assert (one["box"], one["keypoints"]) == ([0.25, 0.25, 0.75, 0.75], keypoints)


@pytest.mark.parametrize(("how", "share", "tinted"), [("letterbox", 1, 1), ("crop", 0.5, 0.25)])
def test_a_mask_covers_what_the_model_saw(how, share, tinted, run):
    mask = np.zeros((1, 32, 32, 1), "float32")
    mask[0, 8:24] = 1
    ending = run(returning(mask), f"-i wide.png --std 1 --resize {how} --draw out.png")
    assert {r["index"]: r["share"] for r in ending.json["outputs"][0]["regions"]}[1] == share
    green = np.asarray(Image.open("out.png"))[..., 1] > 20
    assert green.mean() == pytest.approx(tinted, abs=0.03)


@pytest.mark.parametrize(
    "text",
    [
        'item {\n name: "/m/1"\n id: 1\n display_name: "cat"\n keypoints { id: 9 }\n}\n'
        "# item { id: 2 }\nitem{ id: 3 name: 'dog' }",
        "item { id: 0 name: 'background' } item { id: 1 name: 'cat' } item { id: 3 name: 'dog' }",
        "item { id: 0, name: 'cat' }\r\nitem { id: 2, name: 'dog' }",
    ],
)
def test_label_maps(text):
    assert parse_labels(text.encode(), "x.pbtxt").by_class() == {0: "cat", 2: "dog"}


def test_python_reads_decodes_and_draws_as_the_command_line_does(run):
    content = exported(returning(yolov8(BOXES)), "detect")
    printed = run(content, "-i wide.png --draw out.png").json["detections"]
    model = tflrun.load(content, "reference")
    decoder = tflrun.Decoder(model)
    (streamed,) = tflrun.read_stream(model, "wide.*", keep_pictures=True)
    for sample in tflrun.read(model, Path("wide.png"), std=255), streamed:
        results = decoder.decode(model.run(*sample), sample)
        assert [list(d.box) for d in results.detections] == [d["box"] for d in printed]
        assert decoder.draw(results, sample).tobytes() == Image.open("out.png").tobytes()
    (outputs,) = model.stream([streamed])
    assert tflrun.Decoder(model, labels=["a", "b"]).decode(outputs).detections[0].label == "b"
    with pytest.raises(tflrun.InputError, match="no option 'size'"):
        tflrun.read(model, "wide.png", size=3)
