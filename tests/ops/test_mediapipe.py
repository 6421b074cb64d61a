import struct
from unittest import mock

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.layers import Layer, fed, weights
from tests.models import litert, tensor
from tflrun import ModelError

SAME, VALID = 1, 2


def custom(name, options, *operands, out=None):
    with mock.patch.object(
        flexbuffers, "Dumps", return_value=struct.pack(f"<{len(options)}i", *options)
    ):
        return Layer(name, *operands, out=out)


def image(*rows):
    return np.float32(rows)[None, ..., None]


def given(value):
    return tensor(value.shape, value=value)


@pytest.mark.parametrize(("padding", "size"), [(SAME, (8, 15)), (SAME, (7, 14)), (VALID, (9, 15))])
def test_the_transposed_convolution_is_the_builtin_one(rng, padding, size):
    x, w, bias = fed(rng, (1, 4, 5, 3)), weights(rng, (2, 3, 3, 3)), weights(rng, (2,))
    shape = (1, *size, 2)
    builtin = Layer(
        "TRANSPOSE_CONV", shape, w, x, bias, padding=padding - 1, stride_w=3, stride_h=2
    )
    ours = custom("Convolution2DTransposeBias", (padding, 3, 2), x, w, bias, out=[tensor(shape)])
    ours.gives(*litert(builtin.model, x.value), atol=1e-5)


def test_the_transposed_convolution_follows_a_resized_input(rng, backend):
    w, bias, x = weights(rng, (2, 3, 3, 3)), weights(rng, (2,)), fed(rng, (3, 6, 5, 3))
    declared, out = fed(rng, (1, 4, 5, 3), free_axes=(0, 1)), [tensor((1, 8, 10, 2))]
    ours = custom("Convolution2DTransposeBias", (SAME, 2, 2), declared, w, bias, out=out)
    builtin = Layer("TRANSPOSE_CONV", (3, 12, 10, 2), w, x, bias, stride_w=2, stride_h=2)
    ours.inputs = [x.value]
    np.testing.assert_allclose(*ours.run(backend), *litert(builtin.model, x.value), atol=1e-5)


def test_pooling_skips_nan():
    x = given(image([np.nan, 1], [3, np.nan]))
    pool = custom("MaxPoolingWithArgmax2D", (SAME, 2, 2, 2, 2, 0), x, out=[tensor(), tensor()])
    pool.gives(image([3]), image([2]))


def test_pooling_numbers_taps_by_row_and_gives_ties_to_the_left():
    x = given(image([1, 7, -5, -4, -2], [7, 2, -9, -6, -1]))
    pool = custom("MaxPoolingWithArgmax2D", (SAME, 2, 2, 2, 2, 0), x, out=[tensor(), tensor()])
    pool.gives(image([7, -4, -1]), image([2, 1, 2]))


def test_unpooling_puts_each_value_at_its_tap():
    x, taps = given(image([7, -4, 5])), given(image([2, 1.1, 9]))
    unpool = custom("MaxUnpooling2D", (VALID, 2, 2, 2, 2, 0), x, taps)
    unpool.gives(image([0, 0, 0, -4, 0, 0], [7, 0, 0, 0, 0, 0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [((1, 2), "must hold 6"), ((0, 2, 2, 2, 2, 0), "padding 0"), ((1, 1, 1, 2, 2, 0), "stride")],
)
def test_bad_options(options, message):
    custom("MaxUnpooling2D", options, given(image([1])), given(image([0]))).fails(
        ModelError, message
    )


def test_a_huge_pooling_window_is_refused():
    options, x = (SAME, 1, 1, 2**16, 2, 0), given(image([1]))
    custom("MaxPoolingWithArgmax2D", options, x, out=[tensor(), tensor()]).fails(ModelError, "taps")
