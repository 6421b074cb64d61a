from pathlib import Path

import numpy as np
import pytest

from tests.editing import pack, unpack
from tests.models import Net, tensor

COMMANDS = ["run --random", "bench --runs 1", "inspect", "compare", "record --to case"]


def detector():
    """A strided convolution on [1, ?, ?, 3], then a reshape to a size that is computed."""
    net = Net()
    x = net.input((1, 1, 1, 3), name="image", free_axes=(1, 2))
    weights, bias = np.ones((4, 3, 3, 3), "float32"), np.zeros(4, "float32")
    out = tensor((1, 1, 1, 4), free_axes=(1, 2))
    options = {"stride_h": 2, "stride_w": 2, "dilation_h_factor": 1, "dilation_w_factor": 1}
    y = net.op("CONV_2D", x, weights, bias, out=out, padding="SAME", **options)
    shape = net.op("SHAPE", y, out=tensor((4,), "int32"), out_type=2)
    backwards = net.op("REVERSE_V2", shape, [0])
    return net.model(net.op("RESHAPE", y, backwards, out=tensor((4, 1, 1, 1), free_axes=(1, 2))))


def three_inputs():
    net = Net()
    a, b = (net.input((1, 1), name=name, free_axes=(1,)) for name in "ab")
    return net.model(a, net.input((2,), name="fixed"), b)


def unknown_rank():
    net = Net()
    model = unpack(net.model(net.op("NEG", net.input((), name="x"))))
    for declared in model.subgraphs[0].tensors:
        declared.hasRank = False
    return pack(model)


@pytest.mark.parametrize("command", COMMANDS)
def test_assumed_sizes_are_named(command, shell):
    ending = shell(f"{command} m.tflite", detector())
    assert ending.status == 0
    assert "assumed that axis 1 is 1, axis 2 is 1; choose with --shape image=1,N,N,3" in ending.err


@pytest.mark.parametrize("command", [*COMMANDS, "compare m.tflite"])
def test_every_command_takes_a_shape(command, shell):
    ending = shell(f"{command} m.tflite --shape 1,20,10,3", detector())
    assert (ending.status, "assumed" in ending.err) == (0, False)


@pytest.mark.parametrize("shape", ["1,20,10,3", "image=1x20x10x3", "'0=[1, 20, 10, 3]'"])
def test_made_up_inputs_have_the_shape(shape, shell):
    report = shell(f"bench m.tflite --runs 1 --json --shape {shape}", detector()).json
    assert report["input_shapes"] == [[1, 20, 10, 3]]
    (output,) = shell(f"m.tflite --random --json --shape {shape}").json["outputs"]
    assert output["shape"] == [4, 5, 10, 1]
    shell(f"record m.tflite --to case --shape {shape}")
    assert np.load("case/inputs.npz")["0"].shape == (1, 20, 10, 3)
    shell(f"compare m.tflite m.tflite --dump d.npz --shape {shape}")
    assert (4, 5, 10, 1) in [array.shape for array in np.load("d.npz").values()]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_inspect_shows_the_shapes_work_and_plan_at_that_size(backend, shell):
    report = shell(f"inspect m.tflite --json --shape 1,20,10,3 -b {backend}", detector()).json
    assert report["outputs"][0]["shape"] == [4, 5, 10, 1]
    assert report["operators"][0]["outputs"] == [[1, 10, 5, 4]]
    assert report["operators"][0]["flops"] == 2 * 10 * 5 * 4 * 27
    if backend == "cpu":
        assert np.prod(report["plan"][0]["shape"]) == 10 * 5 * 4


def test_files_are_read_at_that_shape_and_need_none(shell):
    line = "m.tflite --std 255 --json"
    ending = shell(f"{line} -i seven.png --shape 1,20,10,3", detector())
    assert ending.json["outputs"][0]["shape"] == [4, 5, 10, 1]
    assert "assumed" not in shell(f"{line} -i seven.png --random").err
    Path("x.bin").write_bytes(bytes(2 * 20 * 10 * 3))
    line += " -i x.bin --dtype uint8"
    assert "--shape" in shell(line).err
    assert "assumed" in shell(f"{line} --stream").err
    assert len(shell(f"{line} --stream --shape 1,20,10,3").json) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("1,5", [[1, 5], [1, 5], [2]]),
        ("1,5 --shape 1,6", [[1, 5], [1, 6], [2]]),
        ("1,5 --shape a=1,6", [[1, 6], [1, 5], [2]]),
        ("b=1,6", [[1, 1], [1, 6], [2]]),
    ],
)
def test_shapes_find_their_inputs(options, expected, shell):
    ending = shell(f"bench m.tflite --runs 1 --json --shape {options}", three_inputs())
    assert ending.json["input_shapes"] == expected
    assert ("assumed" in ending.err) == ([1, 1] in expected)


def test_an_input_of_unknown_rank(shell):
    assert "assumed that it is a scalar" in shell("m.tflite --random", unknown_rank()).err
    for command in ("run --random", "inspect"):
        assert shell(f"{command} m.tflite --shape 2,3 --json").json["outputs"][0]["shape"] == [2, 3]
    assert "--shape" in shell("m.tflite -i seven.png").err
    assert shell("m.tflite -i seven.png --std 255 --shape 1,9,9,3").status == 0


@pytest.mark.parametrize("command", ["run --random", "inspect"])
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("1,20,10,4", "does not fit"),
        ("20,10", "does not fit"),
        ("1,-1,10,3", "sizes from 1 up"),
        ("1,0,10,3", "sizes from 1 up"),
        ("x=1,20,10,3", "no input 'x'"),
        ("1,2,2,3 --shape 1,2,2,3", "NAME=SHAPE"),
        ("0=1,2,2,3 --shape image=1,2,2,3", "twice"),
        ("1,999999,999999,3", "TFLRUN_MAX_INPUT_BYTES"),
    ],
)
def test_refusals(command, shape, message, shell):
    ending = shell(f"{command} m.tflite --shape {shape}", detector())
    assert (ending.status, message in ending.err) == (2, True)


@pytest.mark.parametrize("command", ["run --random", "inspect"])
def test_shapes_that_do_not_go_together_are_a_bad_input(command, shell):
    net = Net()
    a, b = (net.input((1,), name=name, free_axes=(0,)) for name in "ab")
    ending = shell(f"{command} m.tflite --shape a=2 --shape b=3", net.model(net.op("ADD", a, b)))
    assert (ending.status, "ADD" in ending.err) == (2, True)
