"""Segments built straight from primitives, and their results by the NumPy interpreter."""

import functools
import os

import numpy as np

from tflrun.backends.base import Retry
from tflrun.backends.reference import KernelInterpreter
from tflrun.backends.values import on_host
from tflrun.backends.weights import WeightCache
from tflrun.compiler import pipeline
from tflrun.ir.builder import Builder
from tflrun.ir.functions import exp, maximum
from tflrun.ir.graph import Node
from tflrun.ir.kernel import Segment, Window
from tflrun.ir.reduction import reduce
from tflrun.ir.sliding import Sliding
from tflrun.ir.types import FLOAT32, INT32
from tflrun.ir.view import View
from tflrun.model_file import ModelFile


class Sketch(Builder):
    """A builder that also makes up its inputs."""

    def __init__(self, seed=0):
        super().__init__(Node("TEST", (), ()), read_on_host=None)
        self.rng = np.random.default_rng(seed)
        self.arrays = {}
        self.outputs = []

    def values(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return self.rng.uniform(-1, 1, shape).astype(dtype)
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def given(self, array):
        view = View.new(array.shape, array.dtype)
        self.arrays[view.buffer] = array
        return view

    def input(self, shape, dtype="float32"):
        return self.given(self.values(shape, dtype))

    def weights(self, shape, dtype="float32"):
        return View.of(self.values(shape, dtype))

    def returning(self, *views):
        self.outputs += [self.copy(view) for view in views]
        return self

    def segment(self, backend=None):
        """As written, or with the passes that would run before that backend gets it."""
        segment = Segment(list(self.arrays), self.outputs, self.kernels, jumps=self.jumps)
        return pipeline.run_kernel_passes(segment, backend) if backend else segment

    def request(self, backend):
        """The arguments of the backend's `compile`."""
        weights = WeightCache(ModelFile(os.urandom(16)), backend.address_space)
        return self.segment(backend), pipeline.backend_passes(backend), weights

    def compiled(self, backend, variant=""):
        return Retrying(self, backend, variant)

    def check(self, program, tolerance=1e-5):
        arrays = list(self.arrays.values())
        wanted = KernelInterpreter().compile(self.segment()).run(arrays)
        for n, (actual, expected) in enumerate(zip(program.run(arrays), wanted, strict=True)):
            if expected.dtype.kind == "f":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(
                    on_host(actual), expected, 0, tolerance * scale, err_msg=n
                )
            else:
                np.testing.assert_array_equal(on_host(actual), expected, err_msg=n)


class Retrying:
    """A sketch's program, which repeats a run with another variant as the executor would."""

    def __init__(self, sketch, backend, variant):
        request = sketch.request(backend)
        self._compile = functools.cache(functools.partial(backend.compile, *request))
        self.program = self._compile(variant)

    def run(self, inputs):
        return self._repeated(lambda program: program.run(inputs))

    def profile(self, inputs):
        return self._repeated(lambda program: program.profile(inputs))

    def _repeated(self, action):
        program = self.program
        while True:
            try:
                return action(program)
            except Retry as retry:
                program = self._compile(retry.variant)
                self.program = program if retry.lasting else self.program


def sliding_over(x, size, stride=1, dilation=1):
    """Padded as SAME is."""
    output = tuple(-(-extent // stride) for extent in x.shape[-3:-1])
    padding = (size - 1) * dilation // 2
    return Sliding(output, (size,) * 2, (stride,) * 2, (dilation,) * 2, (padding,) * 2)


def convolution(sketch, dtype="float32", channels=8, outputs=20, size=3, stride=1, zeros=(0, 0)):
    """With a bias, a residual and an activation to fuse."""
    x = sketch.input((1, 6, 7, channels), dtype)
    w = sketch.weights((outputs, size, size, channels), "int8" if dtype == "int16" else dtype)
    sums = np.dtype({"float32": "float32", "int16": "int64"}.get(dtype, "int32"))
    total = sketch.contract(x, w, sliding_over(x, size, stride), sums, *zeros)
    bias, residual = sketch.weights((outputs,), sums), sketch.input(total.shape, sums)
    return sketch.apply(lambda a, b, c: maximum(a + b, 0) + c, total, bias, residual)


def attention_scores(sketch, dtype="float32"):
    """Both operands computed, strided, and in batches."""
    q = sketch.input((9, 2, 16), dtype).transpose((1, 0, 2))
    k = sketch.input((2, 16, 11), dtype).transpose((0, 2, 1))
    return sketch.matmul(q, k, FLOAT32 if dtype == "float32" else INT32)


def depthwise(sketch, dtype="float32", channels=8, size=3, stride=1, dilation=1):
    x, w = sketch.input((2, 7, 9, channels), dtype), sketch.weights((size, size, channels), dtype)
    sums, fill = (FLOAT32, 0) if dtype == "float32" else (INT32, 5)
    return sketch.window(Window(x, w, sliding_over(x, size, stride, dilation), sums, fill=fill))


def max_pool(sketch):
    x = sketch.input((1, 7, 9, 6))
    return sketch.window(Window(x, None, sliding_over(x, 3, 2), FLOAT32, "max", -np.inf))


def softmax(sketch, rows=5, columns=70):
    x = sketch.input((rows, columns))

    def element(at):
        largest = reduce("max", columns, lambda r: x[at[0], r])
        return exp(x[at] - largest) / reduce("add", columns, lambda r: exp(x[at[0], r] - largest))

    return sketch.map(x.shape, FLOAT32, element)


def column_sums(sketch, length=50):
    x = sketch.input((length, 6), "int32")
    return sketch.map((6,), INT32, lambda at: reduce("add", length, lambda r: x[r, at[0]]))


def shuffle(sketch):
    """Transposed, reversed and padded."""
    x = sketch.input((6, 10, 8)).transpose((1, 0, 2)).slice(slice(None, None, -1))
    return sketch.map((12, 6, 12), FLOAT32, lambda at: x.get((at[0] - 1, at[1], at[2] - 4), 7))


def unbounded_product(sketch):
    """Infinities of both signs, NaN and the largest float, each in a row of its own."""
    x = sketch.values((6, 24))
    x[0, 3], x[1, 20], x[2, 5] = np.inf, -np.inf, np.array(0x7FFFFFFF, np.uint32).view(np.float32)
    x[3, :2], x[4, 7] = np.inf, np.finfo(np.float32).max
    product = sketch.matmul(sketch.given(x), sketch.weights((16, 24)))
    return sketch.returning(product.slice(slice(5)), product.slice(slice(5, 6)))
