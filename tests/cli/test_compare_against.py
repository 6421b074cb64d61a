"""`tflrun compare MODEL --against PATH`, on tensors that LiteRT dumps."""

import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests import programs
from tests.models import Net, constant, tensor

CONV = {"stride_w": 1, "stride_h": 1, "dilation_w_factor": 1, "dilation_h_factor": 1}
NAMES = ["net/a:0", "net/b;fused", "net/sum", "net/c"]


def litert_dump(model, *inputs):
    """Every tensor, constants too, by its index and name."""
    interpreter = Interpreter(
        model_content=model,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for port, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    tensors = interpreter.get_tensor_details()
    return {(t["index"], t["name"]): interpreter.get_tensor(t["index"]) for t in tensors}


@pytest.fixture
def model(shell, rng):
    """0 CONV_2D, 1 CONV_2D, 2 ADD, 3 CONV_2D, in int8. Its input is in x.npy."""
    net = Net()

    def result(name):
        return tensor((1, 12, 10, 8), "int8", scale=0.11, zero_point=-3, name=name)

    def conv(x, name):
        w = constant(rng.integers(-127, 128, (8, 3, 3, 8)), "int8", scale=0.0013)
        bias = constant(rng.integers(-999, 999, 8), "int32", scale=0.0013 * 0.11)
        return net.op("CONV_2D", x, w, bias, out=result(name), **CONV)

    a = conv(net.input((1, 12, 10, 8), "int8", scale=0.11, name="x"), NAMES[0])
    content = net.model(conv(net.op("ADD", conv(a, NAMES[1]), a, out=result(NAMES[2])), NAMES[3]))
    Path("m.tflite").write_bytes(content)
    np.save("x.npy", rng.integers(-60, 60, (1, 12, 10, 8), "int8"))
    return content


@pytest.fixture
def dump(model):
    """The input and the operators' results, by name."""
    everything = litert_dump(model, np.load("x.npy"))
    return {name: array for (_, name), array in everything.items() if name in ("x", *NAMES)}


@pytest.fixture
def against(shell):
    def run(arrays, options=""):
        np.savez("dump.npz", **arrays)
        ending = shell(f"compare m.tflite --against dump.npz --json {options}")
        return ending.status, json.loads(ending.out) if ending.status < 2 else ending.err

    return run


@pytest.mark.parametrize(
    "spelling",
    ["{index}.bin", "tensor_{index:03}.npy", "{name}.raw", "{safe}.npy", "{index}_{safe}.BIN"],
)
def test_a_folder_passes_however_its_files_are_named(shell, model, spelling):
    for (index, name), array in litert_dump(model, np.load("x.npy")).items():
        safe = name.translate(str.maketrans("/:;", "___"))
        path = Path("dump", spelling.format(index=index, name=name.replace(":", "_"), safe=safe))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array) if path.suffix == ".npy" else array.tofile(path)
    Path("dump/.DS_Store").write_text("x")
    Path("dump/log.txt").write_text("booted")
    report = shell("compare m.tflite --against dump --json").json
    assert [(layer["tensor"], layer["error"]) for layer in report["layers"]] == [
        (n, 0) for n in NAMES
    ]


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("elements", [np.s_[0, 3, 4], np.s_[...]])
def test_a_result_that_is_one_step_off_is_named(against, dump, index, elements):
    dump[NAMES[index]][elements] += 1
    status, report = against(dump)
    assert (status, report["first_wrong"]["index"]) == (1, index)


def test_an_error_that_spreads_is_blamed_only_where_it_arose(against, dump, model):
    weights = next(a for a in litert_dump(model, dump["x"]).values() if a.shape == (8, 3, 3, 8))
    faulty = litert_dump(model.replace(weights.tobytes(), (-weights).tobytes()), dump["x"])
    _, report = against({name: array for (_, name), array in faulty.items() if name in dump})
    assert [bool(layer["mismatch"]) for layer in report["layers"]] == [True, False, False, False]
    assert all(layer["drift"] > 10 for layer in report["layers"])


