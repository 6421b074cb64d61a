"""The fast backends against the NumPy interpreter, primitive by primitive."""

import itertools

import numpy as np
import pytest

from tests import segments
from tests.segments import Sketch
from tflrun.backends.base import Settings
from tflrun.backends.table import BackendTable
from tflrun.ir.expr import operate
from tflrun.ir.kernel import Window
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import BOOL, FLOAT32, INT32

COMPARISONS = ("lt", "le", "eq", "ne")
SHARED = ("add", "sub", "mul", "div", "rem", "min", "max")


@pytest.fixture(params=[pytest.param("acl_cl", marks=pytest.mark.opencl), "cpu"])
def run(request):
    backend = BackendTable(request.param, {}, Settings(), strict=True).open(request.param)
    return lambda sketch, **how: sketch.check(sketch.compiled(backend), **how)


def every_pair(sketch, values, dtype):
    pairs = np.array(list(itertools.product(values, repeat=2)), dtype)
    return sketch.given(pairs[:, 0].copy()), sketch.given(pairs[:, 1].copy())


def applied(sketch, ops, *operands):
    for op in ops:
        dtype = BOOL if op in COMPARISONS else operands[0].dtype
        sketch.returning(sketch.apply(lambda *x, op=op, t=dtype: operate(op, t, *x), *operands))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integer_operations_at_the_edges(run, dtype):
    limits, sketch = np.iinfo(dtype), Sketch()
    edges = [limits.min, limits.max, 0, 1, 7, 100, -1 if limits.min else 2, -7 if limits.min else 3]
    a, b = every_pair(sketch, edges, dtype)
    a = sketch.copy(a)  # so that all of them fuse into few kernels
    applied(sketch, (*SHARED, *COMPARISONS, "and", "or", "xor"), a, b)
    applied(sketch, ("neg", "abs", "not", "clz"), a)
    applied(sketch, ("shl", "shr"), a, sketch.apply(lambda x: x & (limits.bits - 1), b))
    run(sketch)


def test_float_operations_that_round_once_give_the_same_bits(run):
    sketch = Sketch()
    edges = [np.nan, np.inf, -np.inf, 0, 0.5, -2.5, 0.49999997, 1 / 3, 3e9, -1e19, 255.9, 3]
    a, b = every_pair(sketch, edges, "float32")
    a = sketch.copy(a)
    applied(sketch, (*SHARED, *COMPARISONS), a, b)
    applied(sketch, ("neg", "abs", "floor", "ceil", "rint", "round", "sqrt"), a)
    sketch.returning(sketch.apply(lambda x, y: x * y - 1, a, b))
    for dtype in ("bool", "uint8", "int32", "int64", "float16"):
        sketch.returning(sketch.apply(lambda x, dtype=dtype: x.cast(dtype), a))
    run(sketch, tolerance=0)


@pytest.mark.parametrize("seed", range(6))
def test_cores_on_random_shapes_and_layouts(run, seed):
    sketch = Sketch(seed)
    rng = sketch.rng
    dtype, zero = [("float32", 0), ("int8", -3), ("uint8", 131)][seed % 3]
    sums = FLOAT32 if dtype == "float32" else INT32

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    shape = (int(rng.integers(1, 3)), *pair(4, 11), int(rng.choice([1, 3, 4, 10, 16, 36])))
    order = rng.permutation(4).tolist()
    x = sketch.input([shape[axis] for axis in order], dtype).transpose(np.argsort(order).tolist())
    sliding = Sliding(pair(1, 7), pair(1, 3), pair(1, 2), pair(1, 2), pair(0, 2))
    operand = sketch.weights if seed < 3 else sketch.input
    w = operand((int(rng.integers(1, 40)), *sliding.size, shape[3]), dtype)
    sketch.returning(sketch.contract(x, w, sliding, sums, zero, zero if dtype == "uint8" else 0))
    taps = operand((*sliding.size, shape[3]), dtype)
    run(sketch.returning(sketch.window(Window(x, taps, sliding, sums, fill=zero))))


def test_infinity_and_nan_pass_through_a_product(run):
    run(segments.unbounded_product(Sketch()))
