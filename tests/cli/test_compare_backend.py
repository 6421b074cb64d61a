"""`tflrun compare MODEL`, with faults planted in the kernels of the real backends."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.models import Net, litert
from tflrun.backends.reference import KernelInterpreter
from tflrun.backends.table import BackendTable
from tflrun.cli import main
from tflrun.devtools.testing.cases import read_case
from tflrun.devtools.testing.suite import Checker

CASES = Path(__file__).parents[2] / "test_models" / "cases"
CONV = {"stride_w": 1, "stride_h": 1, "dilation_w_factor": 1, "dilation_h_factor": 1}
POOL = {"stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 2}
on_real_backends = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)]
)


@pytest.fixture(autouse=True)
def network(tmp_path, monkeypatch, rng):
    """0 CONV_2D, 1 MAX_POOL_2D, 2 CONV_2D, 3 ABS, 4 ADD, 5 CONV_2D; 2 to 4 fuse."""
    monkeypatch.chdir(tmp_path)
    net = Net()

    def conv(x, name):
        w, bias = rng.normal(0, 0.2, (4, 3, 3, 4)), rng.normal(0, 1, 4)
        y = net.op("CONV_2D", x, np.float32(w), np.float32(bias), **CONV)
        y.name = name
        return y

    pooled = net.op("MAX_POOL_2D", conv(net.input((1, 8, 8, 4)), "a"), out=(1, 4, 4, 4), **POOL)
    block = net.op("ADD", net.op("ABS", conv(pooled, "b")), pooled)
    Path("model.tflite").write_bytes(net.model(conv(block, "c")))


@pytest.fixture
def interpreted(monkeypatch):
    """Runs the kernels of the cpu backend in NumPy, which takes no time to build."""
    interpreter = KernelInterpreter()
    interpreter.name = "cpu"
    monkeypatch.setattr(BackendTable, "open", lambda *_: interpreter)


@pytest.fixture
def plant(monkeypatch):
    """Makes a kernel's results a little too large wherever `when(its operators, segment)`."""

    def plant(when, factor=1.01):
        def spoiled(kernel, segment):
            if not when([node.op for node in kernel.nodes], segment):
                return kernel
            stores = tuple(replace(store, value=store.value * factor) for store in kernel.stores)
            return replace(kernel, stores=stores)

        def open_spoiled(table, name, real_open=BackendTable.open):
            return Spoiled(real_open(table, name))

        class Spoiled:
            def __init__(self, backend):
                self.backend = backend

            def __getattr__(self, name):
                return getattr(self.backend, name)

            def __eq__(self, other):
                return isinstance(other, Spoiled) and other.backend is self.backend

            def compile(self, segment, *rest):
                kernels = [spoiled(kernel, segment) for kernel in segment.kernels]
                return self.backend.compile(replace(segment, kernels=kernels), *rest)

        monkeypatch.setattr(BackendTable, "open", open_spoiled)

    return plant


@pytest.fixture
def compare(capsys):
    def compare(*arguments, model="model.tflite", backend="cpu"):
        status = main(["compare", str(model), "--backend", backend, "--json", *arguments])
        return status, json.loads(capsys.readouterr().out)

    return compare


def blamed(report):
    fault = report["first_wrong"]
    return fault["index"], fault["op"], [operator["index"] for operator in fault["piece"]]


