"""Winograd's rounding error never becomes a wrong answer, and ordinary layers keep its speed."""

import pickle

import numpy as np
import pytest

import tflrun
from tests.backends.cpu.sketches import layer
from tests.models import Net, litert, tensor
from tests.segments import Sketch
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.executable import Variant
from tflrun.backends.cpu.host import host_target
from tflrun.backends.reference import KernelInterpreter
from tflrun.cli import main
from tflrun.ir.sliding import Sliding

SHAPE = (1, 24, 24, 32)


@pytest.fixture
def compiled(log_compilations):
    """Each variant that is compiled, and whether it has a Winograd layer. The cache is empty."""
    return log_compilations(
        lambda context, binary: (context.variant, any("winograd" in p.label for p in binary.phases))
    )


def conv(net, x, weights=None, bias=0.0):
    if weights is None:
        weights = np.random.default_rng(1).uniform(0, 0.1, (32, 3, 3, 32))
    weights = np.broadcast_to(weights, (32, 3, 3, 32)).astype("float32")
    bias = np.full(32, bias, "float32")
    return net.op("CONV_2D", x, weights, bias, padding="SAME", stride_w=1, stride_h=1)


def one_convolution():
    net = Net()
    return net.model(conv(net, net.input(SHAPE)))


def with_holes():
    x = np.random.default_rng(0).uniform(0.5, 2, SHAPE).astype("float32")
    x[:, 5:14, 6:19] = x[:, 18:] = 0
    return x


def positive(net, y):
    return net.op("GREATER", y, np.float32(0), out=tensor(SHAPE, "bool"))


CONSUMERS = {
    "sqrt": lambda net, y: net.op("SQRT", y),
    "rsqrt with an epsilon": lambda net, y: net.op("RSQRT", net.op("ADD", y, np.float32(1e-8))),
    "mask": positive,
    "mask after a relu and a convolution": lambda n, y: positive(n, conv(n, n.op("RELU", y))),
    "divisor": lambda net, y: net.op("DIV", np.float32(9), net.op("ADD", y, np.float32(1e-8))),
    "sign": lambda net, y: net.op("SIGN", y),
    "cast": lambda net, y: net.op("CAST", y, out=tensor(SHAPE, "bool")),
    "arg-max": lambda net, y: net.op(
        "ARG_MAX", y, 3, out=tensor(SHAPE[:3], "int32"), output_type=2
    ),
    "unit vectors": lambda net, y: net.op("L2_NORMALIZATION", y),
}


@pytest.mark.parametrize("on_host", [False, True], ids=["fused", "on the host"])
@pytest.mark.parametrize("name", CONSUMERS)
def test_zeros_stay_exact_for_a_consumer_that_can_tell(name, on_host):
    net, x = Net(), with_holes()
    content = net.model(CONSUMERS[name](net, conv(net, net.input(SHAPE))))
    placed = {len(net.graph.ops) - 1: "reference"} if on_host else {}
    actual = tflrun.load(content, "cpu", placed).run(x)[0]
    np.testing.assert_allclose(actual, litert(content, x)[0], rtol=1e-5)


def test_counts_stay_whole():
    net, mask = Net(), (with_holes() > 1).astype("float32")
    content = net.model(net.op("FLOOR", conv(net, net.input(SHAPE), weights=1)))
    actual = tflrun.load(content, "cpu").run(mask)[0]
    np.testing.assert_array_equal(actual, litert(content, mask)[0])


