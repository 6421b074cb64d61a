"""The formulas that this backend emits in its own way."""

import math
import operator

import numpy as np
import pytest

from tests.backends.cpu.sketches import requantized
from tests.segments import Sketch
from tflrun.backends.cpu.backend import CpuBackend
from tflrun.backends.cpu.fingerprint import value_range
from tflrun.ir import functions
from tflrun.ir.kernel import Window
from tflrun.ir.reduction import reduce
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View
from tflrun.ops.quant.requantize import scale_in_fixed_point

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
}


def results(target, sketch):
    backend = CpuBackend(target, 1)
    return sketch.compiled(backend).run(list(sketch.arrays.values()))


@np.errstate(all="ignore")
def test_functions_are_accurate_everywhere(target):
    sketch = Sketch()
    magnitudes = [np.geomspace(1e-44, 3e38, 5000), np.linspace(0, 100, 20000), [np.inf, np.nan]]
    x = np.concatenate([sign * np.float32(part) for part in magnitudes for sign in (1, -1)])
    given = sketch.given(x)
    sketch.returning(*(sketch.apply(getattr(functions, name), given) for name in EXACT))
    for name, actual in zip(EXACT, results(target, sketch), strict=True):
        expected = EXACT[name](x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=2e-38, err_msg=name)
        if name in ("tanh", "erf", "sigmoid"):
            np.testing.assert_array_equal(actual[abs(x) > 90], expected[abs(x) > 90].round())


@np.errstate(all="ignore")
def test_functions_of_two_numbers_match_the_c_library(target, rng):
    special = [0, 1, 2, 3, 0.5, 2.5, 1e-45, 3e38, 2**23 + 1, 2**24 + 2, np.inf, np.nan]
    grid = np.meshgrid(*[np.float32([special, np.negative(special)])] * 2)
    drawn = rng.normal(size=(2, 20000)) * 10 ** rng.uniform(-2, 2, (2, 20000))
    x, y = (np.append(a, np.float32(b)) for a, b in zip(grid, drawn, strict=True))
    sketch = Sketch()
    given = sketch.given(x), sketch.given(y)
    formulas = functions.power, functions.remainder, functions.atan2
    sketch.returning(*(sketch.apply(f, *given) for f in formulas))
    powers, remainders, angles = results(target, sketch)
    turned = np.arctan2(x, y, dtype=np.float64).astype(np.float32)
    np.testing.assert_allclose(angles, turned, rtol=1.2e-7, atol=2e-45)
    exact = np.power(x, y, dtype=np.float64).astype(np.float32)
    np.testing.assert_allclose(powers, exact, rtol=1.2e-7, atol=2e-45)
    np.testing.assert_array_equal(powers[: grid[0].size], exact[: grid[0].size])
    np.testing.assert_array_equal(remainders, np.fmod(x, y))
    for actual, expected in ((powers, exact), (remainders, np.fmod(x, y)), (angles, turned)):
        np.testing.assert_array_equal(
            np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
        )


def test_requantizing_is_exact_for_every_scale_and_the_largest_sums(run):
    sketch = Sketch()
    sums = sketch.values((40, 24), "int32") >> sketch.rng.integers(0, 31, (40, 24), "int32")
    sums[0], sums[1] = np.iinfo(INT32).min, np.iinfo(INT32).max
    total = sketch.given(sums)
    for exponents in [(-9, -1.01), (-32, -20), (-3, 3)]:
        sketch.returning(requantized(sketch, total, 100, -128, exponents))
        sketch.returning(requantized(sketch, total, -128, -128, exponents))
    run(sketch)


@pytest.mark.parametrize("real", [2.0**-2, 0.375, 2.0**-7, 0.0123, 2.0**-9 * (1 - 2.0**-31)])
def test_requantizing_rounds_ties_of_either_sign_with_one_scale(run, real):
    sketch, limits = Sketch(), np.iinfo(INT32)
    total = sketch.given(np.int32([*range(-1024, 1024), limits.min, limits.max]))
    run(sketch.returning(scale_in_fixed_point(sketch, total, np.array(real))))


def test_quantizing_saturates_and_rounds_as_written(run):
    sketch = Sketch()
    steps = np.arange(-300, 300, 0.25, dtype=np.float32)
    x = sketch.given(np.float32([*steps, *np.nextafter(steps, 0), np.nan, np.inf, -np.inf]))

    def quantized(low, high, dtype):
        return lambda x: functions.clamp(functions.round_away(x), low, high).cast(np.dtype(dtype))

    for bounds in [(-127, 127, "int8"), (3, 200, "uint8"), (-5.5, 900, "int8"), (9, 4, "int16")]:
        sketch.returning(sketch.apply(quantized(*bounds), x))
    run(sketch)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_integer_division_is_exact_at_the_edges(run, dtype):
    sketch, limits = Sketch(), np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, limits.max - 1, limits.max, limits.max // 3, -1, 0, 1, 3]
    numbers = np.concatenate([np.array(edges).astype(dtype), sketch.values((40,), dtype)])
    a, b = (sketch.given(grid) for grid in np.meshgrid(numbers, numbers))
    run(sketch.returning(*(sketch.apply(f, a, b) for f in (operator.truediv, functions.remainder))))


@pytest.mark.parametrize("bias", [2**23, 2**30])
def test_an_integer_window_stays_exact_past_the_reach_of_floats(run, bias):
    sketch = Sketch()
    x, sliding = sketch.input((1, 4, 4, 16), "uint8"), Sliding((2, 2), (3, 3))
    for dtype in ("int8", "int16"):
        total = sketch.window(Window(x, sketch.weights((3, 3, 16), dtype), sliding, INT32))
        sketch.returning(sketch.apply(lambda a, b: a + b, total, View.of([bias + 1] * 16, INT32)))
    run(sketch)


def test_a_long_sum_keeps_its_digits(target):
    sketch, count = Sketch(), 3_000_001
    x = sketch.given(np.full(count, 0.1, np.float32))
    sketch.returning(sketch.map((), FLOAT32, lambda _: reduce("add", count, lambda r: x[r])))
    assert results(target, sketch)[0] == pytest.approx(0.1 * count, rel=3e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_the_rounded_range_of_a_constant_holds_its_values(dtype):
    limits = np.iinfo(dtype)
    edges = [sign * 2**bits + by for sign in (1, -1) for bits in range(33) for by in (-1, 0, 1)]
    edges = sorted({edge for edge in edges if limits.min <= edge <= limits.max})
    for at, least in enumerate(edges):
        for most in edges[at:]:
            low, high = value_range(np.array([least, most], dtype))
            assert limits.min <= low <= least <= most <= high <= limits.max


def test_similar_constants_have_one_range_but_shift_counts_keep_theirs():
    assert value_range(np.array([-900, 5000])) == value_range(np.array([-7000, 300]))
    assert value_range(np.array([33, 41])) == (33, 41)
