"""The edges and errors of the operators that reshape, join, pad and fill."""

import numpy as np
import pytest

import tflrun
from tests.models import Net, constant, litert, tensor
from tests.one_operator import One, interpreted, ints, numbered
from tflrun import InputError, ModelError

X, EMPTY = numbered(2, 3), numbered(0, 3)
HUGE = 2**31 - 1


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (One("RESHAPE", EMPTY, [0, -1]), EMPTY),
        (One("RESHAPE", EMPTY, [-1, 5]), np.empty((0, 5))),
        (One("TRANSPOSE", EMPTY, [1, 0]), EMPTY.T),
        (One("REVERSE_V2", EMPTY, [0, 1]), EMPTY),
        (One("CONCATENATION", EMPTY, X, axis=0), X),
        (One("TILE", X, [0, 1]), EMPTY),
        (One("TILE", EMPTY, [2, 1]), EMPTY),
        (One("FILL", [0, 3], numbered()), EMPTY),
        (One("PADV2", EMPTY, [[1, 0], [0, 0]], 5.0), [[5, 5, 5]]),
        (One("MIRROR_PAD", EMPTY, [[0, 0], [1, 1]], mode=0), np.empty((0, 5))),
        (One("DILATE", EMPTY, [3, 2], 0.0), np.empty((0, 5))),
        (One("RANGE", numbered(), 1.0, 2.0), []),
    ],
)
def test_tensors_may_be_empty(one, expected):
    one.gives(expected)


def test_a_part_of_a_split_may_be_empty():
    One("SPLIT_V", X, [0, -1], 0, out=["float32"] * 2, num_splits=2).gives(EMPTY, X)


@pytest.mark.parametrize(
    ("one", "error", "message"),
    [
        (One("SQUEEZE", X, squeeze_dims=[0]), ModelError, "cannot squeeze"),
        (One("EXPAND_DIMS", X, 3), ModelError, "no axis 3"),
        (One("TRANSPOSE", X, [0, 0]), ModelError, "not an order"),
        (One("CONCATENATION", X, X.T, axis=0), ModelError, r"cannot join \[2, 3\], \[3, 2\]"),
        (One("SPLIT", 1, X, out=["float32"] * 2), ModelError, "no 2 equal parts"),
        (One("SPLIT_V", X, ints(4, -1), 1, out=["float32"] * 2), InputError, "cannot split"),
        (One("PAD", X, [[0, -1], [0, 0]]), ModelError, "does not fit"),
        (One("PAD", X, ints([0, -1], [0, 0])), InputError, "does not fit"),
        (One("MIRROR_PAD", X, [[2, 0], [0, 0]], mode=0), ModelError, "wider"),
        (One("BROADCAST_TO", X, ints(3, 3)), InputError, "cannot broadcast"),
        (One("BROADCAST_ARGS", ints(2, 3), ints(2)), InputError, "do not broadcast"),
        (One("RANGE", numbered(), 5.0, 0.0), InputError, "do not lead"),
        (One("REVERSE_SEQUENCE", X, ints(1, 4), seq_dim=1, batch_dim=0), InputError, "outside"),
        (One("SPACE_TO_DEPTH", numbered(1, 3, 2, 1), block_size=2), ModelError, "does not divide"),
        (One("BATCH_TO_SPACE_ND", numbered(3, 2, 1), [2], [[0, 0]]), ModelError, "do not fit"),
    ],
)
def test_operands_that_do_not_fit_blame_whoever_chose_them(one, error, message):
    one.fails(error, message)


@pytest.mark.parametrize(
    "one",
    [
        One("TILE", X, [HUGE, HUGE]),
        One("FILL", [HUGE, HUGE], numbered()),
        One("PAD", X, [[HUGE, HUGE], [HUGE, 0]]),
        One("DILATE", X, [HUGE, HUGE], 0.0),
        One("RANGE", numbered(), 1e12, 1.0),
        One("ONE_HOT", ints(0, 1), HUGE, 1, 0, axis=0),
        One("RESIZE_BILINEAR", numbered(1, 1, 1, 1), [HUGE, HUGE]),
        One("SCATTER_ND", ints([0, 0]), ints(1), [HUGE, HUGE]),
        One("RANDOM_UNIFORM", ints(HUGE, HUGE), out=["float32"]),
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(one):
    one.fails(ModelError, "over the limit")


def test_a_float_range_gathers_the_same_rounding_errors():
    One("RANGE", np.array(0.1, "float32"), 500.0, 0.1).matches_litert()


def test_uint8_concatenation_rescales_every_value_and_saturates(backend):
    net, every = Net(), np.arange(256, dtype="uint8")
    parts = [net.input((256,), "uint8", scale=s, zero_point=z) for s, z in [(0.3, 99), (0.05, 7)]]
    joined = tensor((512,), "uint8", scale=0.1, zero_point=120)
    model = net.model(net.op("CONCATENATION", *parts, out=joined, axis=0))
    actual = tflrun.load(model, backend=backend).run(every, every)
    assert np.array_equal(actual[0], litert(model, every, every)[0])


@pytest.mark.parametrize("fill", [0.0, 2.0])
def test_a_convolution_sees_the_value_of_its_padding(fill):
    net, x = Net(), numbered(1, 3, 3, 2)
    padded = net.op("PADV2", net.input(x.shape), [[0, 0], [1, 2], [2, 0], [0, 0]], fill)
    weights, bias = constant(numbered(2, 3, 3, 2)), [0.0, 0.0]
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    model = net.model(net.op("CONV_2D", padded, weights, bias, **options))
    with interpreted():
        assert np.array_equal(tflrun.load(model, backend="cpu").run(x)[0], litert(model, x)[0])


def test_a_shape_must_be_integers():
    One("TILE", numbered(2), [2.5]).fails(ModelError, "integer")


def test_padding_takes_whole_amounts_of_its_tensors_type():
    One("PAD", numbered(2), [[1.0, 1.0]]).fails(ModelError, "padding")
    One("PADV2", numbered(2), [[1, 1]], 7).fails(ModelError, "int32")


def test_padding_with_a_zero_that_the_type_lacks():
    padded = tensor((4,), "uint8", scale=1, zero_point=-300)
    One("PAD", numbered(2, dtype="uint8"), [[1, 1]], out=[padded]).fails(ModelError, "-300")
