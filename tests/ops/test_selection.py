import numpy as np
import pytest

import tflrun
from tests.one_operator import One


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float32"])
@pytest.mark.parametrize("shape", [(1,), (5003,), (7, 1, 33, 5)])
def test_where_on_the_cpu(rng, dtype, shape):
    x = (rng.integers(-2, 3, shape) * (rng.random(shape) < 0.5)).astype(dtype)
    One("WHERE", x, out=["int64"]).matches_litert_on_cpu()


def test_where_finds_nan_but_no_negative_zero():
    One("WHERE", np.float32([-0.0, np.nan, 0, 1e-40]), out=["int64"]).gives([[1], [3]])


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("value", [False, True])
def test_where_of_all_or_none(shape, value):
    x = np.full(shape, value)
    One("WHERE", x, out=["int64"]).gives(np.argwhere(x))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64", "float32"])
@pytest.mark.parametrize("spread", [1, 100, 10**6])
def test_unique_on_the_cpu(rng, dtype, spread):
    x = rng.integers(-spread, spread, 20_000).astype(dtype)
    One("UNIQUE", x, out=[dtype, "int32"], idx_out_type=2).matches_litert_on_cpu()


def test_unique_has_one_zero_and_one_nan():
    x = np.float32([np.nan, -0.0, 2, -np.nan, 0])
    One("UNIQUE", x, out=["float32", "int64"], idx_out_type=4).gives(x[:3], [0, 1, 2, 0, 1])


def test_unique_of_keys_that_all_share_a_bucket():
    from tflrun.ops.indexing.selection import _GOLDEN_RATIO

    keys = np.arange(50_000, dtype="uint64") * np.uint64(pow(_GOLDEN_RATIO, -1, 2**64))
    x = np.tile(keys.view("int64"), 2)
    one = One("UNIQUE", x, out=["int64", "int32"], idx_out_type=2)
    values, places = tflrun.load(one.model, "cpu", strict=True).run(x)
    np.testing.assert_array_equal(values, x[:50_000])
    np.testing.assert_array_equal(places, np.tile(np.arange(50_000), 2))
