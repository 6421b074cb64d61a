import numpy as np
import pytest

from tflrun.ir.evaluate import apply
from tflrun.ir.expr import constant, variable, walk
from tflrun.ir.functions import clamp
from tflrun.ir.types import INT8, INT32, INT64, UINT8
from tflrun.ops.quant.fixed_point import rescale
from tflrun.ops.quant.shortcuts import as_weighted_sum, tabulated

EVERY = np.arange(256).astype(UINT8)


def ops(expr):
    return {part.op for part in walk([expr])}


def test_a_shift_of_the_zero_point_needs_no_table():
    def exact(x):
        return clamp(rescale(x.cast(INT32) - 128, 1.0), -100, 127).cast(INT8)

    assert not ops(tabulated(exact, variable("x", UINT8))) & {"load", "mul", "min"}
    assert np.array_equal(apply(lambda x: tabulated(exact, x), EVERY), apply(exact, EVERY))


def test_a_constant_operand_goes_into_the_table():
    def short(x):
        return tabulated(lambda a, b: a * b, x, constant(7, UINT8))

    assert short(variable("x", UINT8)).op == "load"
    assert np.array_equal(apply(short, EVERY), EVERY * 7)


@pytest.mark.parametrize(("squares", "shortened"), [(0, True), (1, False)])
def test_a_weighted_sum_is_taken_only_if_it_is_the_same(squares, shortened):
    slopes = (0.6180339, -0.4142135)

    def exact(x, y):
        x, y = x.cast(INT32), y.cast(INT32)
        fine = rescale(x << 20, slopes[0]) + rescale(y << 20, slopes[1]) + x * x * squares
        return clamp(rescale(fine, 2**-20) + 60, 0, 200).cast(UINT8)

    def short(x, y):
        return as_weighted_sum(exact, slopes, x, y)

    traced = short(variable("x", UINT8), variable("y", UINT8))
    assert all(part.dtype != INT64 for part in walk([traced])) == shortened
    assert np.array_equal(apply(short, EVERY[:, None], EVERY), apply(exact, EVERY[:, None], EVERY))
