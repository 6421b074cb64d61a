import numpy as np
import pytest

from tflrun import InputError
from tflrun.devtools.tolerance import Tolerance, mismatch


def test_reports_the_count_and_the_element_furthest_past_its_limit():
    expected = np.array([[1000.0, 1.0], [2.0, 3.0]], "float32")
    actual = np.array([[1005.0, 1.5], [2.25, 3.0]], "float32")
    found = mismatch(actual, expected, Tolerance(rtol=0.01))
    assert (found.differing, found.size) == (2, 4)
    assert (found.worst.index, found.worst.actual, found.worst.expected) == ((0, 1), 1.5, 1.0)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_equals_only_itself(special):
    odd, plain, loose = np.array([special]), np.array([1.0]), Tolerance(1.0, 1e30)
    assert mismatch(odd, odd.copy(), Tolerance()) is None
    assert mismatch(odd, plain, loose).differing == 1
    assert mismatch(plain, odd, loose).differing == 1


@pytest.mark.parametrize(
    ("a", "b", "dtype", "gap"),
    [
        (2**62, 2**62 + 1, "int64", 1),
        (-128, 127, "int8", 255),
        (0, 255, "uint8", 255),
        (True, False, "bool", 1),
    ],
)
def test_integers_are_compared_exactly_and_ignore_rtol(a, b, dtype, gap):
    a, b = np.array(a, dtype), np.array(b, dtype)
    assert mismatch(a, b, Tolerance(rtol=9, atol=gap - 1)).worst.error == gap
    assert mismatch(b, a, Tolerance(atol=gap)) is None


def test_nothing_is_broadcast_or_converted():
    ones = np.ones(3, "float32")
    assert "shape [1, 3]" in mismatch(ones[None], ones, Tolerance()).message
    assert "type float64" in mismatch(ones.astype(float), ones, Tolerance()).message


def test_strings_match_however_they_are_held():
    held = np.array([b"a", b"bc"], object)
    assert mismatch(held, np.array([b"a", b"bc"]), Tolerance()) is None
    assert mismatch(held, np.array([b"a", b"bd"]), Tolerance(atol=9)).worst.index == (1,)


def test_defaults_follow_the_type_and_the_largest_finite_value():
    values = np.array([100, np.inf])
    assert Tolerance.default(values.astype("float32")) == Tolerance(1e-4, 1e-3)
    assert Tolerance.default(values.astype("float32"), "float16") == Tolerance(1e-2, 1.0)
    assert Tolerance.default(np.array([100], "int8"), "float16") == Tolerance(0, 0)


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_tolerance_that_means_nothing_is_refused(bad):
    with pytest.raises(InputError, match="atol"):
        Tolerance().overridden(None, bad)
