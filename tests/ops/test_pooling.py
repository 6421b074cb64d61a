import numpy as np
import pytest

from tests.layers import Layer, fed
from tests.models import litert, tensor


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize(("size", "padding"), [((12, 14), "VALID"), ((9, 10), "SAME")])
def test_windows_large_enough_to_be_reductions(rng, name, dtype, size, padding):
    scale = None if dtype == "float32" else 0.1
    Layer(
        name,
        fed(rng, (2, 12, 14, 3), dtype, scale=scale),
        out=[tensor((), dtype, scale=scale)],
        filter_height=size[0],
        filter_width=size[1],
        stride_h=5,
        stride_w=6,
        padding=padding,
    ).matches_litert(atol=0 if scale else 1e-6)


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_a_window_far_larger_than_its_input_sees_all_of_it(rng, name):
    x = fed(rng, (1, 3, 5, 2))
    size = {"filter_height": 2**31 - 1, "filter_width": 2**30}
    pool = Layer(name, x, stride_h=1, stride_w=2, padding="SAME", **size)
    whole = (np.max if name == "MAX_POOL_2D" else np.mean)(x.value, (1, 2))
    pool.gives(np.broadcast_to(whole, (1, 3, 3, 2)), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("MAX_POOL_2D", "NONE"),
        ("MAX_POOL_2D", "RELU6"),
        ("AVERAGE_POOL_2D", "RELU"),
        ("L2_POOL_2D", "RELU_N1_TO_1"),
    ],
)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 2), (12, 12)])
def test_nan_pools_as_in_litert(rng, backend, name, activation, size, stride):
    x = fed(rng, (1, 23, 24, 19))
    x.value[rng.random(x.shape) < 0.5 / size] = np.nan
    x.value[..., 0] = np.nan
    if name == "MAX_POOL_2D":
        x.value[..., 1] = -np.inf
    window = {"filter_height": size, "filter_width": size, "stride_h": stride, "stride_w": stride}
    pool = Layer(name, x, padding="SAME", fused_activation_function=activation, **window)
    expected = litert(pool.model, x.value)
    np.testing.assert_allclose(*pool.run(backend), *expected, atol=1e-6)
    pool.gives(*expected, atol=1e-6)
