"""A single run gets code that compiles sooner, and gives the same bits."""

import numpy as np
import pytest

import tflrun
from tests.backends.cpu.sketches import SKETCHES, layer, sketched
from tests.backends.cpu.targets import FOREIGN, compile_for
from tests.models import Net
from tests.programs import counted_loop
from tests.segments import Sketch
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.compact import suits_compact_code
from tflrun.backends.cpu.host import host_target
from tflrun.backends.cpu.target import Target
from tflrun.backends.cpu.transforms import paired
from tflrun.cli import main
from tflrun.ir.kernel import Window
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT32
from tflrun.process_settings import single_run

SHAPE = (1, 12, 12, 16)


@pytest.fixture
def compiled(log_compilations):
    """Whether each segment that is compiled gets compact code. The cache is empty."""
    return log_compilations(lambda context, _: context.target.compact)


def check_same_bits(sketch, target):
    """Return the labels of the usual code's phases, and of the compact code's."""
    results, labels = [], []
    for compact in (False, True):
        program = sketch.compiled(CpuBackend(target._replace(compact=compact), 2))
        labels.append(" ".join(phase.label for phase in program.program.phases))
        results.append([y.tobytes() for y in program.run(list(sketch.arrays.values()))])
    assert results[0] == results[1]
    return labels


def test_every_kind_of_routine_gives_the_same_bits(target):
    check_same_bits(sketched(*SKETCHES.values()), target)


@pytest.mark.parametrize("name", FOREIGN)
def test_it_compiles_for_other_processors(name):
    assert compile_for(FOREIGN[name]._replace(compact=True), sketched(*SKETCHES.values()))


def half_window(sketch):
    x, w = (make((1, 3, 3, 20), "float16") for make in (sketch.input, sketch.weights))
    sliding = Sliding((3, 3), (3, 3), padding=(1, 1))
    return sketch.window(Window(x, sketch.reshape(w, (3, 3, 20)), sliding, FLOAT32))


def test_a_window_converts_its_weights_as_it_loads_them():
    shorts = sketched(lambda s: layer(s, s.input((1, 9, 9, 8), "int16"), size=(3, 3)))
    check_same_bits(shorts, host_target())
    if host_target().family != "plain":  # which refuses float16
        check_same_bits(sketched(half_window), host_target())


WINOGRAD = {  # the input's shape, the filter's size, its padding and its dilation
    "3x3": ((2, 18, 23, 48), (3, 3), 1, 1),
    "no padding": ((1, 26, 22, 48), (3, 3), 0, 1),
    "5x5": ((1, 19, 21, 48), (5, 5), 2, 1),
    "unequal axes": ((1, 24, 25, 48), (2, 3), 1, 1),
    "one axis": ((1, 18, 22, 48), (1, 7), 0, 1),
    "dilated": ((1, 31, 35, 48), (3, 3), 2, 2),
}


def winograd_layer(x, size, padding, dilation):
    sketch = Sketch()
    reaches = (dilation * (taps - 1) for taps in size)
    output = tuple(n + 2 * padding - reach for n, reach in zip(x.shape[1:3], reaches, strict=True))
    sliding = Sliding(output, size, dilation=(dilation,) * 2, padding=(padding,) * 2)
    w = sketch.weights((56, *size, x.shape[3]), x.dtype)
    sums, zero = (FLOAT32, 0) if x.dtype == FLOAT32 else (INT32, 3)
    return sketch.returning(sketch.contract(sketch.given(x), w, sliding, sums, zero))


@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd_by_axes_gives_the_same_bits(name):
    shape, *geometry = WINOGRAD[name]
    labels = check_same_bits(winograd_layer(Sketch().values(shape), *geometry), host_target())
    assert all("winograd" in each for each in labels)


def test_winograd_by_axes_is_exact_on_integers():
    sketch = winograd_layer(Sketch().values((1, 23, 22, 48), "int8"), (3, 3), 1, 1)
    labels = check_same_bits(sketch, host_target()._replace(byte_dot=False, amx=False))
    assert all("winograd" in each for each in labels)


@pytest.mark.parametrize("spike", [1e12, np.inf, np.nan])
def test_winograd_by_axes_asks_for_the_same_retries(spike):
    for step in range(0, 22, 3):
        x = Sketch().values((1, 18, 22, 48))
        x[0, step * 17 // 21, step, 47] = spike
        check_same_bits(winograd_layer(x, (3, 3), 1, 1), host_target())


@pytest.mark.skipif(host_target().family != "avx512", reason="it needs AVX-512")
@pytest.mark.parametrize("method", ["paired", "sparse"])
def test_large_float_products_give_the_same_bits(method, monkeypatch):
    monkeypatch.setattr(paired, "_LEAST_GAIN", 0.9)
    monkeypatch.setattr(Target, "has_adders", True)
    sketch = Sketch()
    sketch.node.dense_weights, sketch.node.sparse_input = method == "paired", method == "sparse"
    x = sketch.given(np.maximum(sketch.values((1, 9, 13, 901)), 0))
    usual, compact = check_same_bits(sketch.returning(layer(sketch, x, 500)), host_target())
    assert method in usual
    assert (method in compact) == (method == "paired")  # only pairing changes bits


def convolution(net, x):
    weights = np.random.default_rng(0).uniform(-0.1, 0.1, (16, 3, 3, 16)).astype("float32")
    bias = np.zeros(16, "float32")
    return net.op("CONV_2D", x, weights, bias, padding="SAME", stride_w=1, stride_h=1)


def test_it_serves_only_single_runs(compiled, tmp_path, rng):
    net, x = Net(), rng.uniform(-1, 1, SHAPE).astype("float32")
    (path := tmp_path / "m.tflite").write_bytes(net.model(convolution(net, net.input(SHAPE))))
    np.save(tmp_path / "x.npy", x)

    def by_command():
        files = ["--input", str(tmp_path / "x.npy"), "--output", str(tmp_path / "y.npy")]
        assert main([str(path), "--backend", "cpu", *files]) == 0
        return np.load(tmp_path / "y.npy")

    first, second = by_command(), by_command()
    assert compiled == [True]
    (from_python,), third = tflrun.load(path, "cpu").run(x), by_command()
    assert compiled == [True, False]
    assert {y.tobytes() for y in (first, second, third)} == {from_python.tobytes()}


@pytest.mark.parametrize("placed", [{}, {0: "reference"}], ids=["in a segment", "on the host"])
def test_a_loop_gets_the_usual_code(placed, compiled):
    net = Net()
    bounds, x = (net.input((), "int32") for _ in range(2)), net.input(SHAPE)
    start, stop = bounds
    (y,) = counted_loop(net, start, stop, [x], lambda body, _, x: [convolution(body, x)])
    with single_run():
        tflrun.load(net.model(y), "cpu", placed).run(np.ones(SHAPE, "f4"), np.int32(0), np.int32(3))
    assert compiled
    assert not any(compiled)


@pytest.mark.parametrize(
    ("batch", "threads", "suits"), [(1, 1, True), (64, 1, False), (64, 64, True)]
)
def test_a_long_run_gets_the_usual_code(batch, threads, suits):
    sketch, backend = Sketch(), CpuBackend(FOREIGN["avx512-vnni"], threads)
    sketch.returning(layer(sketch, sketch.input((batch, 28, 28, 64)), 64, (3, 3)))
    assert suits_compact_code(sketch.segment(backend), backend.target, threads) == suits