def assert_repro_is_true(backend, operators):
    """LiteRT and the reference agree with the case, and the faulty backend does not."""
    case = read_case(Path("repro"))
    assert case.facts["ops"] == sorted(operators)
    results = litert(case.model.read_bytes(), *case.inputs[0])
    for actual, expected in zip(results, case.expected[0], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert Checker(Path("repro"), {"backend": "reference"})(".").status == "passed"
    assert Checker(Path("repro"), {"backend": backend})(".").mismatches


@on_real_backends
def test_a_fault_in_one_kernel(plant, compare, backend):
    plant(lambda ops, _: "MAX_POOL_2D" in ops)
    status, report = compare("--repro", "repro", backend=backend)
    assert (status, blamed(report)) == (1, (1, "MAX_POOL_2D", [1]))
    # The layers after it are right on what they were given, though far from the reference's.
    assert [bool(layer["mismatch"]) for layer in report["layers"]] == [False, True, False, False]
    assert report["layers"][-1]["drift"] > 100 * report["layers"][-1]["error"]
    assert_repro_is_true(backend, ["MAX_POOL_2D"])


@on_real_backends
def test_a_fault_that_appears_only_when_fused(plant, compare, backend):
    plant(lambda ops, _: "CONV_2D" in ops and "ABS" in ops)
    status, report = compare("--repro", "repro", backend=backend)
    assert (status, blamed(report)) == (1, (3, "ABS", [2, 3]))
    assert_repro_is_true(backend, ["CONV_2D", "ABS"])


def test_a_step_that_rounding_explains_is_no_fault(compare):
    # The reference sums in float64, so FLOOR may land on either side of a whole number.
    net = Net()
    x = net.input((256, 30))
    y = net.op("FULLY_CONNECTED", x, np.full((1, 30), 0.1, "float32"), None, out=(256, 1))
    Path("floor.tflite").write_bytes(net.model(net.op("FLOOR", y)))
    rows = np.random.default_rng(0).uniform(1, 2, (256, 30))
    np.save("x.npy", np.float32(50 * rows / rows.sum(1, keepdims=True)))
    status, report = compare("--input", "x.npy", model="floor.tflite")
    assert (status, report["layers"][0]["error"]) == (0, 1)


@pytest.mark.usefixtures("interpreted")
class TestInterpreted:
    def test_a_sound_backend_passes_and_gives_no_repro(self, compare):
        status, report = compare("--repro", "repro")
        assert (status, report["first_wrong"]) == (0, None)
        groups = [[op["index"] for op in layer["operators"]] for layer in report["layers"]]
        assert groups == [[0], [1], [2, 3, 4], [5]]
        assert not Path("repro").exists()

    def test_one_operator_is_picked_out_of_a_fused_kernel(self, plant, compare):
        plant(lambda ops, _: "ABS" in ops)
        assert blamed(compare()[1]) == (3, "ABS", [3])

    def test_a_fault_that_goes_away_when_buffers_are_handed_back(self, plant, compare):
        def when(ops, segment):
            after_a_convolution = segment.kernels[0].nodes[0].op == "CONV_2D"
            return "MAX_POOL_2D" in ops and after_a_convolution and len(segment.outputs) == 1

        plant(when)
        assert blamed(compare()[1]) == (1, "MAX_POOL_2D", [0, 1])

    def test_the_text_names_the_operator_and_its_partner(self, plant, capsys):
        plant(lambda ops, _: "CONV_2D" in ops and "ABS" in ops)
        assert main(["compare", "model.tflite", "-b", "cpu"]) == 1
        out = capsys.readouterr().out
        assert "First wrong: ABS (operator 3) on cpu" in out
        assert "runs with CONV_2D (operator 2)" in out

    def test_error_that_only_accumulates_is_no_fault(self, plant, compare):
        net = Net()
        x = net.input((4, 4))
        for _ in range(8):
            x = net.op("FULLY_CONNECTED", x, np.eye(4, dtype="float32"), None)
        Path("deep.tflite").write_bytes(net.model(x))
        plant(lambda *_: True, factor=1 + 5e-5)
        status, report = compare(model="deep.tflite")
        assert (status, report["first_wrong"]) == (0, None)
        assert report["outputs"]

    def test_a_repro_carries_the_state(self, plant, compare):
        plant(lambda ops, _: "RNN" in ops)
        model = min(CASES.glob("rnn/fused*_f32")) / "model.tflite"
        assert blamed(compare("--repro", "repro", model=model)[1]) == (0, "RNN", [0])
        assert_repro_is_true("cpu", ["RNN"])

    def test_a_fault_inside_a_loop(self, plant, compare):
        test, body, net = Net(), Net(), Net()
        small = test.op("LESS", test.input(()), 100.0)
        small.dtype = np.dtype(bool)
        doubled = body.op("MUL", body.input(()), 2.0)
        graphs = {
            "cond_subgraph_index": test.returning(small),
            "body_subgraph_index": body.returning(doubled),
        }
        Path("loop.tflite").write_bytes(net.model(net.op("WHILE", net.input(()), **graphs)))
        np.save("x.npy", np.float32(1))
        plant(lambda ops, _: "MUL" in ops)
        report = compare("--input", "x.npy", "--repro", "repro", model="loop.tflite")[1]
        assert (report["first_wrong"]["op"], report["first_wrong"]["subgraph"]) == ("MUL", 2)
        assert_repro_is_true("cpu", ["MUL"])

    def test_a_piece_that_spans_an_inlined_call(self, plant, compare):
        inner, net = Net(), Net()
        callee = inner.returning(inner.op("EXP", inner.input((4,))))
        x = net.op("STABLEHLO_COMPOSITE", net.input((4,)), decomposition_subgraph_index=callee)
        Path("call.tflite").write_bytes(net.model(net.op("NEG", x)))
        plant(lambda ops, _: "EXP" in ops and "NEG" in ops)
        assert compare("--repro", "repro", model="call.tflite")[1]["first_wrong"]["op"] == "NEG"
        assert_repro_is_true("cpu", ["EXP", "RESHAPE", "NEG"])

    def test_dump_gives_stored_and_fused_tensors_alike(self, compare, rng):
        np.save("x.npy", rng.normal(size=(1, 8, 8, 4)).astype("float32"))
        compare("--input", "x.npy", "--dump", "all.npz", backend="reference")
        compare("--input", "x.npy", "--dump", "some.npz", "--tensor", "[ab]", "--tensor", "0")
        every, some = np.load("all.npz"), np.load("some.npz")
        assert (len(every), list(some)) == (6, ["a", "b", "t0"])
        assert np.array_equal(some["t0"], np.load("x.npy"))
        assert some["b"].min() < 0  # before ABS
        for name in "ab":
            np.testing.assert_allclose(some[name], every[name], atol=1e-5)
        (output,) = litert(Path("model.tflite").read_bytes(), np.load("x.npy"))
        np.testing.assert_allclose(every["c"], output, atol=1e-5)

    def test_an_unknown_tensor_is_refused(self, capsys):
        assert main(["compare", "model.tflite", "--dump", "t.npz", "--tensor", "zz"]) == 2
        assert "no tensor has the name or index 'zz'" in capsys.readouterr().err
