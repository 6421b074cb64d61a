import numpy as np
import pytest

from tests.one_operator import One, ints, numbered
from tflrun import InputError


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int16"])
@pytest.mark.parametrize("mode", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_every_bit_is_litert_s(rng, name, dtype, mode):
    small = [((1, 7), (5, 1)), ((9, 4), (27, 16)), ((41, 23), (14, 47))]
    for before, after in [*small, ((9, 11), (40, 37)), ((9, 3), (33, 1))]:
        x = rng.integers(-(2**15), 2**15, (1, *before, 2)).astype(dtype)
        One(name, x, list(after), **{"align_corners": False, **mode}).matches_litert()


def test_a_step_that_was_rounded_up_stops_at_the_last_pixel():
    x = numbered(1, 1, 7, 1, dtype="int8")
    (y,) = One("RESIZE_BILINEAR", x, [1, 2000]).run("lowered")
    assert np.array_equal(y[0, 0, -400:], np.full((400, 1), 7))


def test_a_size_must_be_positive():
    One("RESIZE_BILINEAR", numbered(1, 2, 2, 1), ints(0, 3)).fails(InputError, "cannot resize")
