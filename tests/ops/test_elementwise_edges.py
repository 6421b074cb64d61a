"""NaN, infinity, empty tensors and bad operands, in elementwise operators and reductions."""

import numpy as np
import pytest

import tflrun
from tests.models import Net, constant, litert, tensor
from tflrun.errors import InputError, ModelError

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.1, -2.5, 3, 1e-20, -1e-20, 1e20])


def run(backend, op, *arrays, constants=(), out=None, **options):
    net = Net()
    inputs = [net.input(array.shape, array.dtype) for array in arrays]
    model = net.model(net.op(op, *inputs, *constants, out=out, **options))
    return tflrun.load(model, backend=backend).run(*arrays)[0]


def assert_as_litert(backend, net, outputs, *inputs):
    model = net.model(*outputs.values())
    actual = tflrun.load(model, backend=backend).run(*inputs)
    for op, ours, theirs in zip(outputs, actual, litert(model, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, err_msg=op, strict=True)


def test_functions_of_special_values(backend):
    ops = "ABS NEG SIGN FLOOR CEIL ROUND SQRT RSQRT SQUARE EXP LOG TANH LOGISTIC ELU HARD_SWISH"
    ops += " RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1"
    net = Net()
    x = net.input(SPECIAL.shape)
    outputs = {op: net.op(op, x) for op in ops.split()}
    outputs["LEAKY_RELU"] = net.op("LEAKY_RELU", x, alpha=0.25)
    outputs["FAKE_QUANT"] = net.op("FAKE_QUANT", x, min=-1, max=2, num_bits=8)
    out = tensor(SPECIAL.shape, "int32")
    outputs["BUCKETIZE"] = net.op("BUCKETIZE", x, out=out, boundaries=[-1.0, 0.0, 0.0, 1.0, 2.0])
    for dtype in ("int8", "uint8", "int32", "int64", "bool"):
        outputs[f"CAST to {dtype}"] = net.op("CAST", x, out=tensor(SPECIAL.shape, dtype))
    assert_as_litert(backend, net, outputs, SPECIAL)


def test_pairs_of_special_values(backend):
    left, right = np.meshgrid(SPECIAL, SPECIAL[SPECIAL != 0])
    net = Net()
    x, y = net.input(left.shape), net.input(left.shape)
    ops = "DIV POW ATAN2 MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD"
    outputs = {op: net.op(op, x, y) for op in ops.split()}
    for op in ("EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL"):
        outputs[op] = net.op(op, x, y, out=tensor(left.shape, bool))
    assert_as_litert(backend, net, outputs, left, right)


def test_rows_of_special_values(backend):
    rows = np.stack(np.meshgrid(SPECIAL[:7], SPECIAL[:7]), -1).reshape(-1, 2)
    net = Net()
    x = net.input(rows.shape)
    ops = "SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN"
    outputs = {op: net.op(op, x, [1], out=rows.shape[:1]) for op in ops.split()}
    for op in ("ARG_MAX", "ARG_MIN"):
        outputs[op] = net.op(op, x, [1], out=tensor(rows.shape[:1], "int32"), output_type=2)
    outputs["SOFTMAX"] = net.op("SOFTMAX", x, beta=1)
    outputs |= {op: net.op(op, x) for op in ("LOG_SOFTMAX", "L2_NORMALIZATION")}
    assert_as_litert(backend, net, outputs, rows)


def test_infinity_survives_a_sum():
    assert run("reference", "ADD", SPECIAL[1:3], SPECIAL[5:7]).tolist() == [np.inf, -np.inf]


def test_quantize_saturates_and_rounds_ties_away(backend):
    x = np.float32([np.inf, -np.inf, 1e30, np.nan, 0.25, -0.25, 0.75])
    out = tensor(x.shape, "int8", scale=0.5, zero_point=-3)
    assert run(backend, "QUANTIZE", x, out=out).tolist() == [127, -128, 127, -3, -2, -4, -1]


def test_floor_division_does_not_round_up_to_a_whole_number():
    assert run("reference", "FLOOR_DIV", np.float32([1, -1]), np.float32([0.1])).tolist() == [
        9,
        -10,
    ]


def test_huge_integer_exponents():
    x, y = np.int32([-1, -1, 0, 1, 2, 0]), np.int32([1001, 1024, 64, 2**31 - 1, 30, 0])
    assert run("reference", "POW", x, y).tolist() == [-1, 1, 0, 1, 2**30, 1]


def test_shift_counts_outside_the_type():
    x, counts = np.int32([-8, -8, -8]), np.int32([-1, 2, 40])
    assert run("reference", "RIGHT_SHIFT", x, counts).tolist() == [-8, -2, -1]
    assert run("reference", "STABLEHLO_SHIFT_LEFT", x, counts).tolist() == [0, -32, 0]


def test_a_zero_divisor_fails_only_its_own_run(backend):
    net = Net()
    result = net.op("DIV", net.input((2,), "int32"), net.input((2,), "int32"))
    model = tflrun.load(net.model(result), backend=backend)
    with pytest.raises(InputError, match=r"DIV.*division by zero"):
        model.run(np.int32([5, 6]), np.int32([1, 0]))
    assert model.run(np.int32([5, 6]), np.int32([1, -4]))[0].tolist() == [5, -1]


@pytest.mark.parametrize(("op", "bad"), [("FLOOR_DIV", 0), ("FLOOR_MOD", 0), ("POW", -1)])
def test_an_integer_outside_the_domain(op, bad):
    with pytest.raises(InputError, match=op):
        run("reference", op, np.int32([5, 6]), np.int32([1, bad]))


@pytest.mark.parametrize(
    ("op", "operands", "bad"), [("DIV", 2, 7), ("SQRT", 1, 6), ("RSQRT", 1, 6)]
)
def test_a_quantized_operand_outside_the_domain(op, operands, bad):
    net = Net()
    x = net.input((2,), "int8", scale=0.5, zero_point=7)
    model = tflrun.load(net.model(net.op(op, *[x] * operands)), backend="reference")
    with pytest.raises(InputError, match=op):
        model.run(np.int8([9, bad]))


@pytest.mark.parametrize(
    ("op", "expected"),
    [("SUM", 0), ("REDUCE_PROD", 1), ("MEAN", np.nan), ("REDUCE_MAX", np.finfo("float32").min)],
)
def test_reducing_nothing(op, expected):
    result = run("reference", op, np.zeros((2, 0), "float32"), constants=[[1]], out=(2,))
    np.testing.assert_array_equal(result, [expected] * 2)


@pytest.mark.parametrize(("dtype", "columns"), [("int32", 3), ("float32", 1), ("int32", 20)])
@pytest.mark.parametrize("flags", [(False, False), (True, True)])
def test_a_long_running_sum(flags, dtype, columns, backend, rng):
    x = rng.integers(-99, 99, (2, 700, columns)).astype(dtype)
    exclusive, reverse = flags
    result = run(backend, "CUMSUM", x, constants=[1], exclusive=exclusive, reverse=reverse)
    expected = x.sum(1, keepdims=True) - x.cumsum(1) if reverse else x.cumsum(1)
    np.testing.assert_array_equal(result, expected)


def test_float16_is_summed_in_float32():
    x = np.full((1, 5000), 30, "float16")
    assert run("reference", "MEAN", x, constants=[[1]], out=(1,)).tolist() == [30]


def test_a_cast_to_bfloat16_rounds_to_even():
    x, net = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -np.inf, np.nan]), Net()
    short = net.op("CAST", net.input(x.shape), out=tensor(x.shape, storage="BFLOAT16"))
    model = tflrun.load(net.model(net.op("CAST", short, out=tensor(x.shape))), backend="reference")
    np.testing.assert_array_equal(model.run(x)[0], [1, 1 + 2**-6, -np.inf, np.nan])


@pytest.mark.parametrize(
    ("op", "operands", "options", "message"),
    [
        ("SIN", [np.int32([1])], {}, "does not take int32"),
        ("ADD", [np.float32([1]), np.int32([1])], {}, "different types"),
        ("MUL", [np.float32([1, 2]), np.float32([1, 2, 3])], {}, "broadcast"),
        ("SUM", [np.float32([1]), np.int32([1])], {}, "no axis 1"),
        ("SELECT", [np.ones(2, bool), *[np.ones((3, 2), "float32")] * 2], {}, "do not match"),
        ("BUCKETIZE", [np.int32([1])], {"boundaries": [2.0, 1.0]}, "not sorted"),
        ("FAKE_QUANT", [np.float32([1])], {"min": 1, "max": 1, "num_bits": 8}, "steps"),
    ],
)
def test_a_malformed_operator_is_named(op, operands, options, message):
    net = Net()
    model = net.model(net.op(op, *map(constant, operands), **options))
    with pytest.raises(ModelError, match=f"{op}.*{message}"):
        tflrun.load(model, backend="reference").run()
