"""The NumPy evaluator of cores is every backend's oracle, so plain loops check it in turn."""

import numpy as np
import pytest

from tflrun.ir import cores
from tflrun.ir.builder import Builder
from tflrun.ir.graph import Node
from tflrun.ir.kernel import Contract, Window
from tflrun.ir.sliding import Sliding
from tflrun.ir.view import View
from tflrun.ir.zero_point import zero_point_correction

SLIDINGS = [
    Sliding((5, 6)),
    Sliding((5, 6), (3, 3), padding=(1, 1)),
    Sliding((3, 2), (2, 3), stride=(2, 3), dilation=(2, 1), padding=(0, 2)),
    Sliding((2, 4), (2, 1), padding=(-1, -2)),
]


def random(shape, dtype):
    generator = np.random.default_rng(len(shape))
    if np.dtype(dtype).kind == "f":
        return generator.integers(-9, 9, shape).astype(dtype)  # whole numbers sum exactly
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def taps_at(sliding, row, column):
    """Each tap and the pixel that it reads, which is None outside a 5 by 6 picture."""
    for tap in np.ndindex(*sliding.size):
        y, x = (
            at * sliding.stride[axis] + tap[axis] * sliding.dilation[axis] - sliding.padding[axis]
            for axis, at in enumerate((row, column))
        )
        yield tap, (y, x) if 0 <= y < 5 and 0 <= x < 6 else None


def evaluated(core):
    return cores.evaluate_core(core, lambda view: view.data)


@pytest.mark.parametrize("im2col", [1, 2**24])
@pytest.mark.parametrize("sliding", SLIDINGS)
@pytest.mark.parametrize(
    ("stored", "summed", "x_zero", "w_zero"),
    [("f4", "f4", 0, 0), ("i1", "i4", -128, 0), ("u1", "i4", 3, 200), ("i2", "i4", 0, 0),
     ("i2", "i8", 7, 0)],
)  # fmt: skip
def test_contract(monkeypatch, im2col, sliding, stored, summed, x_zero, w_zero):
    monkeypatch.setattr(cores, "_MAX_IM2COL_ELEMENTS", im2col)
    x, w = random((2, 2, 5, 6, 3), stored), random((2, 4, *sliding.size, 3), stored)
    expected = np.zeros((2, 2, *sliding.output, 4), np.int64)
    for at in np.ndindex(expected.shape):
        group, batch, row, column, output = at
        for tap, pixel in taps_at(sliding, row, column):
            if pixel:
                for a, b in zip(x[group, batch][pixel], w[group, output][tap], strict=True):
                    expected[at] += (int(a) - x_zero) * (int(b) - w_zero)
    core = Contract(View.of(x), View.of(w), sliding, np.dtype(summed), x_zero, w_zero)
    np.testing.assert_array_equal(evaluated(core), expected.astype(summed), strict=True)


@pytest.mark.parametrize("sliding", SLIDINGS)
@pytest.mark.parametrize(("combine", "weighted"), [("add", True), ("add", False), ("max", False)])
def test_window(sliding, combine, weighted):
    x, w = random((2, 5, 6, 3), "i1"), random((*sliding.size, 3), "i1")
    expected = np.zeros((2, *sliding.output, 3), np.int32)
    for at in np.ndindex(expected.shape):
        batch, row, column, channel = at
        expected[at] = (sum if combine == "add" else max)(
            (int(x[batch][pixel][channel]) if pixel else -5) * int(w[tap][channel]) ** weighted
            for tap, pixel in taps_at(sliding, row, column)
        )
    core = Window(
        View.of(x), View.of(w) if weighted else None, sliding, np.dtype("i4"), combine, -5
    )
    np.testing.assert_array_equal(evaluated(core), expected, strict=True)


def test_the_maximum_skips_nan():
    x = np.array([np.nan, np.nan, 2, np.nan], np.float32).reshape(1, 1, 4, 1)
    core = Window(View.of(x), None, Sliding((1, 3), (1, 2)), x.dtype, "max")
    assert evaluated(core).ravel().tolist() == [-np.inf, 2, 2]


@pytest.mark.parametrize("in_a_kernel", [False, True])
def test_the_zero_point_correction_stands_in_for_centring_the_input(in_a_kernel):
    x, w = random((2, 3), "u1").astype(int), random((4, 2, 3), "u1")
    build = Builder(Node("", (), ()), None)
    emit = (
        (lambda shape, element: build.map(shape, np.dtype("i4"), element)) if in_a_kernel else None
    )
    correction = zero_point_correction(View.of(w), 2, 77, 130, emit).data
    centred = w.astype(int) - 130
    assert ((x * centred).sum((1, 2)) + correction == ((x - 77) * centred).sum((1, 2))).all()
