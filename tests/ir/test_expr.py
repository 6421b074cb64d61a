import math
import sys
import weakref

import numpy as np
import pytest

from tflrun.errors import OperandError
from tflrun.ir.evaluate import apply
from tflrun.ir.expr import constant, variable
from tflrun.ir.functions import count_leading_zeros, erf, remainder, round_away
from tflrun.ir.index import clamped, coordinate
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View

X = variable("x", FLOAT32)


def test_equal_expressions_are_one_object():
    assert (X + 1) * 2 is (X + 1) * 2
    assert constant(np.nan, FLOAT32) is constant(np.nan, FLOAT32)
    assert constant(-0.0, FLOAT32) is not constant(0.0, FLOAT32)


def test_types_never_promote():
    with pytest.raises(TypeError, match="different types"):
        X + variable("n", INT32)
    with pytest.raises(TypeError, match="not an int32"):
        variable("n", INT32) * 0.5


def test_branching_on_an_expression_is_an_error():
    with pytest.raises(TypeError, match="use where"):
        max(X, X + 1)


def test_integer_division_truncates_and_never_traps():
    a, b = np.int32([7, -7, 7, -(2**31)]), np.int32([-2, 2, 0, -1])
    assert apply(lambda x, y: x / y, a, b).tolist() == [-3, -3, 7, -(2**31)]
    assert apply(remainder, a, b).tolist() == [1, -1, 0, 0]


def test_a_cast_to_an_integer_saturates():
    values = np.float32([np.nan, 1e30, -np.inf, -2.9])
    assert apply(lambda x: x.cast("int8"), values).tolist() == [0, 127, -128, -2]
    assert apply(lambda x: x.cast("int64"), values).tolist() == [0, 2**63 - 1, -(2**63), -2]


def test_functions_that_numpy_lacks():
    assert apply(round_away, np.float32([0.5, -2.5, 0.49999997])).tolist() == [1, -3, 0]
    assert apply(count_leading_zeros, np.int32([0, 1, -1, 2**20])).tolist() == [32, 31, 0, 11]
    x = np.linspace(-6, 6, 501, dtype=np.float32)
    np.testing.assert_allclose(apply(erf, x), [math.erf(value) for value in x], rtol=1e-7)


def test_cached_constants_keep_their_sign_and_type():
    assert constant(0.0, "float32") is not constant(-0.0, "float32")
    assert constant(1, "int32").dtype != constant(1, "int64").dtype
    with pytest.raises(OperandError):
        constant(1.0, "int32")


def test_no_cache_keeps_a_buffer_alive():
    table = np.arange(8, dtype="int32")
    index = clamped(View.of(table[:])[coordinate("i0", 8)], 0, 99)
    assert (index * 3 + 1) // 7 % 5 is (index * 3 + 1) // 7 % 5
    index.within(50)
    alive = weakref.ref(table)
    del table, index
    assert alive() is None


def test_an_expression_dies_without_running_python():
    """Python would discard a Ctrl-C that arrived in a weak reference's callback."""
    load = View.new((8,), FLOAT32)[coordinate("only here", 8)]
    held = [load * 1.2345 + load]
    dead, called = weakref.ref(held[0]), []
    del load
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    held.clear()
    sys.setprofile(profiler)
    assert dead() is None
    assert not called


def test_an_expression_that_is_made_again_while_it_dies_stays_unique():
    x, again = variable("reborn", INT32), []
    first = x + 7
    # The newest callback runs first, when the table's entry is dead but still there.
    watcher = weakref.ref(first, lambda _: again.append(x + 7))
    del first
    assert watcher() is None
    assert again[0] is x + 7
