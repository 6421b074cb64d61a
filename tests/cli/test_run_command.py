from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from test_models import metadata
from test_models.opcases.ir import DETECTION
from tests.models import Net, litert, tensor


def echo(*shape, **fields):
    net = Net()
    return net.model(net.input(shape, **{"name": "x", **fields}))


def seeing(*outputs, about=None, files=None):
    """A model that takes a picture, and gives these constants."""
    net = Net()
    net.input((1, 8, 8, 3), "uint8")
    content = net.model(*(net.op("RESHAPE", array, list(array.shape)) for array in outputs))
    return metadata.with_metadata(content, [], about, files) if about else content


def test_the_demo_names_its_sample_on_every_backend(shell, backend):
    ending = shell(f"digits.tflite --input seven.png --top 2 --backend {backend} --strict -o y.npy")
    assert ending.rows[:3] == ["scores float32[1, 10]", "score class label", "1.0000 7 seven"]
    assert len(ending.rows) == 4
    (expected,) = litert(Path("digits.tflite").read_bytes(), np.load("seven.npy"))
    np.testing.assert_allclose(np.load("y.npy"), expected, rtol=1e-4)


def test_nchw_gives_the_same_results_on_every_backend(shell, backend, rng):
    net = Net()
    weights, bias = rng.integers(-3, 3, (2, 1, 1, 3)).astype("float32"), np.zeros(2, "float32")
    x = net.input((1, 4, 5, 3))
    model = net.model(net.op("CONV_2D", x, weights, bias, out=(1, 4, 5, 2), stride_h=1, stride_w=1))
    nchw = rng.integers(9, size=(1, 3, 4, 5)).astype("float32")
    np.save("x.npy", nchw)
    (output,) = shell(f"m.tflite -i x.npy --layout nchw -b {backend} --json", model).json["outputs"]
    assert output["values"] == litert(model, nchw.transpose(0, 2, 3, 1).copy())[0].tolist()


def test_json_is_alone_on_standard_output(shell):
    ending = shell("digits.tflite --input seven.png --json")
    (output,) = ending.json["outputs"]
    assert (output["name"], output["shape"], output["dtype"]) == ("scores", [1, 10], "float32")
    assert output["top"][0]["label"] == "seven"
    assert ending.err.startswith("note: input 'image': normalized")


def test_json_has_no_bare_nan(shell):
    np.save("x.npy", np.float32([np.nan, -np.inf, 1]))
    (output,) = shell("m.tflite -i x.npy --json", echo(3)).json["outputs"]
    assert output["values"] == ["NaN", "-Infinity", 1]


def test_real_values_stand_beside_quantized_ones(shell):
    np.save("x.npy", np.int8([-1, 3]))
    rows = shell("m.tflite -i x.npy -o y.npy", echo(2, dtype="int8", scale=0.5, zero_point=1)).rows
    assert rows == ["x int8[2] scale 0.5, zero point 1", "real -1 1", "stored -1 3"]
    assert np.load("y.npy").dtype == "int8"
    shell("m.tflite -i x.npy -o y.npy --dequantize")
    np.testing.assert_array_equal(np.load("y.npy"), np.float32([-1, 1]), strict=True)


def test_a_long_output_is_summed_up(shell):
    np.save("x.npy", np.float32([*range(98), np.nan, np.inf]))
    rows = shell("m.tflite -i x.npy", echo(100)).rows
    assert rows[1:] == [
        "values 0 1 2 3 ... 96 97 nan inf",
        "range 0 to 97, mean 48.5; 1 NaN, 1 infinite",
    ]


