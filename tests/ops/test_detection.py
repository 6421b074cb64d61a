import numpy as np
import pytest

import tflrun
from tests.models import Net, litert, tensor
from tests.one_operator import One
from tflrun import InputError, ModelError

DETECTION = "TFLite_Detection_PostProcess"
OPTIONS = {
    "max_detections": 40, "max_classes_per_detection": 1, "num_classes": 3,
    "nms_score_threshold": 0.2, "nms_iou_threshold": 0.3, "detections_per_class": 25,
    "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0,
}  # fmt: skip


def detector(rng, scores, **options):
    count = scores.shape[1]
    encodings = rng.normal(size=(1, count, 4)).astype("float32")
    anchors = np.hstack([rng.random((count, 2)), np.full((count, 2), 0.25)]).astype("float32")
    return One(DETECTION, encodings, scores, anchors, out=["float32"] * 4, **OPTIONS | options)


def tied_scores(rng, *shape):
    return (rng.integers(0, 16, shape) / 16).astype("float32")


@pytest.mark.parametrize("regular", [False, True])
def test_many_tied_candidates_come_in_litert_s_order(rng, regular):
    detector(rng, tied_scores(rng, 1, 900, 4), use_regular_nms=regular).matches_litert(1e-6)


def test_a_class_gives_no_more_than_its_share(rng):
    scores = tied_scores(rng, 1, 900, 3) * np.float32([1, 0.5, 0.3])
    detector(rng, scores, use_regular_nms=True, detections_per_class=15).matches_litert(1e-6)


def test_a_detection_may_have_several_classes(rng):
    scores = rng.random((1, 900, 3), "float32")
    detector(rng, scores, max_classes_per_detection=2).matches_litert(1e-6)


@pytest.mark.parametrize("regular", [False, True])
def test_finding_nothing_gives_zeros(rng, regular):
    one = detector(rng, np.zeros((1, 5, 3), "float32"), use_regular_nms=regular)
    one.gives(np.zeros((1, 40, 4)), np.zeros((1, 40)), np.zeros((1, 40)), [0])


def test_counts_may_be_stored_as_floats(rng):
    options = {"max_detections": 20.5, "max_classes_per_detection": 2.0, "num_classes": 3.0}
    detector(rng, rng.random((1, 300, 3), "float32"), **options).matches_litert(1e-6)


@pytest.mark.parametrize(("encoding", "anchor"), [(3, 4), (4, 5)])
def test_a_box_has_four_numbers(encoding, anchor):
    operands = (np.ones(shape, "float32") for shape in ((1, 9, encoding), (1, 9, 3), (9, anchor)))
    One(DETECTION, *operands, out=["float32"] * 4, **OPTIONS).fails(ModelError, "do not describe")


def test_suppression_refuses_integer_scores():
    boxes, scores = np.ones((2, 4), "float32"), np.ones(2, "uint8")
    limits = np.int32(2), np.float32(0.5), np.float32(0)
    one = One("NON_MAX_SUPPRESSION_V4", boxes, scores, *limits, out=["int32"] * 2)
    one.fails(ModelError, "must be float32")


def test_options_that_are_missing_are_named(rng):
    one = One(DETECTION, *detector(rng, tied_scores(rng, 1, 5, 3)).inputs, num_classes=3)
    one.fails(ModelError, "options lack max_detections, nms_iou_threshold")
    detector(rng, tied_scores(rng, 1, 5, 7)).fails(ModelError, "of 3 classes")


@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_suppression_breaks_ties_as_litert_does(rng, sigma):
    corners = rng.random((200, 2), "float32")
    boxes, scores = np.hstack([corners, corners + 0.2]), tied_scores(rng, 200)
    out = ["int32", "float32", "int32"]
    One("NON_MAX_SUPPRESSION_V5", boxes, scores, 60, 0.4, 0.1, sigma, out=out).matches_litert(1e-6)


