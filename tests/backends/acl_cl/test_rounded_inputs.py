"""A large batch is rounded to float16 on the host."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import segments
from tests.backends.acl_cl.variants import backend_with
from tflrun.backends.acl_cl.runtime import host_copies, transfers
from tflrun.backends.acl_cl.transforms import narrow
from tflrun.ir.types import FLOAT16, FLOAT32

pytestmark = pytest.mark.opencl


@pytest.mark.parametrize("by_threads", [False, True])
def test_the_host_rounds_an_input_as_the_device_would(by_threads, monkeypatch):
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