def test_several_files_follow_one_flag_and_outputs_keep_their_names(shell):
    net = Net()
    a, b = net.input((1,), name="a"), net.input((1,), name="b")
    model = net.model(net.op("SUB", a, b, out=tensor((1,), name="z")), a)
    np.save("1.npy", np.float32([1]))
    np.save("5.npy", np.float32([5]))
    ending = shell("--input b=1.npy a=5.npy m.tflite --output y.npz", model)
    assert "input 0 'a' (float32[1]) takes 5.npy" in ending.err
    assert [(name, y.item()) for name, y in np.load("y.npz").items()] == [("z", 4), ("a", 5)]


def test_labels_from_a_file_rank_each_row_of_a_batch(shell):
    np.save("x.npy", np.float32([[1, 2, np.nan], [5, 4, 3]]))
    Path("l.txt").write_text("a\nb\nc")
    rows = shell("m.tflite -i x.npy --labels l.txt --top 1", echo(2, 3)).rows
    assert rows[1:] == ["row score class label", "0 2.0000 1 b", "1 5.0000 0 a"]


def test_labels_that_the_model_has_for_another_output_rank_nothing(shell):
    about = [metadata.feature("landmarks", "l.txt")]
    model = seeing(np.float32([[1, 2, 3]]), about=about, files={"l.txt": b"left\nright"})
    ending = shell("m.tflite --random", model)
    assert ending.rows[1] == "values 1 2 3"
    assert "ignoring the model's labels" in ending.err


def test_detections_by_the_operator_whatever_the_order_of_outputs(shell):
    net = Net()
    net.input((1, 8, 8, 3), "uint8")
    outputs = [tensor((1, 2, 4)), tensor((1, 2)), tensor((1, 2)), tensor((1,))]
    scores, anchors = (
        net.input((1, 2, 3)),
        np.float32([[0.5, 0.25, 0.5, 0.25], [0.9, 0.9, 0.1, 0.1]]),
    )
    options = dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale", "nms_iou_threshold"], 1.0)
    options |= {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 2}
    offsets = np.zeros((1, 2, 4), "float32")
    net.op(DETECTION, offsets, scores, anchors, out=outputs, nms_score_threshold=0.0, **options)
    np.save("s.npy", np.float32([[[0, 0, 0.75], [0, 0.25, 0]]]))
    Image.new("RGB", (401, 401)).save("p.png")
    Path("l.txt").write_text("cat\ndog")
    ending = shell("m.tflite -i p.png s.npy --labels l.txt --draw d.png", net.model(*outputs[::-1]))
    assert ending.rows[2:] == ["0.750 0.125 0.250 0.375 0.750 1 dog"]
    drawn = np.asarray(Image.open("d.png")).any(axis=2)
    assert np.flatnonzero(drawn[200]).tolist() == [50, 51, 149, 150]
    assert np.flatnonzero(drawn[:, 140]).max() == 300
    assert len(shell("m.tflite -i p.png s.npy --threshold 0.2 --json").json["detections"]) == 2


def test_detections_by_the_metadata(shell):
    names = ("score", "category", "number of detections")
    about = [metadata.boxes("location", [1, 0, 3, 2]), *map(metadata.feature, names)]
    arrays = [[[0, 0.25, 0.5, 1]] * 2, [1, 1], [3, 4], 1]
    model = seeing(*(np.float32([array]) for array in arrays), about=about)
    found = shell("m.tflite --random --json", model).json["detections"]
    assert found == [{"index": 3, "label": None, "score": 1, "box": [0.25, 0, 1, 0.5]}]


@pytest.mark.parametrize("form", ["indices", "scores", "probability"])
def test_a_mask_is_summed_up_and_drawn(form, shell):
    classes = np.zeros((1, 8, 8), "int32")
    classes[0, 4:, 4:] = 1
    scores = np.eye(2, dtype="float32")[classes]
    output = {"indices": classes, "scores": scores, "probability": scores[..., 1:]}[form]
    Image.new("RGB", (400, 400)).save("p.png")
    ending = shell("m.tflite -i p.png --draw d.png", seeing(output))
    assert [row.split()[:2] for row in ending.rows[2:]] == [["75.0%", "0"], ["25.0%", "1"]]
    drawn = np.asarray(Image.open("d.png")).any(axis=2)
    assert drawn[[300, 300, 100], [300, 100, 300]].tolist() == [True, False, False]