def test_a_box_without_area_is_chosen_once():
    boxes, scores = np.float32([[0, 0, 1, 1], [2, 2, 2, 2]]), np.float32([0.5, 0.9])
    One("NON_MAX_SUPPRESSION_V4", boxes, scores, 3, 0.5, 0.0, out=["int32"] * 2).gives([1, 0, 0], 2)


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_detector_of_real_size(rng, regular, tied):
    scores = tied_scores(rng, 1, 8400, 91) if tied else rng.random((1, 8400, 91), "float32") ** 9
    options = {"num_classes": 90, "max_detections": 100, "nms_iou_threshold": 0.5}
    detector(rng, scores, use_regular_nms=regular, **options).matches_litert_on_cpu(1e-6)


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize(
    ("anchors", "options"),
    [
        (1, {}),
        (16, {"nms_score_threshold": 0.0, "nms_iou_threshold": 1.0}),
        (300, {"max_detections": 1}),
        (300, {"detections_per_class": 1}),
        (300, {"max_classes_per_detection": 5}),
        (3000, {"max_detections": 2000, "detections_per_class": 2000}),
    ],
)
def test_spare_rows_and_odd_scores_are_as_in_the_reference(rng, regular, anchors, options):
    scores = tied_scores(rng, 1, anchors, 4)
    scores.flat[5::7] = rng.choice([np.nan, np.inf, -np.inf, -0.0], scores.flat[5::7].size)
    one = detector(rng, scores, use_regular_nms=regular, **options)
    for actual, expected in zip(one.run("cpu"), one.run("reference"), strict=True):
        np.testing.assert_allclose(actual, expected, 0, 1e-6)


def scattered_boxes(rng, count):
    """Boxes of every size, with their corners in any order."""
    corners = rng.uniform(0, 640, (count, 2))
    return np.hstack([corners, corners + rng.uniform(-150, 150, (count, 2))]).astype("float32")


@pytest.mark.parametrize("sigma", [0.0, 0.3, np.array(0, "float32"), np.array(0.3, "float32")])
@pytest.mark.parametrize(("count", "limit"), [(8400, 100), (8400, 8400), (1, 3), (17, 16)])
@pytest.mark.parametrize("tied", [False, True])
def test_suppression_of_real_size(rng, sigma, count, limit, tied):
    scores = tied_scores(rng, count) if tied else rng.random(count, "float32")
    operands = scattered_boxes(rng, count), scores, limit, 0.45, 0.25, sigma
    one = One("NON_MAX_SUPPRESSION_V5", *operands, out=["int32", "float32", "int32"])
    one.matches_litert_on_cpu(1e-6)


def test_each_class_may_have_a_suppression_of_its_own(rng):
    """The kernels differ only in their buffers, so they share one routine."""
    net = Net()
    boxes, results = net.input((500, 4)), []
    for _ in range(3):
        out = [tensor((20,), "int32"), tensor((), "int32")]
        scores = net.op("NEG", net.input((500,)))
        chosen, count = net.op("NON_MAX_SUPPRESSION_V4", boxes, scores, 20, 0.2, 0.1, out=out)
        results += [net.op("GATHER", boxes, chosen, out=tensor((20, 4)), axis=0), count]
    file = net.model(*results)
    inputs = [scattered_boxes(rng, 500), *(-tied_scores(rng, 500) for _ in range(3))]
    model = tflrun.load(file, "cpu", strict=True)
    for actual, expected in zip(model.run(*inputs), litert(file, *inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_the_limit_and_the_thresholds_may_be_inputs(rng):
    given = np.array(20, "int32"), np.array(0.3, "float32"), np.array(-np.inf, "float32")
    operands = scattered_boxes(rng, 50), tied_scores(rng, 50) - 0.5, *given
    One("NON_MAX_SUPPRESSION_V4", *operands, out=["int32"] * 2).matches_litert_on_cpu()


@pytest.mark.parametrize(("count", "limit", "floor"), [(0, 2, 0.0), (5, 0, 0.0), (5, 2, 2.0)])
def test_suppression_may_choose_nothing(rng, count, limit, floor):
    operands = scattered_boxes(rng, count), tied_scores(rng, count), limit, 0.5, floor
    One("NON_MAX_SUPPRESSION_V4", *operands, out=["int32"] * 2).gives([0] * limit, 0)


def test_a_negative_sigma_fails_the_run(rng):
    operands = scattered_boxes(rng, 5), tied_scores(rng, 5), 3, 0.5, 0.0, np.array(-1, "float32")
    one = One("NON_MAX_SUPPRESSION_V5", *operands, out=["int32", "float32", "int32"])
    one.fails(InputError, "may not be negative")
