import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import tflrun
from tests.models import litert, tensor
from tests.one_operator import One


def rotation(rng, shape, size):
    x = rng.normal(size=shape).astype("float32")
    options = {"hadamard_size": size, "random_binary_vector": [1, -1]}
    return One("aeq.hadamard_rotation", x, out=[tensor(shape)], **options)


@pytest.mark.parametrize(("shape", "size"), [((3, 24), 8), ((2, 3, 4096), 2048), ((1, 5), 1)])
def test_it_matches_litert(rng, backend, shape, size):
    size = min(size, 16) if backend == "acl_cl" else size  # PoCL compiles wide butterflies slowly
    one = rotation(rng, shape, size)
    (actual,) = tflrun.load(one.model, backend, strict=True).run(*one.inputs)
    (expected,) = litert(one.model, *one.inputs, kernels=OpResolverType.AUTO)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.opencl
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_on_opencl_it_has_the_bits_of_litert(rng, precision):
    one = rotation(rng, (3, 128), 64)
    (actual,) = tflrun.load(one.model, "acl_cl", precision=precision).run(*one.inputs)
    (expected,) = litert(one.model, *one.inputs, kernels=OpResolverType.AUTO)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("size", "message"), [(12, "a power of 2"), (16, "whole blocks of 16")])
def test_bad_sizes(rng, size, message):
    rotation(rng, (2, 24), size).fails(tflrun.ModelError, message)
