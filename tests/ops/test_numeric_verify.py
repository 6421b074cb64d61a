import numpy as np
import pytest

import tflrun
from tests.models import Net, litert, tensor


def verifier(dtype, zero_point=0, read=True, **options):
    """Unless `read`, nothing uses the differences, as in the debugger's own models."""
    net = Net()
    encoding = {} if dtype == "float16" else {"scale": 0.25, "zero_point": zero_point}
    x, expected = net.input((3, 11), dtype, **encoding), net.input((3, 11))
    errors = net.op("NumericVerify", x, expected, out=tensor((3, 11)), **options)
    return net.model(errors if read else net.op("NEG", expected))


@pytest.mark.parametrize(
    ("dtype", "zero_point"), [("int8", -3), ("uint8", 120), ("int16", 0), ("float16", 0)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"tolerance": 1.0, "log_if_failed": False},
        {"tolerance": 0.0625, "log_if_failed": True},  # too small to be enforced
    ],
)
def test_it_gives_the_differences(rng, backend, dtype, zero_point, options):
    model = verifier(dtype, zero_point, **options)
    inputs = rng.uniform(0, 127, (3, 11)).astype(dtype), rng.normal(size=(3, 11)).astype("float32")
    (actual,) = tflrun.load(model, backend=backend, strict=True).run(*inputs)
    np.testing.assert_array_equal(actual, litert(model, *inputs)[0])


@pytest.mark.parametrize("read", [True, False])
def test_a_difference_beyond_the_tolerance_fails_the_run(backend, read):
    model = verifier("int8", read=read, tolerance=2.0, log_if_failed=True)
    loaded = tflrun.load(model, backend=backend)
    x, expected = np.full((3, 11), 4, "int8"), np.ones((3, 11), "float32")
    expected[1, 2:5] = 1.5, 0.5, np.nan
    np.testing.assert_array_equal(loaded.run(x, expected)[0], litert(model, x, expected)[0])

    expected[2, 10] = 1.51
    with pytest.raises(RuntimeError, match="Mismatch"):
        litert(model, x, expected)
    with pytest.raises(tflrun.InputError, match="more than 2 steps"):
        loaded.run(x, expected)