def test_only_a_tie_may_round_the_other_way(against):
    net, x = Net(), np.arange(-8, 8, dtype="int8")[None]
    weights, out = constant(np.eye(16), "int8", scale=1), tensor(x.shape, "int8", scale=2, name="y")
    halve = net.op("FULLY_CONNECTED", net.input(x.shape, "int8", scale=1), weights, None, out=out)
    Path("m.tflite").write_bytes(net.model(halve))
    np.save("x.npy", x)
    status, report = against({"y": x // 2}, "-i x.npy")
    assert (status, report["layers"][0]["error"]) == (0, 1)
    assert against({"y": x // 2}, "-i x.npy --atol 0")[0] == 1
    assert against({"y": (x - 1) // 2}, "-i x.npy")[1]["first_wrong"]["mismatch"]["differing"] == 8


def test_a_gap_in_the_dump_widens_the_blame(shell, against, dump):
    status, report = against({NAMES[0]: dump[NAMES[0]], NAMES[2]: dump[NAMES[2]] // 2}, "-i x.npy")
    assert (status, [o["index"] for o in report["first_wrong"]["piece"]]) == (1, [1, 2])
    assert "no result of 1 CONV_2D" in shell("compare m.tflite --against dump.npz -i x.npy").out


def test_another_input_is_reported_and_no_operator_blamed(against, dump):
    np.save("other.npy", dump["x"][..., ::-1])
    status, report = against(dump, "-i other.npy")
    assert (status, report["first_wrong"], report["inputs"][0]["output"]) == (1, None, "x")


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (np.ravel, ""),
        (lambda x: x[0].astype("int64"), ""),
        (lambda x: (x.astype("float32") + 3) * 0.11, ""),
        (lambda x: x.transpose(0, 3, 1, 2), "--layout nchw"),
    ],
)
def test_other_forms_of_the_same_values_pass(against, dump, saved, options):
    np.savez("x.npz", dump.pop("x").transpose((0, 3, 1, 2) if options else range(4)))
    status, report = against({name: saved(x) for name, x in dump.items()}, f"-i x.npz {options}")
    assert (status, [layer["error"] for layer in report["layers"]]) == (0, [0] * 4)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda d: {"other": d["x"]}, "it holds 'other'"),
        (lambda d: {"x": d["x"]}, "only inputs or constants"),
        (lambda d: {"net/c": d["net/c"]}, "lacks the input 'x': give it with --input"),
        (lambda d: d | {"net/c": d["net/c"].transpose(0, 3, 1, 2)}, "add --layout nchw"),
        (lambda d: d | {"net/c": d["net/c"].view("uint8")}, "holds uint8 values"),
        (lambda d: d | {"net_c": d["net/c"]}, "keep one"),
    ],
)
def test_a_bad_dump_is_refused(against, dump, change, complaint):
    status, message = against(change(dump))
    assert (status, complaint in message) == (2, True), message


def test_a_short_raw_file_is_refused(shell, dump):
    dump["net/c"][0, 1:].tofile("net_c.bin")
    ending = shell("compare m.tflite -i x.npy --against net_c.bin")
    assert (ending.status, "takes 960 bytes, but the file has 880" in ending.err) == (2, True)


def test_a_loop_is_judged_as_one_operator(against):
    net = Net()
    bounds = net.input((), "int32", name="start"), net.input((), "int32", name="stop")
    x = net.op("ABS", net.input((4,), name="x"))
    (y,) = programs.counted_loop(net, *bounds, [x], lambda body, i, x: [body.op("ADD", x, x)])[-1:]
    y.name = "y"
    Path("m.tflite").write_bytes(net.model(y))
    arrays = {"start": np.int32(0), "stop": np.int32(3), "x": -np.ones(4, "f4")}
    assert against(arrays | {"y": np.full(4, 8, "f4")})[0] == 0
    assert against(arrays | {"y": np.full(4, 4, "f4")})[1]["first_wrong"]["op"] == "WHILE"


def test_tflruns_own_dump_passes(shell, model):
    assert shell("compare m.tflite -i x.npy --dump own.npz").status == 0
    assert len(shell("compare m.tflite -i x.npy --against own.npz --json").json["layers"]) == 4
