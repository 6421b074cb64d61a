"""Once an axis has varied, later lengths compile nothing and give what exact code gives."""

from pathlib import Path

import numpy as np
import pytest

import tflrun
from tests.lengths import compilations
from tests.models import Net, litert, tensor
from tflrun.model import introspect

CASES = Path(__file__).parents[2] / "test_models" / "cases"
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def stack():
    """Two 1-D convolutions, a pooling and a softmax over time, on [1, 1, length, 24]."""
    net = Net()
    x = y = net.input((1, 1, 1, 24), dynamic=True)
    for taps, stride in ((5, 1), (3, 2)):
        steps = {"stride_h": 1, "stride_w": stride, "dilation_h_factor": 1, "dilation_w_factor": 1}
        y = net.op("CONV_2D", y, floats(24, 1, taps, 24) / 6, floats(24), padding="SAME", **steps)
        y = net.op("TANH", y)
    window = {"stride_h": 1, "stride_w": 1, "filter_height": 1, "filter_width": 3}
    y = net.op("AVERAGE_POOL_2D", y, padding="SAME", **window)
    y = net.op("SOFTMAX", net.op("TRANSPOSE", y, [0, 1, 3, 2]), beta=1.0)
    assert x is not y
    return net.model(y)


def check(model, content, length):
    """Run at one length, compare with LiteRT, and return the step that ran."""
    x = floats(1, 1, length, 24)
    np.testing.assert_allclose(*introspect(model).execute([x]), *litert(content, x), atol=2e-6)
    (step,) = introspect(model).steps
    return step


@pytest.mark.parametrize("threads", [1, 3])
def test_the_third_length_is_compiled_for_all_later_ones(threads):
    content = stack()
    model = tflrun.load(content, "cpu", threads=threads)
    steps = [check(model, content, n) for n in (90, 150, 201, 64, 333, 1000, 77, 2048)]
    assert [step.guards.free is not None for step in steps[:3]] == [False, False, True]
    assert all(step is steps[2] for step in steps[3:])
    assert check(model, content, 90) is steps[0]


def test_lengths_outside_the_guards_are_still_right():
    content = stack()
    model = tflrun.load(content, "cpu")
    steps = [check(model, content, n) for n in (90, 150, 201, 1, 2, 3, 5, 9, 5000)]
    assert steps[-1] is not steps[2]


def test_a_length_that_keeps_coming_gets_exact_code(monkeypatch):
    content = stack()
    model = tflrun.load(content, "cpu")
    free = [check(model, content, n) for n in (90, 150, 201)][-1].guards.free
    _, work = free.match({free.tensors[0]: floats(1, 1, 201, 24)})
    monkeypatch.setattr("tflrun.runtime.plan_cache.PYTHON_STEP", 0)
    monkeypatch.setattr("tflrun.runtime.plan_cache._ALLOWANCE", 4 * work)
    monkeypatch.setattr("tflrun.runtime.plan_cache._HOT_WORK", 20 * work)
    model = tflrun.load(content, "cpu")
    steps = [check(model, content, n) for n in (90, 150, *[201] * 30)]
    assert steps[15].guards.free
    assert steps[-1].guards.free is None
    assert all(check(model, content, n).guards.free for n in (202, 203, 204))
    assert check(model, content, 201) is steps[-1]


def test_a_stored_plan_serves_new_lengths_without_the_compiler(monkeypatch, tmp_path):
    (path := tmp_path / "stack.tflite").write_bytes(content := stack())
    model = tflrun.load(path, "cpu")
    for length in (90, 150, 201):
        check(model, content, length)
    monkeypatch.setattr("tflrun.runtime.planner.Planner.__init__", None)
    assert check(tflrun.load(path, "cpu"), content, 123).guards.free


@pytest.mark.parametrize("rows", [None, 2], ids=["encoder", "decoder"])
@pytest.mark.parametrize("transposed", [False, True])
def test_attention_takes_any_number_of_keys(rows, transposed):
    net = Net()
    q, k, v = (net.input((2, 1, 16), dynamic=True) for _ in range(3))
    scores = net.op("BATCH_MATMUL", q, k, adj_x=transposed, adj_y=not transposed)
    shares = net.op("SOFTMAX", net.op("ADD", scores, net.input((1,), dynamic=True)), beta=1.0)
    content = net.model(net.op("BATCH_MATMUL", shares, v, adj_y=transposed))
    model, steps = introspect(tflrun.load(content, "cpu")), []
    for keys in (40, 50, 61, 64, 35, 203):
        inputs = [floats(2, count, 16) for count in (rows or keys, keys, keys)]
        inputs = [x.mT.copy() if transposed else x for x in inputs]
        inputs.append(np.where(floats(keys) > 0.5, -1e30, 0).astype("f4"))
        np.testing.assert_allclose(*model.execute(inputs), *litert(content, *inputs), atol=2e-6)
        steps += model.steps
    assert "attention" in [kernel.kind for kernel in steps[2].call.kernels]
    assert steps[3:] == [steps[2]] * 3


def test_the_shape_arithmetic_of_an_einsum_does_not_split_a_step():
    net = Net()
    x = net.input((1, 3, 8), dynamic=True)
    extents = net.op("SHAPE", x, out=tensor((3,), "int32"))
    merged = net.op("UNSORTED_SEGMENT_PROD", extents, [0, 0, 1], 2, out=tensor((2,), "int32"))
    model = introspect(tflrun.load(net.model(net.op("RESHAPE", net.op("NEG", x), merged)), "cpu"))
    for n in (10, 20, 30, 41):
        given = floats(n, 3, 8)
        np.testing.assert_array_equal(*model.execute([given]), -given.reshape(-1, 8))
    assert [bool(step.guards.free) for step in model.steps] == [True]


