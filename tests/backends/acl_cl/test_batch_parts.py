"""A large batch is rounded on the host, and starts to run before all of it has been uploaded."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import segments
from tests.backends.acl_cl.variants import backend_with
from tflrun.backends.acl_cl import batch_parts
from tflrun.backends.acl_cl.runtime import host_copies, transfers
from tflrun.backends.acl_cl.transforms import narrow
from tflrun.ir.kernel import Window
from tflrun.ir.types import FLOAT16, FLOAT32

pytestmark = pytest.mark.opencl


def network(batch, first=lambda sketch, x: x):
    """The convolution's result is also read after a layer that mixes the samples."""
    sketch = segments.Sketch()
    other, x = sketch.input((3,)), first(sketch, sketch.input((batch, 6, 7, 4)))
    x = sketch.contract(x, sketch.weights((8, 3, 3, 4)), segments.sliding_over(x, 3, 1), FLOAT32)
    y = sketch.window(Window(x, sketch.weights((3, 3, 8)), segments.sliding_over(x, 3, 1), FLOAT32))
    y = sketch.contract(y, sketch.weights((8, 1, 1, 8)), segments.sliding_over(y, 1, 1), FLOAT32)
    mixed = sketch.map(y.shape, FLOAT32, lambda at: y[(batch - 1 - at[0], *at[1:])] * y[at] + x[at])
    return sketch.returning(mixed, other)


def reversed_batch(sketch, x):
    return sketch.map(x.shape, FLOAT32, lambda at: x[(x.shape[0] - 1 - at[0], *at[1:])] + x[at])


@pytest.mark.parametrize(
    ("sketch", "parts"),
    [(network(8), 4), (network(6), 2), (network(7), 0), (network(8, reversed_batch), 0)],
)
def test_only_layers_that_keep_samples_apart_run_in_parts(sketch, parts, monkeypatch):
    monkeypatch.setattr(batch_parts, "LEAST_PART_BYTES", 1000)
    backend = backend_with(is_gpu=True, units=4)
    *request, weights = sketch.request(backend)
    program = backend.compile(*request, weights)
    assert [x.awaits for x in program.launches if x.awaits] == [(1, n, parts) for n in range(parts)]
    sketch.check(backend.load(program.executable, weights))
    samples = [[x * n for x in sketch.arrays.values()] for n in (1, 2, 3)]
    for sample, streamed in zip(samples, program.run_each(samples), strict=True):
        assert_array_equal(program.run(sample)[0], streamed[0])
        assert_array_equal(program.profile(sample)[0][0], streamed[0])


@pytest.mark.parametrize("by_threads", [False, True])
@pytest.mark.parametrize("least_part", [1000, 1 << 30])
def test_the_host_rounds_an_input_as_the_device_would(least_part, by_threads, monkeypatch):
    monkeypatch.setattr(batch_parts, "LEAST_PART_BYTES", least_part)
    monkeypatch.setattr(host_copies, "_BYTES_BEFORE_THREADS", 0 if by_threads else 1 << 60)
    monkeypatch.setattr(transfers, "_CHUNK", 1 << 13)
    sketch, backend = segments.Sketch(), backend_with("float16", is_gpu=True, units=4)
    x, also_added = (sketch.input((24, 9, 11, 5)) for _ in range(2))
    sketch.arrays[x.buffer].flat[:4] = 1e5, np.nan, 1 + 2**-11, 3e-8
    w, sliding = sketch.weights((5, 1, 1, 5)), segments.sliding_over(x, 1, 1)
    first, second = (sketch.contract(each, w, sliding, FLOAT32) for each in (x, also_added))
    sketch.returning(first, sketch.apply(lambda a, b: a + b, second, also_added))
    inputs, on_device = list(sketch.arrays.values()), sketch.compiled(backend).program
    monkeypatch.setattr(narrow, "LEAST_ROUNDED_BYTES", 0)
    on_host = sketch.compiled(backend).program
    assert [port.dtype for port in on_host._layout.inputs] == [FLOAT16, FLOAT32]
    for results in (on_host.run(inputs), *on_host.run_each([inputs])):
        assert_array_equal(results, on_device.run(inputs))