@pytest.mark.parametrize("outlier", [-1e30, 1e9, -9999])
@pytest.mark.parametrize("place", [(0, 0), (7, 9), (16, 12), (23, 23)])
def test_an_outlier_does_not_spoil_its_neighbours(outlier, place):
    content, x = one_convolution(), with_holes()
    x[(0, *place, 5)] = outlier
    actual = tflrun.load(content, "cpu").run(x)[0]
    np.testing.assert_allclose(actual, litert(content, x)[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "padding"), [((3, 3), 0), ((3, 3), 1), ((3, 3), 2), ((5, 5), 2), ((1, 7), 0)]
)
def test_an_outlier_is_found_at_every_pixel_of_a_diagonal(target, size, padding):
    sketch = Sketch()
    x = sketch.values((2, 18, 22, 48))
    output = tuple(n + 2 * padding - taps + 1 for n, taps in zip(x.shape[1:3], size, strict=True))
    sliding = Sliding(output, size, padding=(padding, padding))
    sketch.returning(sketch.contract(sketch.given(x), sketch.weights((48, *size, 48)), sliding))
    backend = CpuBackend(target, 2)
    program = sketch.compiled(backend)
    assert "winograd" in "".join(timing.label for timing in program.profile([x])[1])
    direct = sketch.compiled(backend, Variant.DIRECT.value)
    for step in range(22):
        spoiled = x.copy()
        spoiled[1, step * 17 // 21, step, 47] = 1e12
        # A new program each time, since one that has met a large value goes on checking.
        actual = sketch.compiled(backend).run([spoiled])[0]
        np.testing.assert_allclose(actual, direct.run([spoiled])[0], rtol=1e-2, atol=1e-2)


def test_sparse_activations_are_never_run_again(compiled):
    x = with_holes() * (np.random.default_rng(2).random(SHAPE) < 0.05) * 100
    tflrun.load(one_convolution(), "cpu").run(x.astype("float32"))
    assert compiled == [(Variant.FAST, True)]


def test_evenly_large_activations_keep_winograd_and_the_same_bits(compiled):
    sketch = Sketch()
    x = np.maximum(sketch.values((1, 17, 14, 48)), 0)
    sketch.returning(layer(sketch, layer(sketch, sketch.given(x), 48, (3, 3)), 48, (3, 3)))
    backend = CpuBackend(host_target(), 1)
    program = sketch.compiled(backend)
    (before,), (large,), (after,) = (program.run([each]) for each in (x, x * 1e6, x))
    assert compiled == [(Variant.FAST, True), (Variant.CHECKED, True)]
    np.testing.assert_array_equal(after, before)
    (expected,) = KernelInterpreter().compile(sketch.segment()).run([x * 1e6])
    np.testing.assert_allclose(large, expected, rtol=0, atol=1e-5 * expected.max())


def test_the_option_has_its_own_cached_code_and_survives_pickling(compiled):
    content, x = one_convolution(), with_holes()
    assert tflrun.load(content, "cpu").run(x)[0][:, 6:13, 7:18].any()
    model = tflrun.load(content, "cpu", winograd=False)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert not each.run(x)[0][:, 6:13, 7:18].any()
    assert compiled == [(Variant.FAST, True), (Variant.NO_WINOGRAD, False)]


def test_the_flag_turns_it_off(compiled, tmp_path):
    (tmp_path / "m.tflite").write_bytes(one_convolution())
    assert main([str(tmp_path / "m.tflite"), "--random", "-b", "cpu", "--no-winograd"]) == 0
    assert compiled == [(Variant.NO_WINOGRAD, False)]


def test_the_option_must_be_a_bool():
    with pytest.raises(tflrun.Error, match="winograd must be True or False"):
        tflrun.load(one_convolution(), winograd="off")


def dilated(shape, size, dilation, padding="SAME", **fields):
    net, rng = Net(), np.random.default_rng(0)
    weights = rng.uniform(-0.1, 0.1, (64, *size, shape[-1])).astype("float32")
    steps = {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    operands = net.input(shape, **fields), weights, np.zeros(64, "float32")
    return net.model(net.op("CONV_2D", *operands, padding=padding, stride_w=1, stride_h=1, **steps))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("shape", "size", "dilation"),
    [((2, 31, 35, 64), (3, 3), (2, 3)), ((1, 1, 333, 64), (1, 4), (2, 5))],
)
def test_dilated_layers_take_interleaved_tiles(shape, size, dilation, padding, compiled, rng):
    content, x = (
        dilated(shape, size, dilation, padding),
        rng.uniform(-1, 1, shape).astype("float32"),
    )
    model, reference = tflrun.load(content, "cpu"), tflrun.load(content, "reference")
    np.testing.assert_allclose(*model.run(x), *reference.run(x), atol=5e-5)
    assert compiled == [(Variant.FAST, True)]
    for column in (0, 1, 17, -1):
        spiked = x.copy()
        spiked[0, -1, column, 3] = 1e9
        np.testing.assert_allclose(*model.run(spiked), *reference.run(spiked), 1e-5, 5e-5)


def test_free_sizes_keep_winograd_and_its_checks(compiled, rng):
    content = dilated((1, 1, 8, 64), (1, 5), (1, 3), free_axes=(2,))
    model, reference = tflrun.load(content, "cpu"), tflrun.load(content, "reference")

    def check(length, gain=1, spike=0):
        x = gain * rng.uniform(-1, 1, (1, 1, length, 64)).astype("float32")
        x[0, 0, 15, 0] += spike
        np.testing.assert_allclose(*model.run(x), *reference.run(x), 1e-5, 5e-5 * gain)

    for length in (200, 201, 202, 333, 150, 20):
        check(length)
    check(170, gain=1e4)
    assert compiled[2:] == [(Variant.CHECKED, True)]
    for length in (180, 181):
        check(length, spike=1e9)
    assert compiled[3:] == [(Variant.DIRECT, False)] * 2


@pytest.mark.parametrize("lengths", [(3, 4, 5, 6, 40), (2000, 2100, 2200, 700, 9000)])
def test_few_outputs_keep_a_free_length(lengths, compiled, rng):
    net, weights = Net(), rng.uniform(-1, 1, (1, 1, 7, 8)).astype("float32")
    x = net.input((1, 1, 8, 8), free_axes=(2,))
    y = net.op("CONV_2D", x, weights, np.zeros(1, "f4"), padding="SAME", stride_w=1, stride_h=1)
    model, reference = (tflrun.load(net.model(y), backend) for backend in ("cpu", "reference"))
    for length in lengths:
        x = rng.uniform(-1, 1, (1, 1, length, 8)).astype("float32")
        np.testing.assert_allclose(*model.run(x), *reference.run(x), atol=1e-5)
    assert len(compiled) == 3