def test_a_count_that_decides_a_shape_becomes_a_parameter():
    net, x = Net(), floats(64)
    source, count = net.input((64,)), net.input((1,), "int32")
    sliced = net.op("SLICE", source, [0], count, out=tensor((1,), dynamic=True))
    model = tflrun.load(net.model(net.op("NEG", sliced)), "cpu")
    for n in range(20, 40):
        np.testing.assert_array_equal(model.run(x, [n])[0], -x[:n])
    assert introspect(model).steps[0].guards.free
    with pytest.raises(tflrun.InputError, match=r"\[65\] reaches outside \[64\]"):
        model.run(x, [65])


def test_a_failed_check_gives_the_length_of_this_run():
    net = Net()
    table, index = net.input((1,), dynamic=True), net.input((1,), "int32")
    model = introspect(tflrun.load(net.model(net.op("GATHER", table, index)), "cpu"))
    for n in (10, 20, 30):
        assert model.execute([np.arange(n, dtype="f4"), np.int32([n - 1])])[0] == n - 1
    with pytest.raises(tflrun.InputError, match=r"outside 0 to \(n0 - 1\), with n0 = 25"):
        model.execute([floats(25), np.int32([25])])


@pytest.mark.parametrize(
    ("operator", "axis"),
    [
        ("add", 0),
        ("arg_max", 1),
        ("batch_matmul", 1),
        ("concatenation", 0),
        ("depthwise_conv_2d", 2),
        ("fully_connected", 0),
        ("pad", 1),
        ("resize_bilinear", 1),
        ("softmax", 1),
        ("strided_slice", 0),
        ("sum", 1),
        ("unidirectional_sequence_lstm", 1),
    ],
)
def test_operators_take_a_length_as_a_parameter(operator, axis):
    counts = [compilations(folder, axis) for folder in sorted((CASES / operator).iterdir())[:3]]
    assert set(counts) - {None} == {0}


def later_steps(content, samples, atol=2e-6):
    """Compare each sample with LiteRT, and return the steps that ran from the third on."""
    model, steps = introspect(tflrun.load(content, "cpu")), []
    for x in samples:
        np.testing.assert_allclose(*model.execute([x]), *litert(content, x), atol=atol)
        steps.append(tuple(model.steps))
    return set(steps[2:])


def test_a_product_narrower_than_one_panel_serves_longer_ones():
    net = Net()
    x = net.input((2, 1, 8), dynamic=True)
    content = net.model(net.op("BATCH_MATMUL", x, x, adj_y=True))
    assert len(later_steps(content, [floats(2, n, 8) for n in (50, 70, 9, 10, 16, 100)])) == 1


def test_positions_from_a_range_do_not_split_a_step():
    net = Net()
    x = net.input((1, 8), dynamic=True)
    extents = net.op("SHAPE", x, out=tensor((2,), "int32"), out_type=2)
    length = net.op("GATHER", extents, 0, out=tensor((), "int32"))
    positions = net.op("RANGE", 1, length, 3, out=tensor((1,), "int32", dynamic=True))
    content = net.model(net.op("GATHER", x, positions, out=tensor((1, 8), dynamic=True)))
    ((step,),) = later_steps(content, [floats(n, 8) for n in (20, 30, 40, 41, 42, 100)])
    assert step.guards.free


def _padded(op, **options):
    def build(net, x, length):
        after = net.op("FLOOR_DIV", length, 3)
        amounts = net.op("MUL", np.int32([[0, 1]]), after, out=tensor((1, 2), "int32"))
        return net.op(op, x, amounts, **options)

    return build


def _top(net, x, count):
    return net.op("TOPK_V2", x, count, out=[tensor((1,)), tensor((1,), "int32")])[0]


def _positions(net, x, length):
    odd = net.op("RANGE", 1.0, net.op("CAST", length, out=tensor()), 2.0, out=tensor((1,)))
    return net.op("MUL", odd, net.op("GATHER", x, 0, out=()))


USES_OF_A_LENGTH = {
    "padding": _padded("PAD"),
    "mirroring": _padded("MIRROR_PAD", mode=0),
    "sorting": _top,
    "top two": lambda net, x, length: _top(net, x, 2),
    "running sum": lambda net, x, length: net.op("CUMSUM", x, 0, reverse=True),
    "float range": _positions,
}


@pytest.mark.parametrize("lengths", [(20, 30, 40, 41, 42, 99), (7, 8, 9, 10, 14)])
@pytest.mark.parametrize("use", USES_OF_A_LENGTH)
def test_operands_that_follow_from_a_length_are_parameters_too(use, lengths):
    net = Net()
    x = net.input((4,), dynamic=True)
    extents = net.op("SHAPE", x, out=tensor((1,), "int32"), out_type=2)
    content = net.model(USES_OF_A_LENGTH[use](net, x, net.op("GATHER", extents, 0, out=())))
    variants = later_steps(content, [floats(n) for n in lengths])
    assert len(variants) <= 2  # rounding down tests for a remainder
    assert all(step.guards.free for (step,) in variants)


def test_a_quantized_mean_is_exact_over_any_count():
    net = Net()
    x = net.input((1, 4), "int8", scale=0.1, zero_point=3, dynamic=True)
    mean = net.op("MEAN", x, [0], out=tensor((4,), "int8", scale=0.013, zero_point=-5))
    content = net.model(mean)
    lengths = (20, 30, 40, 2, 3, 63, 64, 65, 255, 256, 600)
    samples = [RNG.integers(-20, 30, (n, 4), np.int8) for n in lengths]
    assert len(later_steps(content, samples[:3] + samples[5:], atol=0)) == 1
    later_steps(content, samples, atol=0)
