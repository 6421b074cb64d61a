import numpy as np
import pytest

import tflrun
from tests.one_operator import One, ints
from tflrun import InputError


def test_top_k_orders_nan_infinities_and_zeros():
    x = np.float32([0, -np.inf, np.nan, -0.0, np.inf, -1, 0, -np.nan])
    order = [2, 7, 4, 0, 3, 6, 5, 1]
    One("TOPK_V2", x, 8, out=["float32", "int32"]).gives(x[order], order)


def test_top_k_orders_the_ends_of_an_integer_type():
    x = np.int8([-128, 127, 0, -128])
    One("TOPK_V2", x, 3, out=["int8", "int16"]).gives([127, 0, -128], [1, 2, 0])


def test_top_k_takes_no_more_than_there_are():
    One("TOPK_V2", ints(1, 2), ints(3), out=["int32", "int32"]).fails(InputError, "top 3 of 2")
    One("TOPK_V2", ints(1, 2), 0, out=["int32", "int32"]).gives([], [])


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32"])
@pytest.mark.parametrize(("length", "count"), [(65, 1), (301, 7), (1030, 70)])
def test_top_k_of_long_rows_keeps_equals_in_order(rng, dtype, length, count):
    x = np.stack([rng.integers(0, most, length) for most in (1, 4, 200)])
    x[0, -1] = 1  # in a group that is not full
    order = np.argsort(-x, kind="stable")[:, :count]
    values = np.take_along_axis(x, order, -1)
    One("TOPK_V2", x.astype(dtype), count, out=[dtype, "int32"]).gives(values, order)


def test_top_k_of_a_long_row_stays_on_its_backend(backend, rng):
    x = rng.integers(-300, 300, 2101).astype("float32")
    one = One("TOPK_V2", x, 140, out=["float32", "int32"])
    _, order = tflrun.load(one.model, backend, strict=True).run(x)
    assert order.tolist() == np.argsort(-x, kind="stable")[:140].tolist()


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "float32"])
@pytest.mark.parametrize(
    ("shape", "count"), [((17,), 17), ((3, 256), 256), ((2, 2, 4097), 300), ((756_000,), 1000)]
)
def test_top_k_at_every_depth_of_the_tournament(rng, dtype, shape, count):
    x = rng.integers(-128, 128, shape).astype(dtype)
    One("TOPK_V2", x, count, out=[dtype, "int32"]).matches_litert_on_cpu()
