"""Accuracy over whole ranges. The operators' tests hold the last bits to LiteRT's."""

import numpy as np
import pytest

from tflrun.ir.evaluate import apply
from tflrun.ops.quant import fixed_point_math

POSITIVE = np.geomspace(2, 2**31 - 1, 999).astype("int32")


@pytest.mark.parametrize("integer_bits", [0, 3, 6])
@pytest.mark.parametrize(("dtype", "tolerance"), [("int16", 4e-4), ("int32", 3e-7)])
@pytest.mark.parametrize(
    ("name", "real"), [("tanh", np.tanh), ("logistic", lambda x: 1 / (1 + np.exp(-x)))]
)
def test_squashing_functions(name, real, dtype, tolerance, integer_bits):
    one = np.iinfo(dtype).max + 1
    x = np.linspace(-one, one - 1, 65536).astype(dtype)
    result = apply(lambda each: getattr(fixed_point_math, name)(each, integer_bits), x)
    np.testing.assert_allclose(result / one, real(x / one * 2**integer_bits), 0, tolerance)


@pytest.mark.parametrize("x", [POSITIVE, POSITIVE.astype("int64") << 9])
def test_reciprocal(x):
    fraction, count = (
        apply(lambda v, i=i: fixed_point_math.reciprocal(v, 12)[i], x) for i in (0, 1)
    )
    np.testing.assert_allclose(fraction * 2.0 ** (-31 - count), 2**19 / x, 1e-8)


def test_inverse_sqrt():
    significand, shift = (
        apply(lambda x, i=i: fixed_point_math.inverse_sqrt(x)[i], POSITIVE) for i in (0, 1)
    )
    np.testing.assert_allclose(significand * 2.0 ** (shift - 31), POSITIVE**-0.5, 2e-6)


def test_log():
    x = POSITIVE[POSITIVE >= 2**19]
    result = apply(lambda each: fixed_point_math.log(each, 12, 5), x)
    np.testing.assert_allclose(result / 2**26, np.log(x / 2**19), 0, 1e-7)