@pytest.mark.filterwarnings("default")
def test_a_decoder_warns_as_tflrun_does(shell):
    Image.open("seven.png").save("x.jpg", exif=b"Exif\0\0MM\0*\0\0\2\4")
    ending = shell("digits.tflite -i x.jpg")
    assert (ending.status, "warning: Corrupt EXIF" in ending.err) == (0, True)


def test_a_plugin_supplies_an_operator(shell, monkeypatch):
    from tflrun.ops import registry

    monkeypatch.setattr(registry, "_operations", dict(registry.operations()))
    net = Net()
    np.save("x.npy", np.float32([2]))
    assert shell("m.tflite -i x.npy", net.model(net.op("Cube", net.input((1,))))).status == 3
    Path("cube.py").write_text("import tflrun\ntflrun.custom_op('Cube')(lambda x: x**3)")
    assert shell("m.tflite -i x.npy --plugin cube.py").rows[1] == "values 8"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("digits.tflite", 2, "0  image  float32[?, 8, 8, 1]"),
        ("missing.tflite --random", 2, "missing.tflite"),
        ("inspct digits.tflite", 2, "did you mean 'inspect'"),
        ("digits.tflite --rndom", 2, "--random"),
        ("digits.tflite --random --backend tpu", 2, "no backend 'tpu'"),
        ("digits.tflite --random --op-backend CONV_2D", 2, "KEY=BACKEND"),
        ("digits.tflite --random --precision int8", 2, "float32 or float16"),
        ("digits.tflite --random --layout chw", 2, "nhwc or nchw"),
        ("digits.tflite --random --mean x", 2, "--mean takes a number"),
        ("digits.tflite --random --std 0", 2, "must not be 0"),
        ("digits.tflite --random --batch 2", 2, "go with --stream"),
        ("digits.tflite --random --plugin missing.py", 2, "cannot load plugin"),
        ("digits.tflite --random --output y.txt", 2, ".npz or .npy"),
        ("digits.tflite --random --draw d.png", 2, "needs a picture"),
        ("digits.tflite -i seven.png --draw d.png", 2, "nothing for --draw"),
        ("digits.tflite --random --labels missing.txt", 2, "missing.txt"),
        ("seven.png --random", 3, ".tflite"),
        ("m.tflite --random --backend cpu --strict", 4, "strict"),
    ],
)
def test_errors_have_their_status_and_no_traceback(line, status, message, shell):
    net = Net()
    ending = shell(
        f"{line} --json", net.model(net.op("CAST", net.input((2,), "complex64"), out=tensor((2,))))
    )
    assert (ending.status, ending.out) == (status, "")
    assert message in ending.err
    assert "Traceback" not in ending.err


def test_debug_shows_the_traceback(shell):
    assert "Traceback" in shell("digits.tflite --debug").err


@pytest.mark.parametrize("stream", ["", "--stream"])
@pytest.mark.parametrize("flag", ["--output", "--expect", "--labels", "--draw"])
def test_an_empty_path_is_an_error(flag, stream, shell):
    assert shell(f"digits.tflite -i seven.png {flag} '' {stream}").status == 2


def test_help_lists_the_options_in_groups(shell):
    sections = [section.splitlines() for section in shell("run --help").out.split("\n\n")]
    flags = {lines[0]: " ".join(lines[1:]).split() for lines in sections}
    assert "--shape" in flags["Inputs:"]
    assert "--mean" in flags["Pictures:"]
    assert "--hop" in flags["Sounds:"]
    assert "--draw" in flags["Outputs:"]
    assert "--top" in flags["Classes, boxes and masks:"]
    assert "--strict" in flags["Model and backend:"]
    assert "--json" in flags["Options:"]
