"""A warm start runs a stored plan, and never one that was made for something else."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tflrun
from tests import graphs, processes, programs
from tests.models import Net, constant, tensor
from tflrun.compiler import pipeline

COMPILED = ["cpu", pytest.param("acl_cl", marks=pytest.mark.opencl)]
X = np.linspace(-1, 1, 64, dtype="float32")[None]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFLRUN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def passes():
    """The names of the passes that have run."""
    names = []
    with pipeline.observing(lambda step, ir: names.append(step.name)):
        yield names


def layer(scale=1.0, outputs=48):
    net = Net()
    weights = np.full((outputs, 64), scale, "float32") + np.eye(outputs, 64, dtype="float32")
    x, y = net.input((1, 64), free_axes=(0,)), tensor((1, outputs), free_axes=(0,))
    return net.model(net.op("FULLY_CONNECTED", x, weights, None, out=y))


@pytest.mark.parametrize("backend", COMPILED)
def test_a_warm_start_runs_no_pass_and_gives_the_same_answers(backend, passes):
    def answers():
        model = tflrun.load(layer(), backend)
        forecast = model.placement
        results = [model.run(X.repeat(rows, axis=0))[0].tobytes() for rows in (3, 1)]
        return forecast, results, model.placement, [str(port) for port in model.inputs]

    cold = answers()
    assert "fuse" in passes
    passes.clear()
    assert answers() == cold
    assert passes == []


@pytest.mark.parametrize("backend", COMPILED)
def test_a_warm_process_imports_neither_the_loader_nor_the_compiler(backend):
    Path("m.tflite").write_bytes(programs.running_total())
    script = f"""
        import sys, tflrun
        model = tflrun.load("m.tflite", {backend!r}, strict=True)
        model.run([1, 2])
        print(model.run([1, 2])[0], model.signature("scaled").run([2, 2])[0])
        heavy = ("tflrun.loader", "tflrun.ops", "tflrun.compiler", "tflrun.ir.expr", "llvmlite")
        print(any(name.startswith(heavy) for name in sys.modules))
    """
    for imports in ("True", "False"):
        assert processes.run(script) == (0, f"[12. 24.] [24. 48.]\n{imports}\n", "")


@pytest.mark.parametrize("computed", [False, True])
def test_the_cpu_stores_a_large_weight_at_the_second_start_if_it_is_in_the_file(
    computed, cache, passes, rng
):
    net, weights = Net(), rng.integers(-9, 9, (4096, 64)).astype("float32")
    w = net.op("NEG", -weights, out=weights.shape) if computed else weights
    x, y = net.input((1, 64), free_axes=(0,)), tensor((1, 4096), free_axes=(0,))
    content = net.model(net.op("FULLY_CONNECTED", x, w, np.ones(4096, "float32"), out=y))
    compiled, copies = [], []
    for sizes in ((1, 5), (5,), (5, 1)):  # a later process may meet the shapes in any order
        passes.clear()
        model = tflrun.load(content, "cpu")
        for rows in sizes:
            assert_allclose(model.run(X.repeat(rows, 0))[0][-1], weights @ X[0] + 1, atol=1e-4)
        del model  # and with it the weights in memory
        compiled.append(bool(passes))
        copies.append(sum(p.stat().st_size for p in cache.glob("weights/*")) // weights.nbytes)
    assert (compiled, copies) == ([True, False, False], [computed, 1, 1])


def test_a_first_signature_that_never_runs_is_stored_too(passes):
    for _ in range(2):
        passes.clear()
        model = tflrun.load(programs.running_total(), "cpu").signature("scaled")
        assert model.run([2, 2])[0].tolist() == [20, 40]
    assert passes == []


def test_a_stored_plan_gains_a_new_shape_and_keeps_the_old(passes):
    tflrun.load(layer(), "cpu").run(X)
    assert_allclose(tflrun.load(layer(), "cpu").run(X.repeat(2, 0))[0][1], X[0, :48], atol=1e-5)
    passes.clear()
    model = tflrun.load(layer(), "cpu")
    model.run(X), model.run(X.repeat(2, 0))
    assert passes == []


def test_host_operators_and_fallback_notes_survive_a_warm_start(passes, caplog):
    net = Net()
    words = net.input((2,), "S")
    same = net.op("EQUAL", words, np.array([b"a"]), out=tensor((2,), "bool"))
    content = net.model(net.op("LOGICAL_NOT", same))
    for _ in range(2):
        passes.clear()
        caplog.clear()
        assert tflrun.load(content, "cpu").run(["a", "b"])[0].tolist() == [False, True]
        assert ["EQUAL fell back" in message for message in caplog.messages] == [True]
    assert "lower" not in passes


@pytest.mark.parametrize("outputs", [48, 1 << 15], ids=["read", "mapped"])
@pytest.mark.parametrize("pause", [0, 0.1])
def test_a_file_that_is_rewritten_in_place_with_its_old_times_is_planned_again(outputs, pause):
    path = Path("m.tflite")
    path.write_bytes(layer(1.0, outputs))
    status = path.stat()
    for scale in (1.0, 2.0, 3.0):
        with open(path, "r+b") as file:
            file.write(layer(scale, outputs))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        time.sleep(pause)  # a mapped file is identified by its times only once they are old
        assert tflrun.load(path, "cpu").run(np.ones_like(X))[0][0, 0] == 64 * scale + 1


@pytest.mark.parametrize(
    "other",
    [{"threads": 3}, {"strict": True}, {"winograd": False}, {"op_backends": {0: "reference"}}],
    ids=str,
)
def test_other_options_get_another_plan(other, passes):
    tflrun.load(layer(), "cpu").run(X)
    passes.clear()
    tflrun.load(layer(), "cpu", **other)
    assert passes


def test_the_environment_the_limits_and_the_processor_have_a_say(monkeypatch, passes):
    tflrun.load(layer(), "cpu").run(X)
    with monkeypatch.context() as patch:
        patch.setenv("OP_BACKEND_FullyConnected", "reference")
        assert tflrun.load(layer(), "cpu").placement[0].backend == "reference"
    tflrun.set_limits(tensor_bytes=100)
    try:
        with pytest.raises(tflrun.ModelError, match="TFLRUN_MAX_TENSOR_BYTES"):
            tflrun.load(layer(), "cpu")
    finally:
        tflrun.set_limits(tensor_bytes=None)
    passes.clear()
    monkeypatch.setattr("tflrun.cores.usable_cores", lambda: 77)
    tflrun.load(layer(), "cpu")
    assert "fuse" in passes


def test_a_users_operator_replaces_a_stored_lowering():
    source = Path(__file__).parents[2] / "test_models/faults/custom_sdpa/model.tflite"
    script = f"""
        import sys, numpy, tflrun
        if sys.flags.optimize:
            tflrun.custom_op("odml.scaled_dot_product_attention")(lambda q, *rest: q * 0 + 7)
        model = tflrun.load({str(source)!r}, "cpu")
        print(model.run(*(numpy.ones(port.shape, port.dtype) for port in model.inputs))[0].max())
    """
    assert float(processes.run(script)[1]) == pytest.approx(1)
    assert float(processes.run(script, PYTHONOPTIMIZE=1)[1]) == 7


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("harm", ["damage", "delete"])
def test_any_entry_may_be_lost(backend, harm, cache):
    Path("m.tflite").write_bytes(layer())
    script = f"""
        import numpy, tflrun
        model = tflrun.load("m.tflite", {backend!r}, strict=True)
        print(model.run(numpy.ones((1, 64), "f"))[0].sum())
    """
    assert processes.run(script) == (0, "3120.0\n", "")
    for kind in ("plans", "weights", "cpu" if backend == "cpu" else "opencl"):
        entries = {path: path.read_bytes() for path in (cache / kind).iterdir()}
        assert entries
        for path, content in entries.items():
            path.unlink() if harm == "delete" else path.write_bytes(content[:-9] + b"!" * 9)
        assert processes.run(script) == (0, "3120.0\n", "")
        assert kind == "cpu" or {
            path: path.read_bytes()[-9:] != b"!" * 9 for path in entries
        } == dict.fromkeys(entries, True)


def test_a_retry_after_a_warm_start_compiles_its_variant(rng):
    net = Net()
    weights = constant(rng.uniform(0, 1, (32, 3, 3, 32)).astype("float32"))
    options = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    content = net.model(net.op("CONV_2D", net.input((1, 24, 24, 32)), weights, None, **options))
    x = np.ones((1, 24, 24, 32), "float32")
    clean = tflrun.load(content, "cpu").run(x)[0]
    model, spoiled = tflrun.load(content, "cpu"), x.copy()
    spoiled[0, 9, 9, 0] = np.nan
    for _ in range(2):
        assert np.isnan(model.run(spoiled)[0]).sum() == 9 * 32
        assert_array_equal(model.run(x)[0], clean)


def test_a_plan_made_after_a_fault_is_not_stored(monkeypatch, cache):
    def fail(*_):
        raise tflrun.BackendError("it does not build")

    monkeypatch.setattr("tflrun.backends.cpu.backend.CpuBackend.compile", fail)
    model = tflrun.load(graphs.with_free_batch(), "cpu")
    model.run(X[:, :16])
    assert model.placement[0].backend == "reference"
    assert not (cache / "plans").exists()


def test_shapes_that_kept_changing_in_one_process_cause_no_fallback_in_the_next():
    net = Net()
    x, order = net.input((2, 2, 4, 4)), net.input((4,), "int32")
    content = net.model(net.op("TRANSPOSE", x, order, out=tensor((1, 1, 1, 1), dynamic=True)))
    every, cube = list(itertools.permutations(range(4))), X[0].reshape(2, 2, 4, 4)
    for orders, backend in ((every[:8], "reference"), (every[-1:], "cpu")):
        model = tflrun.load(content, "cpu")
        for axes in orders:
            np.testing.assert_array_equal(model.run(cube, axes)[0], cube.transpose(axes))
        assert model.placement[0].backend == backend
