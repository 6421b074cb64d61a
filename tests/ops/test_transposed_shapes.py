"""Transposed convolutions on inputs of other shapes than the model was converted with."""

import numpy as np
import pytest

import tflrun
from tests.layers import drawn
from tests.models import Net, litert, tensor

RANKS = {"TRANSPOSE_CONV": 4, "CONV_3D_TRANSPOSE": 5}


def doubling(name, rng, computed_shape=False):
    """From [1, 4, ..., 4, 2] to [1, 8, ..., 8, 3]. Every axis but the last is free."""
    net, axes = Net(), RANKS[name] - 2
    x = net.input((1, *[4] * axes, 2), free_axes=tuple(range(axes + 1)))
    shape = net.input((axes + 2,), "int32") if computed_shape else [1, *[8] * axes, 3]
    w = drawn(rng, (3,) * (axes + 1) + (2,))
    strides = {f"stride_{axis}": 2 for axis in "dhw"[-axes:]}
    return net.model(net.op(name, shape, w, x, out=tensor(), **strides))


@pytest.mark.parametrize("name", RANKS)
def test_the_batch_follows_the_input(rng, backend, name):
    model, x = doubling(name, rng), drawn(rng, (3, *[4] * (RANKS[name] - 2), 2))
    expected = np.concatenate([litert(model, sample[None])[0] for sample in x])
    np.testing.assert_allclose(*tflrun.load(model, backend).run(x), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "axis"), [(n, a) for n in RANKS for a in range(1, RANKS[n] - 1)])
@pytest.mark.parametrize("extent", [3, 5])
def test_an_input_that_does_not_fit_the_output_shape_is_refused(rng, backend, name, axis, extent):
    shape = [1, *[4] * (RANKS[name] - 2), 2]
    shape[axis] = extent
    with pytest.raises(tflrun.InputError, match=r"needs an input of \[1, 4, 4"):
        tflrun.load(doubling(name, rng), backend).run(drawn(rng, shape))


def test_a_computed_shape_must_have_the_right_batch(rng, backend):
    model = tflrun.load(doubling("TRANSPOSE_CONV", rng, computed_shape=True), backend)
    with pytest.raises(tflrun.InputError, match=r"shape \[1, 8, 8, 3\] does not fit"):
        model.run(drawn(rng, (2, 4, 4, 2)), np.int32([1, 8, 8, 3]))
