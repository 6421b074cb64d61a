"""Which convolutions feed a consumer that can tell Winograd's noise from an exact value."""

import numpy as np
import pytest

from tests import programs
from tests.models import Net, tensor
from tflrun.compiler.pipeline import run_graph_passes
from tflrun.loader.module import read_module

SHAPE = (1, 6, 6, 4)
TRAINED = [0.31, -0.12, 0.07, 0.55]
F = np.float32


def conv(net, x, bias=0):
    weights, bias = np.ones((4, 3, 3, 4), F), np.full(4, bias, F)
    return net.op("CONV_2D", x, weights, bias, padding="SAME", stride_w=1, stride_h=1)


def sensitive(content):
    nodes = [
        node for graph in run_graph_passes(read_module(content)).graphs for node in graph.nodes
    ]
    return [node.noise_sensitive for node in nodes if node.op == "CONV_2D"]


def marks(head, *biases):
    """For a convolution with each bias, in a row, and then `head`."""
    net = Net()
    x = net.input(SHAPE)
    for bias in biases:
        x = conv(net, x, bias)
    return sensitive(net.model(head(net, x)))


def then(*steps):
    """A head of operators in a row. Each is a name, or a name with its further operands."""

    def head(net, x):
        for step in steps:
            name, *others = [step] if isinstance(step, str) else step
            x = net.op(name, x, *others)
        return x

    return head


def typed(name, dtype, *others):
    return lambda net, x: net.op(name, x, *others, out=tensor(SHAPE, dtype))


def norm(epsilon):
    def head(net, x):
        centred = net.op("SUB", x, net.op("MEAN", x, [3], keep_dims=True))
        variance = then("SQUARE", ("MEAN", [3]), ("ADD", F(epsilon)))(net, centred)
        return net.op("MUL", centred, net.op("RSQRT", variance))

    return head


def norm_from_moments(net, x):
    squares = net.op("MEAN", net.op("MUL", x, x), [3])
    variance = net.op("SUB", squares, then(("MEAN", [3]), "SQUARE")(net, x))
    return net.op("DIV", x, then(("MAXIMUM", F(0)), ("ADD", F(1e-6)), "SQRT")(net, variance))


SENSITIVE = {
    **{op: then(op) for op in ["SQRT", "RSQRT", "LOG", "SIGN", "FLOOR", "CEIL", "ROUND"]},
    "fractional power": then(("POW", F(1.5))),
    "negative power": then(("POW", F(-1))),
    "exponent": lambda net, x: net.op("POW", F(0), x),
    "divisor": lambda net, x: net.op("DIV", F(1), x),
    "remainder": then(("FLOOR_MOD", F(3))),
    "angle": lambda net, x: net.op("ATAN2", x, x),
    "threshold": typed("GREATER", "bool", F(0)),
    "cast": typed("CAST", "int32"),
    "non-zero positions": typed("WHERE", "int64"),
    "arg-max": typed("ARG_MAX", "int32", 3),
    "steep gain": then(("MUL", F(1e6)), "TANH"),
    "epsilon below the noise": then(("ADD", F(1e-5)), "SQRT"),
    "log of a relu": then("RELU", ("ADD", F(1e-6)), "LOG"),
    "far away": then("RELU", ("MUL", F(2)), ("PAD", [[0, 0]] * 4), ("RESHAPE", [-1]), "SQRT"),
    "unit vectors": then("L2_NORMALIZATION"),
    "norm with a tiny epsilon": norm(1e-12),
}
TOLERANT = {
    "activations": then("RELU", "GELU", "HARD_SWISH", "TANH", "SOFTMAX"),
    "log of probabilities": then("SOFTMAX", "LOG"),
    "softplus": then("EXP", ("ADD", F(1)), "LOG"),
    "softsign": lambda net, x: net.op("DIV", x, then("ABS", ("ADD", F(1)))(net, x)),
    "dividend": then(("DIV", F(255))),
    "cube": then(("POW", F(3))),
    "shape": typed("SHAPE", "int32"),
    "float16": typed("CAST", "float16"),
    "norm": norm(1e-5),
    "norm from moments": norm_from_moments,
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_a_step_or_a_pole_marks_every_convolution_that_feeds_it(name):
    assert marks(SENSITIVE[name], 0, 0) == [True, True]


@pytest.mark.parametrize("name", TOLERANT)
def test_a_smooth_head_marks_none(name):
    assert marks(TOLERANT[name], 0, 0) == [False, False]


@pytest.mark.parametrize("name", ["SQRT", "threshold", "arg-max"])
def test_a_trained_layer_shields_those_before_it(name):
    assert marks(SENSITIVE[name], 0, TRAINED) == [False, True]


@pytest.mark.parametrize("bias", [1e-3, [1, -2, 3, -9], [0.31, 0, 0.07, 0.55]])
def test_an_epsilon_or_a_threshold_in_the_bias_shields_nothing(bias):
    assert marks(then("SQRT"), 0, bias) == [True, True]


@pytest.mark.parametrize("name", ["unit vectors", "norm with a tiny epsilon"])
def test_a_trained_layer_gives_no_vector_of_zeros(name):
    assert marks(SENSITIVE[name], 0, TRAINED) == [False, False]


@pytest.mark.parametrize(
    "head",
    [
        typed("ARG_MAX", "int32", 1),
        lambda net, x: net.op("SIGN", net.op("SUB", x, net.op("REDUCE_MAX", x, [1]))),
        lambda net, x: net.op("EQUAL", x, net.op("REDUCE_MAX", x, [1]), out=tensor(SHAPE, "bool")),
    ],
)
def test_ties_between_pixels_outlast_a_trained_layer(head):
    assert marks(head, 0, TRAINED) == [True, True]


def test_other_branches_and_later_layers_are_not_marked():
    net = Net()
    x = net.input(SHAPE)
    root = net.op("SQRT", conv(net, x))
    assert sensitive(net.model(conv(net, root), conv(net, x))) == [True, False, False]


@pytest.mark.parametrize(("inner", "expected"), [("SQRT", True), ("TANH", False)])
def test_a_consumer_in_a_branch(inner, expected):
    net = Net()
    y, branches = conv(net, net.input(SHAPE)), {}
    for key, op in (("then_subgraph_index", "NEG"), ("else_subgraph_index", inner)):
        branch, (value,) = programs.scope(y)
        branches[key] = branch.returning(branch.op(op, value))
    result = net.op("IF", net.input((), "bool"), y, out=tensor(SHAPE), **branches)
    assert sensitive(net.model(result)) == [expected]


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [("SQRT", "NEG", True), ("NEG", "SQRT", True), ("NEG", "NEG", False)],
)
def test_a_consumer_in_the_next_iteration_or_after_the_loop(inner, outer, expected):
    net = Net()
    start, stop, x = net.input((), "int32"), net.input((), "int32"), net.input(SHAPE)
    (y,) = programs.counted_loop(net, start, stop, [x], lambda b, _, v: [conv(b, b.op(inner, v))])
    assert sensitive(net.model(net.op(outer, y))) == [expected]


def test_a_consumer_in_the_next_run():
    net = Net()
    net.op("CALL_ONCE", out=[], init_subgraph_index=programs.initializer(v=np.zeros(SHAPE)))
    root = net.op("SQRT", programs.read(net, "v", SHAPE))
    programs.assign(net, "v", conv(net, net.input(SHAPE)))
    assert sensitive(net.model(root)) == [True]
