import numpy as np
import pytest

import tflrun
from tests.one_operator import One, ints, numbered
from tflrun import InputError

FLOAT = ["float32"]


def test_an_index_outside_fails():
    One("SCATTER_ND", ints([4]), numbered(1), [4], out=FLOAT).fails(InputError, "outside")
    One("SPARSE_TO_DENSE", ints(-1), [4], numbered(1), 0.0, out=FLOAT).fails(InputError, "outside")
    One("UNSORTED_SEGMENT_SUM", numbered(2), ints(0, 2), 2).fails(InputError, "not below 2")
    One("SEGMENT_SUM", numbered(2), ints(1, 0)).fails(InputError, "sorted")


def test_the_last_of_several_sparse_values_wins():
    One("SPARSE_TO_DENSE", ints(1, 1, 0), [3], numbered(3), 9.0, out=FLOAT).gives([3, 2, 9])


def test_no_updates_leave_the_background():
    One("SPARSE_TO_DENSE", ints(), [2], numbered(0), 9.0, out=FLOAT).gives([9, 9])
    One("UNSORTED_SEGMENT_PROD", numbered(0, 2), ints(), 1).gives([[1, 1]])


def test_segment_ids_may_cover_several_axes():
    One("UNSORTED_SEGMENT_MAX", numbered(2, 2, 3), ints([2, 0], [-1, 2]), 3).matches_litert()


def test_a_nan_stays_in_its_own_segment():
    One("UNSORTED_SEGMENT_SUM", np.float32([np.nan, 1]), ints(0, 1), 2).gives([np.nan, 1])


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64", "bool"])
@pytest.mark.parametrize("row", [(), (3,), (16,), (5, 7)])
def test_a_large_scatter_adds_repeated_rows_in_litert_s_order(rng, dtype, row):
    places = rng.integers(0, (70, 50), (9000, 2), "int32")
    updates = rng.uniform(-9, 9, (9000, *row))
    updates = updates > 5 if dtype == "bool" else updates.astype(dtype)
    One("SCATTER_ND", places, updates, [70, 50, *row], out=[dtype]).matches_litert_on_cpu()


@pytest.mark.opencl
def test_a_gpu_leaves_a_large_scatter_to_the_cpu_and_says_why():
    places = np.arange(5000, dtype="int32")[::-1, None]
    one = One("SCATTER_ND", places, numbered(5000), [5000], out=FLOAT)
    model = tflrun.load(one.model, backend="acl_cl")
    assert np.array_equal(model.run(*one.inputs)[0], numbered(5000)[::-1])
    assert model.placement[0].backend == "cpu"
    assert "sequential" in model.placement[0].reason
