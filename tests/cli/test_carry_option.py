"""`--carry`, in one run, in a stream and in `bench`."""

from pathlib import Path

import numpy as np
import pytest

from tests.models import Net, tensor

CARRY = "m.tflite -b cpu --carry next=total"


@pytest.fixture(autouse=True)
def files(workspace):
    net = Net()
    x, total = net.input((2,), name="x"), net.input((2,), name="total")
    following = net.op("ADD", total, x, out=tensor((2,), name="next"))
    y = net.op("NEG", following, out=tensor((2,), name="y"))
    Path("m.tflite").write_bytes(net.model(following, y))
    x, total = np.float32([1, 2]), np.float32([10, 20])
    np.save("x.npy", x)
    np.save("rows.npy", np.stack([x] * 3))
    np.save("total.npy", total)
    np.savez("named.npz", total=total, x=x)
    np.savez("ordered.npz", x, total)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("x.npy", [-1, -2]),
        ("total=total.npy x.npy", [-11, -22]),
        ("x.npy total.npy", [-11, -22]),
        ("named.npz", [-11, -22]),
        ("ordered.npz", [-11, -22]),
        ("rows.npy --stream", [[-1, -2], [-2, -4], [-3, -6]]),
        ("rows.npy total=total.npy --stream", [[-11, -22], [-12, -24], [-13, -26]]),
        ("rows.npy --stream --reset-each", [[-1, -2]] * 3),
        ("rows.npy --stream --batch 2", [[-1, -2], [-2, -4], [-3, -6]]),
    ],
)
def test_the_input_starts_as_zeros_unless_it_is_given(shell, given, expected):
    ending = shell(f"{CARRY} --output out.npz --input {given}")
    assert ending.status == 0, ending.err
    assert {name: y.tolist() for name, y in np.load("out.npz").items()} == {"y": expected}


def test_bench_and_inspect_see_the_model_without_the_pair(shell):
    assert shell(f"bench {CARRY} --runs 2 --json").json["input_shapes"] == [[2]]
    assert [port["name"] for port in shell(f"inspect {CARRY} --json").json["outputs"]] == ["y"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.tflite --carry next", "--carry takes OUTPUT=INPUT"),
        ("m.tflite --carry total=next", "there is no output 'total'"),
        (f"{CARRY} --carry next=x", "names the output 'next' twice"),
        (f"{CARRY} -i rows.npy total=total.npy --stream --reset-each", "would zero the carried"),
        ("m.tflite --carry next=x -i ordered.npz", "ordered.npz must name its arrays"),
        (f"record {CARRY} --to case", "leave out --carry"),
    ],
)
def test_wrong_uses_are_refused(shell, line, message):
    ending = shell(line)
    assert ending.status == 2
    assert message in " ".join(ending.err.split())
