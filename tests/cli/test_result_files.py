"""CSV and raw results, and --expect on raw files and streams."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.heads import exported, returning, yolov8
from tests.models import Net, tensor


def table(name="y.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def pair(workspace):
    """m.tflite gives its input negated as `a`, and as integers as `b`. x.npy has three samples."""
    net = Net()
    x = net.input((1, 2))
    a = net.op("NEG", x, out=tensor((1, 2), name="a"))
    b = net.op("CAST", x, out=tensor((1, 2), "int32", name="b"))
    Path("m.tflite").write_bytes(net.model(a, b))
    np.save("x.npy", np.float32([[1, 2], [3, 4], [5, 6.1]]))


def test_a_csv_has_a_row_for_each_sample(pair, shell):
    shell("m.tflite -i x.npy --stream -o y.csv")
    assert table()[::3] == [["sample", "a[0]", "a[1]", "b[0]", "b[1]"], "2 -5.0 -6.1 5 6".split()]
    shell("m.tflite -i [5,6.1] -o y.csv")
    assert table()[1:] == ["0 -5.0 -6.1 5 6".split()]


def test_a_label_stays_text(shell):
    changed = ["=1+1", "-x", "@me", "007", "3-4", "1e5", "TRUE"]
    kept = ['thé, "vert"', "12", "3 wood"]
    Path("l.json").write_text(repr(changed + kept), "utf-8")
    net, scores = Net(), list(range(10, 0, -1))
    line = f"m.tflite -i '{scores}' --labels l.json --top 10 --no-values -o y.csv"
    shell(line, net.model(net.input((1, 10))))
    header, row = table()
    assert header[:5] == ["sample", "class", "label", "score", "class 2"]
    assert row[2::3] == [f"'{label}" for label in changed] + kept


def test_a_csv_has_a_row_for_each_detection(shell):
    head = yolov8([(0.5, 0.5, 0.5, 0.25, 1, 0.9), (0.25, 0.25, 0.5, 0.5, 0, 0.8)])
    shell("m.tflite -i '*.png' --stream -o y.csv", exported(returning(head), "detect"))
    assert list(map(",".join, table())) == [
        "sample,file,class,label,score,left,top,right,bottom",
        "0,seven.png,1,dog,0.9,0.25,0.375,0.75,0.625",
        "0,seven.png,0,cat,0.8,0.0,0.0,0.5,0.5",
    ]
    shell("m.tflite -i '*.png' --stream -o y.csv --threshold 1")
    assert len(table()) == 1


def test_a_raw_file_holds_the_outputs_in_order(pair, shell):
    a, b = np.float32([-1, -2]).tobytes(), np.int32([1, 2]).tobytes()
    shell("m.tflite -i [1,2] -o y.bin")
    assert Path("y.bin").read_bytes() == a + b
    Path("out.0").write_bytes(a)
    Path("out.1").write_bytes(b)
    for expect in ("y.bin", "b=out.1", "out.0 --expect out.1"):
        assert shell(f"m.tflite -i [1,2] --expect {expect}").status == 0
        assert shell(f"m.tflite -i [1,3] --expect {expect}").status == 1
    ending = shell("m.tflite -i [1,2] --expect out.0")
    assert (ending.status, "has 8 bytes, not the 16" in ending.err) == (2, True)


@pytest.mark.parametrize("name", ["y.npz", "y.bin"])
def test_a_stream_is_checked_sample_by_sample(name, pair, shell):
    shell(f"m.tflite -i x.npy --stream -o {name}")
    line = f"m.tflite --stream --expect {name} -i"
    assert shell(f"{line} x.npy").rows[-1] == f"Matches {name}: a, b, in 3 samples"
    wrong = "[[1,2],[3,4.5],[5,6.1]]"
    for given, message in [
        (wrong, "sample 1, output a: 1 of 2 differ"),
        ("[[1,2]]", "it has more than 1 sample"),
        ("[[1,2],[3,4],[5,6.1],[7,8]]", "it ends after 3 samples"),
    ]:
        ending = shell(f"{line} {given}")
        assert (ending.status, message in ending.out) == (1, True)
    records = shell(f"{line} {wrong} --atol 0.5 --json").json
    assert [record["expect"]["passed"] for record in records] == [True] * 3


def test_expected_rows_may_lack_the_batch_axis(pair, shell):
    np.save("y.npy", -np.load("x.npy"))
    assert shell("m.tflite -i x.npy --stream --expect a=y.npy").status == 0
    assert shell("m.tflite -i x.npy --stream --expect y.npy").status == 2
