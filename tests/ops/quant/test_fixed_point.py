import math
from fractions import Fraction

import numpy as np
import pytest

from tests.layers import drawn
from tflrun import ModelError
from tflrun.ir.builder import Builder
from tflrun.ir.evaluate import apply, evaluate, position_grid
from tflrun.ir.expr import walk
from tflrun.ir.graph import Node
from tflrun.ir.view import View
from tflrun.ops.quant.fixed_point import (
    quantize_multiplier,
    rescale,
    rounding_shift_right,
    saturating_rounding_doubling_high_mul,
)
from tflrun.ops.quant.requantize import _steps_agree, scale_as_float64, scale_in_fixed_point

ENDS = np.array([-(2**31), -(2**31) + 1, -1, 0, 1, 2**31 - 1], "int32")


def away(x):
    return math.floor(abs(x) + Fraction(1, 2)) * (-1 if x < 0 else 1)


def twice_rounded(x, real):
    significand, shift = quantize_multiplier(real)
    high = math.floor(Fraction(int(x) * significand << max(shift, 0), 2**31) + Fraction(1, 2))
    return away(Fraction(high, 2 ** max(-shift, 0)))


def in_a_kernel(scale, totals, *arguments):
    """What a kernel computes, and the types that it takes to."""
    build, x = Builder(Node("", (), ()), None), View.new(totals.shape, totals.dtype)
    scale(build, x, *arguments)
    (kernel,) = build.kernels
    value = kernel.stores[0].value
    (result,) = evaluate([value], position_grid(kernel.shape), {x.buffer: totals.ravel()})
    return result[..., 0], {part.dtype.kind for part in walk([value])}


@pytest.mark.parametrize(
    ("real", "expected"),
    [(0.25, (2**30, -1)), (1 - 1e-12, (2**30, 1)), (0.0, (0, 0)), (2.0**-33, (0, 0))],
)
def test_multipliers(real, expected):
    assert quantize_multiplier(real) == expected


def test_an_infinite_multiplier_is_an_error():
    with pytest.raises(ModelError, match="scales must be finite"):
        quantize_multiplier([1, math.inf])


@pytest.mark.parametrize("count", [0, 1, 5, 31])
def test_shifts_round_away_from_zero(count):
    x = np.append(ENDS, np.arange(-50, 50, dtype="int32"))
    expected = [away(Fraction(int(value), 2**count)) for value in x]
    assert apply(lambda x: rounding_shift_right(x, count), x).tolist() == expected
    assert apply(rounding_shift_right, x, np.int32(count)).tolist() == expected


def test_minus_one_squared_saturates():
    assert apply(saturating_rounding_doubling_high_mul, ENDS[0], ENDS[0]) == 2**31 - 1


@pytest.mark.parametrize("reals", [[0.25, 0.4999999997, 3e-10, 0, 0.0123], [0.5, 0.99, 0.001]])
def test_fixed_point_scaling_holds_to_the_ends_of_int32(rng, reals):
    x = np.concatenate([ENDS, np.arange(-40, 40, dtype="int32"), drawn(rng, 50, "int32")])
    expected = [[twice_rounded(value, real) for real in reals] for value in x]
    assert in_a_kernel(scale_in_fixed_point, x[:, None], np.array(reals))[0].tolist() == expected
    for real, column in zip(reals, np.transpose(expected), strict=True):
        np.testing.assert_array_equal(apply(lambda x, real=real: rescale(x, real), x), column)


@pytest.mark.parametrize(("dtype", "bits"), [("int32", 8), ("int32", 16), ("int64", 16)])
@pytest.mark.parametrize(
    "reals",
    [
        [0.00123, 2.0**-7, 3e-6],
        [1 / 6, 0.1, 0.3, 0.7, 1 / 98, 1 / 3e6],  # products that only float64's rounding makes ties
        [np.nextafter(0.5, 0), np.nextafter(0.1, 0), np.nextafter(1 / 6, 0)],
        [1e-9, 1e-13, 0, 1e-30],
        [1, 1.5, 2.1, 1e9],
    ],
)
def test_integers_round_as_a_float64_product_does(rng, reals, dtype, bits):
    reals, reach = np.array(reals), 2**bits
    halves = np.append(np.arange(-300, 300), rng.integers(-reach, reach, 2000))[:, None] + 0.5
    most = min(np.iinfo(dtype).max, 2**50)
    near_steps = np.rint(halves / np.maximum(reals, 1e-20)) + np.arange(-1, 2)[:, None, None]
    x = np.clip(near_steps, -most, most).astype(dtype).reshape(-1, reals.size)
    product = x * reals
    expected = np.trunc(product) + np.sign(product) * (np.abs(product) % 1 >= 0.5)

    actual, kinds = in_a_kernel(scale_as_float64, x, reals, bits)
    assert "f" not in kinds
    np.testing.assert_array_equal(actual.clip(-reach, reach), expected.clip(-reach, reach))


def test_no_multiplier_shifts_past_the_word():
    assert quantize_multiplier([2.0**30, 1e30]).shift.tolist() == [31, 31]


def test_the_short_product_is_only_used_where_it_is_exact():
    """The proof looks only at sums that come close to a half, so try multipliers that have some."""
    rng = np.random.default_rng(0)
    near_ties = (rng.integers(0, 256, 300) + 0.5) / rng.integers(300, 2000, 300)
    verdicts = set()
    for real in [*near_ties, *np.nextafter(near_ties, 0), *rng.uniform(1e-3, 1, 100)]:
        factor, limit = int(np.ldexp(real, 54)) + 1 | 1, int(np.ceil(256 / real))
        x = np.arange(limit)
        exact = np.array_equal(
            (x * factor + 2**53) >> 54, np.floor(x * real) + (x * real % 1 >= 0.5)
        )
        assert _steps_agree(np.array([real]), np.array([factor]), np.array([limit])) == exact
        verdicts.add(exact)
    assert verdicts == {True, False}
